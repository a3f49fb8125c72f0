#!/bin/bash
# Files that a guest shares with processes outside the pod.
# case: outside needs=python3
. "$GUESTS/case.bash"

# A pipe carries a large write whole, and its O_NONBLOCK stays as the outside has it.
$RUN head -c 1000000 /dev/zero | (sleep 0.1 && wc -c)
(sleep 0.1 && echo late) | {
    $RUN cat
    grep flags /proc/self/fdinfo/0
}

# Record locks exclude both ways.
cat >lock.py <<'PYTHON'
import fcntl, subprocess, sys
file = open("file", "a")
try:
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print("refused")
else:
    print("locked", flush=True)
    subprocess.run(sys.argv[1:], check=True)
PYTHON
# shellcheck disable=SC2086 # $RUN is a command and its arguments.
python3 -IS lock.py $RUN python3 -IS lock.py
mkfifo release
$RUN python3 -IS lock.py cat release >held &
eventually grep -q locked held
python3 -IS lock.py true
: >release
wait
python3 -IS lock.py true
