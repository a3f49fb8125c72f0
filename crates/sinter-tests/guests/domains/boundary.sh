#!/bin/bash
# case: root outside sinter-only needs=jq needs=setpriv
# The host processes of a domain have only its guests' rights, the commands span domains, and a domain dies alone.
. "$GUESTS/cli/cli.bash"

cat >pod.sh <<'POD'
exec 7</etc/shadow
sleep 1000 &
exec 7<&-
setpriv --reuid=65534 --regid=65533 --clear-groups sh -c 'while :; do sleep 0.1; done'
echo "worker: $?"
kill -0 $! && echo "the neighbour lives"
setpriv --reuid=65534 --regid=65533 --clear-groups sleep 1001 &
read -r _ <go
POD
mkfifo go
sinter run --isolation=domains -- sh pod.sh >said 2>log &
pod=$!
worker='.pods[0].processes[] | select(.domain > 0 and .name == "sh")'
moved() { sinter ps --json >json && jq -e "$worker" json >/dev/null; }
eventually moved
holds '.pods[0].isolation == "domains"' json
holds "[$worker][0]"' | (.domain_reason | test("rights")) and (.not_fused | test("another domain"))' json
pid=$(jq "[$worker][0].pid" json)
space=$(jq "[$worker][0].space_pid" json)

# A host thread may end between the listing and the reading.
rights=$(grep -hsE '^(Uid|Gid|Groups|CapPrm):' /proc/"$pid"/status /proc/"$space"/task/*/status | sort -u | xargs || true)
expect 'CapPrm: 0000000000000000 Gid: 65533 65533 65533 65533 Groups: Uid: 65534 65534 65534 65534' "$rights"
expect '' "$(find /proc/"$space"/fd -lname /etc/shadow)"

sinter trace >calls 2>/dev/null &
eventually grep -q "$pid.*wait4" calls
kill $!

kill -KILL -- "-$(ps -o pgid= "$space" | xargs)"
eventually grep -q lives said
has 'worker: 137' said
eventually grep -q 'domain.*was killed' log

# The pod's end takes the domains that are left.
sleeps() { sinter ps --json | jq -e '.pods[0].processes[] | select(.domain > 0 and .command == ["sleep", "1001"])' >/dev/null; }
eventually sleeps
echo >go
wait $pod
has '2 processes are left' log
expect '' "$(pgrep sinter-space || true)"
