#!/bin/bash
# A domain whose monitor has been taken over gets no more of the link than its sockets, and holds up nobody. The test stops
# a domain of its own pod, and speaks to that domain's backend in its place.
# case: outside sinter-only root needs=ip needs=ethtool needs=busybox needs=curl needs=jq needs=setpriv needs=python3 timeout=90
. "$GUESTS/case.bash"
. "$GUESTS/bypass/link.bash"

join_far
echo hello >page
mkfifo orders
sinter run --nic near0 --isolation=domains -- \
    sh -c 'busybox httpd -p 80; while read -r _; do setpriv --reuid=65534 sleep 1000 & done <>orders' 2>log &
pod=$!
eventually far curl -sfo /dev/null 192.0.2.1/page

domain() { sinter ps --json | jq -e '.pods[0].processes[] | select(.domain > 0 and .name == "sleep") | .space_pid'; }
has_none() { ! domain >/dev/null; }

for scene in claims sources lapse reservation owner deaf position record handle kind beyond_room beyond_copy wrong_options; do
    echo >orders
    python3 "$GUESTS/bypass/frontend.py" "$(eventually domain | tail -1)" $scene
    eventually has_none
done
expect hello "$(far curl -sf 192.0.2.1/page)"
kill $pod
wait $pod || true
