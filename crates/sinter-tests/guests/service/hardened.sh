#!/bin/bash
# case: outside sinter-only uses=service/harden needs=jq needs=python3 needs=redis-server needs=redis-cli needs=redis-benchmark timeout=120
# Sinter runs under the filter of Debian's redis-server.service, and names the setting where it cannot.
. "$GUESTS/service/service.bash"

numbers() { sinter syscalls --json | jq '.syscalls[] | select(.name | IN($ARGS.positional[])).number' --args "$@"; }

# What `SystemCallFilter=@system-service` and `~@privileged @resources` forbid, of the calls that Sinter has code for.
mapfile -t forbidden < <(numbers seccomp pkey_alloc pkey_free pkey_mprotect mincore open_tree chroot bpf capset setgroups \
    setresuid setresgid setfsuid setfsgid mbind sched_setaffinity sched_setattr sched_setscheduler setpriority setrlimit)
expect 20 ${#forbidden[@]}

DENY_CODE=1 harden "${forbidden[@]}" -- sinter run -- redis-server --save '' >log 2>said &
eventually listens 6379
redis-benchmark -t set -n 2000 -c 2 >/dev/null
expect "Background saving started" "$(redis-cli bgsave)"
eventually grep -q 'Background saving terminated with success' log
sinter ps --json | holds '.pods[0].processes[0].memory_bytes > 0'
# The monitor's own filter is there too. The stand-in has only the unit's, since its program may leave for plain Linux.
space=$(sinter ps --json | jq '.pods[0].processes[0].space_pid')
filters() { awk '$1 == "Seccomp_filters:" { print $2 }' "/proc/$1/status"; }
expect "$(($(filters $$) + 1)) $(($(filters $$) + 2))" "$(filters $!) $(filters "$space")"
kill $!
wait $!
expect 1 "$(wc -l <said)"
has 'each is slow; in a systemd unit, set .MemoryDenyWriteExecute=no' said

# Paths lead where they do on Linux without openat2 too.
cat >paths <<'SCRIPT'
mkdir -p "$1/a/b" && cd "$1" && ln -s a/b link && ln -s new dangling && ln -s /proc/self/fd/1 own && ln -s loop loop
echo one >link/../file && echo two >dangling && cat a/file new && echo three >>own
cat loop none/x a/file/x 2>&1
read -r pid _ </proc/self/stat && [ "$pid" = $$ ] && seq 100 | while read -r _; do :; done
SCRIPT
sh paths on-linux | cat >expected
harden "${forbidden[@]}" -- sinter run --stats stats -- sh paths on-sinter 2>&1 | cmp - expected
holds '.counters.syscalls.patched > 100' stats

# A process that moves to a domain of its own is under the same filter there.
script='import ctypes; print(ctypes.CDLL(None).prctl(4, 0), open("on-linux/new").read(), end="")'
exits 0 harden "${forbidden[@]}" -- sinter run -- python3 -c "$script"
expect "0 two" "$(cat out err)"

printf '[programs.a]\ncommand = "echo one"\nclass = "batch"\n[programs.b]\ncommand = "echo two"\nafter = ["a"]' >pod.toml
exits 0 harden "${forbidden[@]}" -- sinter up
expect "a | one,b | two" "$(sort out | paste -sd ,)"

exits 125 harden "${forbidden[@]}" -- sinter run --isolation keys -- true
has 'add .SystemCallFilter=pkey_alloc' err
exits 125 harden "$(numbers memfd_create)" -- sinter run -- true
has 'add .SystemCallFilter=memfd_create.$' err
