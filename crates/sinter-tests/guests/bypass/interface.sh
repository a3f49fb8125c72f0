#!/bin/bash
# The pod takes only its own ports, says why it cannot have an interface, and leaves it as it was.
# case: outside sinter-only root needs=ip needs=ethtool needs=busybox needs=curl
. "$GUESTS/case.bash"
. "$GUESTS/bypass/link.bash"

# refused INTERFACE WORDS
refused() {
    expect 'status 125' "$(status sinter run --nic "$1" -- true 2>error)"
    grep -q "$2" error || fail "$(cat error)"
}
serves() { [ "$(far curl -s "192.0.2.1:$1/page")" = hello ]; }
is_free() { ! ip link show near0 | grep -q xdp; }

join_far
echo hello >page
refused nothing0 'no interface named nothing0'
refused lo 'not an Ethernet interface'

busybox httpd -p 81
sinter run --nic near0 -- busybox httpd -f -p 80 &
eventually serves 80
serves 81
refused near0 busy
kill -KILL $!
eventually is_free
serves 81
