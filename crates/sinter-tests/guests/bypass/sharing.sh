#!/bin/bash
# Three pods serve on one interface, and two go on when the first is killed.
# case: outside sinter-only root needs=ip needs=ethtool needs=busybox needs=curl needs=jq
. "$GUESTS/case.bash"
. "$GUESTS/bypass/link.bash"

serves() { far curl -sfg -o copy "http://$1/page" && cmp page copy; }

printf '6.6\n%s\n' "$(uname -r)" | sort --version-sort --check=quiet || skip 'needs Linux 6.6'
join_far
seq 100000 >page
pods=()
for port in 80 81 82; do
    sinter run --name "web$port" --nic near0 -- busybox httpd -f -p $port &
    pods+=($!)
    eventually serves 192.0.2.1:$port
done
expect 'AF_PACKET, shared, copy' "$(sinter stats web82 --json | jq -r .counters.nic.mode)"
kill -KILL "${pods[0]}"
eventually is_free
serves 192.0.2.1:81
serves '[2001:db8::1]:82'
sinter stats web82 --json | jq -e '.counters.transports.bypass.connections >= 1' >/dev/null

# The peer's kernel now hands over long segments whole.
far busybox httpd -p 80
sinter run --nic near0 --nic-mode shared -- curl -sf -o copy 192.0.2.2/page
cmp page copy
kill "${pods[@]:1}"
