#!/bin/bash
# Transfers keep to the MTU of a route that only their source address selects, whichever side connects.
# case: outside sinter-only root needs=ip needs=ethtool needs=nft needs=busybox needs=curl needs=jq
. "$GUESTS/case.bash"
. "$GUESTS/bypass/link.bash"

join_far
ethtool -K near0 tso off gso off >/dev/null
far ethtool -K far0 tso off gso off >/dev/null
far ip address add 198.51.100.2/32 dev lo
far nft 'add table ip narrow; add chain ip narrow in { type filter hook input priority 0; };
    add rule ip narrow in ip length > 1300 drop'
ip address add 192.0.2.3/24 dev near0
ip rule add from 192.0.2.3 table 7
ip route add default via 192.0.2.2 mtu 1300 table 7
seq 50000 >page

sinter run --nic near0 -- busybox httpd -f -p 80 &
eventually far curl -sf --interface 198.51.100.2 -o copy 192.0.2.3/page
cmp page copy
kill $!
wait $! || true
eventually is_free

far busybox httpd -p 80
sinter run --nic near0 --stats counters -- curl -sf --interface 192.0.2.3 -o copy 198.51.100.2/page
cmp page copy
expect 1 "$(jq .counters.transports.bypass.connections counters)"
