#!/bin/bash
# The pod takes only its own ports, says why it cannot have an interface, and leaves it as it was.
# case: outside sinter-only root needs=ip needs=ethtool needs=busybox needs=curl needs=jq
. "$GUESTS/case.bash"
. "$GUESTS/bypass/link.bash"

# refused INTERFACE WORDS [OPTION]
refused() {
    expect 'status 125' "$(status sinter run --nic "$1" "${@:3}" -- true 2>error)"
    grep -q "$2" error || fail "$(cat error)"
}
serves() { [ "$(far curl -s "192.0.2.1:$1/page")" = hello ]; }

join_far
echo hello >page
refused nothing0 'no interface named nothing0'
refused lo 'not an Ethernet interface'

sinter doctor --nic near0 | grep 'nic  *ok .*native, copy; queues 1, MTU 1500' >/dev/null
eventually is_free
sinter doctor --nic near0 --nic-mode generic | grep 'nic  *ok .*generic, copy' >/dev/null
eventually is_free
# Without CAP_IPC_LOCK, the buffers are fitted to the limit.
(ulimit -l 3072 && setpriv --bounding-set -ipc_lock sinter run --nic near0 -- true)
eventually is_free

busybox httpd -p 81
sinter run --nic near0 -- busybox httpd -f -p 80 &
eventually serves 80
serves 81
expect 'AF_XDP, native, copy' "$(sinter stats --json | jq -r .counters.nic.mode)"
sinter stats | grep receive_overflow >/dev/null
sinter stats --prometheus | grep 'sinter_nic_drops_total.*"send_failed"} 0' >/dev/null
refused near0 busy --nic-mode=generic
kill -KILL $!
eventually is_free
serves 81
