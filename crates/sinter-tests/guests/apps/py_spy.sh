#!/bin/bash
# py-spy, from inside the pod, on a program with threads.
# case: root needs=py-spy needs=python3 timeout=120
. "$GUESTS/case.bash"

cat >server.py <<'END'
import sys, threading, time
def compute():
    open("ready", "w").close()
    end = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end: sum(range(1000))
def supervise():
    thread = threading.Thread(target=compute)
    thread.start()
    thread.join()
supervise()
END
chmod 777 .
functions() { grep -oE '\b(compute|supervise) \(' "$@" | sort -u; }
start() {
    rm -f ready profile
    "$@" /usr/bin/python3 server.py 1000 &
    eventually test -e ready
}
stop() { kill $! && status wait $!; }

start env
py-spy dump --pid $! | functions
stop
start env
py-spy record --pid $! --duration 1 --idle --format raw --output profile >log
functions profile
stop
py-spy record --idle --format raw --output profile -- /usr/bin/python3 server.py 3 >log 2>&1 || grep -q 'No child' log
functions profile
if setpriv --reuid=65534 true 2>/dev/null; then
    start setpriv --reuid=65534 --regid=65534 --clear-groups
    py-spy dump --pid $! | functions
    stop
fi
