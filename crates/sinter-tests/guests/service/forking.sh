#!/bin/bash
# case: outside sinter-only needs=jq needs=python3 timeout=120
# As the command of a systemd unit, `sinter run` ends with its program, and leaves a daemon to the service manager.
. "$GUESTS/service/service.bash"

# It notes how the command ends, and how the process in the file `pid` does if that becomes its child.
cat >manager.py <<'SCRIPT'
import ctypes, os, sys
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
command = os.fork()
if command == 0:
    os.environ["SYSTEMD_EXEC_PID"] = str(os.getpid())
    os.execvp("sinter", ["sinter", "run", *sys.argv[1:]])
while True:
    try: pid, status = os.wait()
    except ChildProcessError: break
    if pid == command or (os.path.exists("pid") and open("pid").read() == f"{pid}\n"):
        with open("events", "a") as events:
            print("command" if pid == command else "daemon", os.waitstatus_to_exitcode(status), file=events)
SCRIPT
cat >daemon <<'SCRIPT'
trap 'exit 7' TERM
echo $$ >pid
while :; do sleep 0.05 & wait; done
SCRIPT
start() {
    rm -f pid
    python3 -S manager.py --name unit "$@" -- sh -c 'setsid --fork sh daemon; until [ -s pid ]; do sleep 0.05; done' &
    eventually grep -q command events
}

start --stats stats --metrics 127.0.0.1:9100
sinter ps --json unit | holds "any(.pods[0].processes[]; .pid == $(cat pid))"
exec 3<>/dev/tcp/127.0.0.1/9100
printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
cat <&3 >page
has '^sinter_uptime_seconds' page
exec 3<&-
kill "$(cat pid)"
wait $!
happened "command 0,daemon 7"
holds '.pod == "unit"' stats

start
kill -USR1 "$(cat pid)"
wait $!
happened "command 0,daemon -10"

start
exits 0 sinter down unit
wait $!
happened "command 0,daemon 7"

# A program in the foreground has the pod's pid, and its command outlasts the pod.
rm pid
python3 -S manager.py --name unit --stats final -- sh daemon &
eventually test -s pid
sinter ps --json | holds ".pods[0].pid == $(cat pid)"
exits 0 sinter down
holds '.pod == "unit"' final
wait $!
happened "command 7"

exits 0 python3 -S manager.py --nic no-such -- true
expect 1 "$(grep -c '^sinter:' err)"
happened "command 125"

# With --grace, Sinter itself ends what is left.
start --grace 5s 2>err
wait $!
has 'left: sending SIGTERM' err
