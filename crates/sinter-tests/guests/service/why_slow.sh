#!/bin/bash
# case: outside sinter-only needs=jq needs=python3 timeout=120
# trace -c counts calls and errors, and top shows threads and how long they wait for a core.
. "$GUESTS/service/service.bash"

mkfifo go
sinter run -- sh -c 'touch up; read -r word <go; for n in 1 2 3; do cd /none; done; cd /; exit 0' 2>/dev/null &
eventually test -e up
sinter trace -c -e chdir >summary 2>said &
eventually grep -qs tracing said
echo >go
wait
expect "4 3 chdir,4 3 total" "$(awk 'NR > 1 { print $4, $5, $6 }' summary | paste -sd ,)"

# Hashing lets go of Python's lock, so two threads want the one worker.
cat >spin.py <<'SCRIPT'
import _thread, zlib
def spin(name):
    with open("/proc/thread-self/comm", "w") as file: file.write(name)
    while True: zlib.crc32(bytes(1 << 22))
_thread.start_new_thread(spin, ("second",))
spin("first")
SCRIPT
sinter run --workers 1 -- python3 -S spin.py &
both_wait() {
    sinter top --threads --json --count 1 --interval 10ms |
        jq --exit-status '[.threads[] | select(.usage.wait_ns > 50e6).name] | sort == ["first", "second"]' >/dev/null
}
eventually both_wait
exits 0 sinter top --threads --count 1 --interval 10ms
has '^PROGRAM +PID +TID +THREAD +CPU +WAIT' out
has " $! +[0-9]+ +second " out
sinter ps --json | holds '.pods[0].processes[0].wait_ns > 100e6'
kill $!
