# shellcheck shell=bash
# Puts the client in another network namespace, across a veth pair, or in another pod, across memif.

export SERVER=192.0.2.1

# join_far: makes the namespace `far`, with one queue each way for each of the pod's cores.
join_far() {
    local count
    count=$(taskset -c "$NEAR" nproc)
    local queues=(numtxqueues "$count" numrxqueues "$count")
    ip netns add far
    ip link add near0 "${queues[@]}" type veth peer name far0 "${queues[@]}" netns far
    ip address add $SERVER/24 dev near0
    ip link set near0 up
    ip -n far address add 192.0.2.2/24 dev far0
    ip -n far link set far0 up
}

# On veth a packet is received on the core that sent it. This makes the server's cores do their own receiving.
own_receive() {
    local mask
    mask=$(taskset -c "$NEAR" grep Cpus_allowed: /proc/self/status | cut -f 2)
    unshare --mount sh -c "mount -t sysfs sys /sys && echo $mask | tee /sys/class/net/near0/queues/rx-*/rps_cpus" >masks
}

# Has the kernel cut the server's long segments up, as it must for a card without segmentation offload.
no_offload() { ethtool -K near0 tso off gso off >ethtool.log; }

# lose PERCENT: drops that share of the server's packets, one by one.
lose() {
    no_offload
    ip netns exec far nft "add table ip loss; add chain ip loss in { type filter hook input priority 0; };
        add rule ip loss in numgen random mod 100 < $1 drop"
}

# split_cores COUNT: gives the pod that many cores, and the client the rest.
split_cores() {
    local cores
    IFS=, read -ra cores <<<"$NEAR,$FAR"
    NEAR=$(IFS=, && echo "${cores[*]:0:$1}")
    FAR=$(IFS=, && echo "${cores[*]:$1}")
}

# serve_remote SCRIPT: like `serve`, with the kernel bypassed on Sinter's side.
serve_remote() { OPTIONS="$OPTIONS --nic near0" serve "$1"; }

# remote SCRIPT: runs a client in `far`, on Linux.
remote() { ip netns exec far taskset -c "$FAR" bash -c ". ./kit.bash; $1"; }

# fast_remote SCRIPT: the same under Sinter, on both sides of the comparison. On Linux a client fills its own core
# before the server's. A control run has no Sinter.
fast_remote() {
    local launcher=()
    if [ -n "$CLIENT_SINTER" ]; then launcher=("$CLIENT_SINTER" run --nic far0 --idle=poll --); fi
    ip netns exec far taskset -c "$FAR" "${launcher[@]}" bash -c ". ./kit.bash; $1"
}

# small_replies SERVER CLIENT: both scripts, with all of the server's work on its own cores.
small_replies() {
    join_far
    own_receive
    serve_remote "$1"
    fast_remote "$2"
}

# sized_replies BYTES: prints requests a second and the median and 99th percentile of latency, on one connection.
sized_replies() {
    small_replies "start_nginx; head -c $1 /dev/urandom >www/sized" "PERCENTILES=1 http_load 1 http://$SERVER:8000/sized"
}

# polled_replies BYTES: the same, with a server that polls for packets: by busy polling on Linux, and by `--idle=poll`.
polled_replies() {
    join_far
    # A veth can be polled only with GRO on, and with a peer that sends no long segments.
    ethtool -K near0 gro on >ethtool.log
    ip netns exec far ethtool -K far0 tso off >ethtool.log
    OPTIONS+=' --idle=poll'
    serve_remote "start_nginx; head -c $1 /dev/urandom >www/sized"
    # shellcheck disable=SC2046 # One word for each worker.
    [ -n "$SINTER" ] || guest busy-poll $(pgrep --parent "$(cat nginx.pid)")
    fast_remote "PERCENTILES=1 http_load 1 http://$SERVER:8000/sized"
    [ -n "$SINTER" ] || has_busy_polled || { echo 'Linux received no packet by busy polling' >&2 && false; }
}

has_busy_polled() {
    nstat --ignore --noupdate TcpExtBusyPollRxPackets | grep -q BusyPoll
}

# bulk [COMMAND...]: prints megabytes a second, for replies of 2 MB on one connection. The command changes the link.
bulk() {
    join_far
    "$@"
    serve_remote 'start_nginx; head -c 2000000 /dev/urandom >www/bulk'
    remote "http_load 1 http://$SERVER:8000/bulk" | awk '{ print 2 * $1 }'
}

# over_memif SERVER CLIENT: two pods on a memif link. Linux's side has the veth pair.
over_memif() {
    if [ -z "$SINTER" ]; then
        join_far
        serve "$1"
        remote "$2"
    else
        OPTIONS="$OPTIONS --idle=poll --nic memif-server:link --address $SERVER/24" serve "$1"
        NEAR=$FAR OPTIONS="$OPTIONS --idle=poll --nic memif:link --address 192.0.2.2/24" pod "$2"
    fi
}

# fast_paths WHICH: nginx with TLS before Caddy. Bit 0 turns the local path on, and bit 1 the bypass.
fast_paths() {
    join_far
    own_receive
    if (($1 % 2 == 0)); then OPTIONS+=' --local=off'; fi
    if (($1 >= 2)); then OPTIONS+=' --nic near0'; fi
    serve 'start_caddy; start_nginx'
    fast_remote "PROXIED=100 http_load 50 https://$SERVER:8001/page"
}
