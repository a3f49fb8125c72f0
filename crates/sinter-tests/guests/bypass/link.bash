# shellcheck shell=bash
# A veth pair from this namespace (near0) to one named far (far0), and ways to spoil it.
set -euo pipefail

join_far() {
    local queues=(numtxqueues 4 numrxqueues 4)
    ip netns add far
    ip link add near0 "${queues[@]}" type veth peer name far0 "${queues[@]}" netns far
    ethtool -L near0 rx 1 tx 1
    far ethtool -L far0 rx 1 tx 1
    ip address add 192.0.2.1/24 dev near0
    ip address add 2001:db8::1/64 dev near0 nodad
    ip link set near0 up
    far ip address add 192.0.2.2/24 dev far0
    far ip address add 2001:db8::2/64 dev far0 nodad
    far ip link set far0 up
    far ip link set lo up
}

far() { ip netns exec far "$@"; }

# Whether near0 has no XDP program.
is_free() { [[ $(ip link show near0) != *xdp* ]]; }

four_queues() {
    ethtool -L near0 rx 4 tx 4
    far ethtool -L far0 rx 4 tx 4
}

# lose PERCENT: of the TCP packets each way, but for those that only a long timeout would repeat.
lose() {
    ethtool -K near0 tso off gso off >/dev/null
    far ethtool -K far0 tso off gso off >/dev/null
    far nft add table inet loss
    for hook in input output; do
        far nft "add chain inet loss $hook { type filter hook $hook priority 0; };
            add rule inet loss $hook tcp flags & (syn | fin) == 0 numgen random mod 100 < $1 drop"
    done
}

# Puts 198.51.100.2 in the namespace `beyond`, behind far as a router, on a link with a smaller MTU.
route_beyond() {
    ip netns add beyond
    far ip link add out0 mtu 1300 type veth peer name in0 mtu 1300 netns beyond
    far ip address add 198.51.100.1/24 dev out0
    far ip link set out0 up
    far sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
    ip -n beyond address add 198.51.100.2/24 dev in0
    ip -n beyond link set in0 up
    ip -n beyond route add default via 198.51.100.1 advmss 1460
    ip route add default via 192.0.2.2
}
