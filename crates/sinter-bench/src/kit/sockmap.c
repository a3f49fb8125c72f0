// An eBPF redirect, as service meshes use: what one socket of a cgroup sends to another goes straight to that one's queue.
#include <linux/bpf.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// All connections are on loopback, so two ports tell them apart.
struct ends {
    __u32 own_port, peer_port;
};

struct {
    __uint(type, BPF_MAP_TYPE_SOCKHASH);
    __uint(max_entries, 4096);
    __type(key, struct ends);
    __type(value, __u64);
} sockets SEC(".maps");

SEC("sockops") int enrol(struct bpf_sock_ops *event) {
    struct ends ends = {event->local_port, bpf_ntohl(event->remote_port)};
    if (event->op == BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB || event->op == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB)
        bpf_sock_hash_update(event, &sockets, &ends, BPF_ANY);
    return 1;
}

// A message whose receiver is not in the map goes through TCP.
SEC("sk_msg") int redirect(struct sk_msg_md *message) {
    struct ends receiver = {bpf_ntohl(message->remote_port), message->local_port};
    bpf_msg_redirect_hash(message, &sockets, &receiver, BPF_F_INGRESS);
    return SK_PASS;
}
