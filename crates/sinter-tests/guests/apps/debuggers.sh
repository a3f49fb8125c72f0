#!/bin/bash
# gdb and strace, from inside the pod, on a program with threads.
# case: needs=gdb needs=strace needs=cc timeout=120
. "$GUESTS/case.bash"

cat >server.c <<'END'
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>
void serve(void) { for (;;) chdir("/usr"), usleep(10000); }
void *second(void *ready) { creat(ready, 0600), serve(); return 0; }
int main(int count, char **words) {
    pthread_t thread;
    pthread_create(&thread, 0, second, words[1]), pthread_join(thread, 0);
}
END
cc -g server.c -o server
chmod 777 .
debug() { gdb -batch -nx -iex 'set debuginfod enabled off' "$@" 2>&1 | grep -oE '^#.* (serve|second|main) \(' | awk '{print $(NF-1)}'; }
start() {
    rm -f ready
    "$@" ./server ready &
    server=$!
    eventually test -e ready
}
stop() { kill "$server" && status wait "$server"; }
attach_both() {
    start "$@"
    debug -ex 'thread apply all bt' -p "$server"
    stop
    start "$@"
    rm -f calls
    strace -qq -f -e trace=chdir -o calls -p "$server" &
    eventually grep -q '= 0' calls
    stop
    wait
    head -1 calls | tr -d ' 0-9'
}

debug -ex 'break serve' -ex 'run ready' -ex bt ./server
if [ "$EUID" = 0 ] || [ "$(cat /proc/sys/kernel/yama/ptrace_scope 2>/dev/null || echo 0)" = 0 ]; then attach_both env; fi
if setpriv --reuid=65534 true 2>/dev/null; then attach_both setpriv --reuid=65534 --regid=65534 --clear-groups; fi
