# shellcheck shell=bash
# What benchmarks' scripts call. Each run starts in an empty folder, in namespaces that end with it, and is given:
#   SINTER     the program to measure, or nothing on Linux's side
#   CLIENT_SINTER  the same on both sides, for clients that have to be faster than the server
#   OPTIONS    Sinter's options, to which a script may add
#   NEAR, FAR  the pod's cores, and those left for a client outside it
#   BENCH      sinter-bench itself
#   DURATION   whole seconds to measure for
#   X          the point of a sweep
set -euo pipefail
ulimit -n "$(ulimit -Hn)"
# shellcheck source-path=SCRIPTDIR
. ./servers.bash
# shellcheck source-path=SCRIPTDIR
. ./remote.bash
# shellcheck source-path=SCRIPTDIR
. ./containers.bash
# shellcheck source-path=SCRIPTDIR
. ./stacks.bash

# Where things run

# Sets `launcher` to the words that start a pod; on Linux's side there are none.
set_launcher() {
    launcher=()
    if [ -n "$SINTER" ]; then
        read -ra launcher <<<"$OPTIONS"
        launcher=("$SINTER" run "${launcher[@]}" --)
    fi
}

# near COMMAND...: runs a program as a pod.
near() {
    set_launcher
    taskset -c "$NEAR" "${launcher[@]}" "$@"
}

# pod SCRIPT: runs a script as a pod.
pod() { near bash -c ". ./kit.bash; $1"; }

# serve SCRIPT: starts servers as a pod in the background, and returns when they are ready.
serve() {
    pod "$1; touch ready; sleep infinity" &
    until [ -e ready ]; do
        kill -0 $!
        sleep 0.02
    done
}

# fuse: later pods keep every program in one monitor, whichever user it becomes.
fuse() { OPTIONS+=" --isolation=none"; }

# far SCRIPT: runs a script on Linux, on the other cores.
far() { taskset -c "$FAR" bash -c ". ./kit.bash; $1"; }

# guest PROGRAM...: runs a bundled program here. micro PROGRAM...: runs it as a pod.
guest() { "$BENCH" guest --seconds "$DURATION" "$@"; }
micro() { near "$BENCH" guest --seconds "$DURATION" "$@"; }

# Loads. Each fails if a request does.

# redis_load CLIENTS [HOST]: prints requests a second.
redis_load() {
    redis-benchmark -h "${2:-127.0.0.1}" -t set -c "$1" -n $((DURATION * 50000)) --csv | tail -n 1 | cut -d '"' -f 4
}

# redis_reconnecting: prints requests a second, for 10 clients that connect anew for each.
redis_reconnecting() {
    redis-benchmark -t set -c 10 -k 0 -n $((DURATION * 30000)) --csv | tail -n 1 | cut -d '"' -f 4
}

# http_load CONNECTIONS URL: prints requests a second and the mean latency in microseconds.
http_load() {
    # On a slow machine, the TLS handshakes alone take a second.
    local seconds=$DURATION
    if [[ $2 == https:* ]] && ((seconds < 4)); then seconds=4; fi
    wrk --threads 1 --connections "$1" --duration "$seconds" --timeout 20 --script load.lua "$2" | tail -n 1
}

paste_load() { BODY_BYTES=512 http_load "$1" "$NGINX_TLS_URL/paste"; }

# postgres_load CLIENTS: prints read-only transactions a second, and then those of TPC-B.
postgres_load() {
    for script in select-only tpcb-like; do
        postgres_tool pgbench --host 127.0.0.1 --builtin $script --no-vacuum --protocol prepared --client "$1" \
            --time "$DURATION" postgres | awk '$1 == "tps" { print $3 }'
    done
}

# call_example NAME ARGUMENT...: builds an example of call programs, and runs it on 512 small files.
call_example() {
    local style=()
    [ -n "$SINTER" ] || style=(--plain)
    cc -O2 -I . "$1.c" -o example
    mkdir files
    for file in {1..512}; do echo "$file is a small file" >"files/$file"; done
    printf '%s\n' files/* | near ./example "${style[@]}" --seconds "$DURATION" "${@:2}"
}

# Pods and domains

# redis_in_two_spaces CLIENTS: the client is in the server's pod, but is not fused with it.
redis_in_two_spaces() {
    local apart=()
    [ -z "$SINTER" ] || apart=("$SINTER" exec --no-fuse --)
    serve start_redis
    taskset -c "$NEAR" "${apart[@]}" bash -c ". ./kit.bash; redis_load $1"
}

# proxy_under ISOLATION: nginx's worker gives up root, which under `domains` takes it away from HAProxy.
proxy_under() {
    OPTIONS+=" --isolation=$1"
    serve 'start_nginx; start_haproxy'
    far "http_load 50 $HAPROXY_URL/page"
}

# The memory of all processes in sight with their page tables, and that of channels' files, in KiB.
memory_with_files() {
    local tables files
    tables=$(awk '$1 == "VmPTE:" { sum += $2 } END { print sum }' < <(cat /proc/[0-9]*/status 2>/dev/null))
    files=$(channel_files | awk '{ sum += $2 / 2 } END { print sum + 0 }')
    echo $(($(memory) + tables + files))
}

# Prints the inode and the blocks of each file that two monitors share.
channel_files() {
    { find /proc/[0-9]*/fd -lname '/memfd:sinter-channel*' -exec stat -L -c '%i %b' {} + 2>/dev/null || true; } | sort -u
}

# grow OPTION SCRIPT: starts one more pod, and sets `grown` to the KiB that it has added once it is idle.
grow() {
    local before OPTIONS="$OPTIONS $1"
    before=$(memory_with_files)
    rm -f ready
    serve "$2"
    sleep 3
    grown=$(($(memory_with_files) - before))
}

# domain_memory COUNT: processes that each give up root for a user of their own, against the same in one monitor.
domain_memory() {
    local start="for user in {1001..$((1000 + $1))}; do setpriv --reuid \$user sleep infinity & done" together
    # The first pod alone pays for pages that all share.
    grow --isolation=none "$start"
    grow --isolation=none "$start"
    together=$grown
    grow --isolation=domains "$start"
    echo $(((grown - together) / $1))
}

# hold_connections COUNT: each to Redis, and busy enough for a channel.
hold_connections() {
    for ((i = 0; i < $1; i++)); do
        exec {fd}<>/dev/tcp/127.0.0.1/6379
        for _ in {1..150}; do
            printf 'PING\r\n' >&"$fd"
            read -r _ <&"$fd"
        done
    done
}

# channel_memory COUNT: against as many connections that stay in the kernel.
channel_memory() {
    local without
    serve start_redis
    grow --channels=off "hold_connections $1"
    without=$grown
    grow --channels=auto "hold_connections $1"
    (($(channel_files | wc -l) > $1))
    echo $(((grown - without) / $1))
}

# Sharing and density

# beside_batch RATE [--forked]: loads Redis while a batch program takes what is left.
beside_batch() {
    "$BENCH" guest --seconds "$DURATION" compute 1 --batch "${@:2}" >batch-rate &
    guest poisson redis 6379 "$1" --far-tail
    wait $!
    cat batch-rate
}

# outside_batch RATE SERVE: the same with the client in another namespace. SERVE is `serve` or `serve_remote`.
outside_batch() {
    join_far
    mkfifo go batch-rate
    $2 'start_redis; batch_when_told & true'
    echo >go
    remote "guest poisson redis 6379 $1 --host $SERVER --far-tail"
    cat batch-rate
}

batch_when_told() {
    read -r <go
    rate=$(guest compute 1 --batch)
    echo "$rate" >batch-rate
}

few_and_many() {
    local few=$((($(nproc) + 1) / 2))
    "$BENCH" guest --seconds "$DURATION" compute $((8 * few)) >many-rate &
    guest compute $few >few-rate
    wait $!
    paste few-rate many-rate | awk '{ print 100 * $1 / ($1 + $2) }'
}

ten_memcached() {
    start_memcached 10
    one=$(guest memcached 1 10)
    ten=$(guest memcached 10 10)
    awk -v one="$one" -v ten="$ten" 'BEGIN { print ten, 100 * ten / one }'
}

# start_time COMMAND...: prints the microseconds that it takes as a pod.
start_time() {
    set_launcher
    taskset -c "$NEAR" "$BENCH" guest --seconds "$DURATION" start "${launcher[@]}" "$@"
}

# under_quota PERCENT PROGRAM [beside]: prints the figures of a bundled program that has this quota.
under_quota() {
    rm -f figures
    cat >pod.toml <<END
[programs.busy]
command = "'$BENCH' guest --seconds $DURATION $2"
cpu = "$1%"
log = "figures"
essential = true
END
    if (($# > 2)); then
        cat >>pod.toml <<END
[programs.other]
command = ["$BENCH", "guest", "--seconds", "$((DURATION + 5))", "compute", "1"]
END
    fi
    read -ra words <<<"$OPTIONS"
    taskset -c "$NEAR" "$SINTER" up "${words[@]}" pod.toml >&2
    cat figures
}

# bandwidth_share PERCENT: prints how much of its memory bandwidth a program keeps under that quota.
bandwidth_share() {
    local whole held
    whole=$(micro bandwidth)
    held=$(under_quota "$1" bandwidth)
    awk -v whole="$whole" -v held="$held" 'BEGIN { print 100 * held / whole }'
}

# The proportional set size of all processes in sight, in KiB.
memory() { awk '$1 == "Pss:" { sum += $2 } END { print sum }' < <(cat /proc/[0-9]*/smaps_rollup 2>/dev/null); }

# density PODS RATE: every pod must answer.
density() {
    set_launcher
    before=$(memory)
    for ((port = 10000; port < 10000 + $1; port++)); do
        "${launcher[@]}" "$BENCH" guest serve $port &
        if ((port % 50 == 49)); then await $port; fi
    done
    guest poisson http 10000 "$2" --servers "$1"
    echo $((($(memory) - before) / $1))
}
