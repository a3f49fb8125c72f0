#!/bin/bash
# case: outside sinter-only needs=cc needs=perf
# perf names the functions of guests, fused or forked.
. "$GUESTS/cli/cli.bash"

perf record --event cpu-clock:u --no-buildid --no-bpf-event true >/dev/null 2>&1 || skip "perf cannot sample here"
cc -x c -o spin - <<'C'
#include <sys/wait.h>
#include <unistd.h>
void in_the_parent(void) { for (volatile int turn = 0; turn < 30000000; turn++) {} }
void in_the_child(void) { for (volatile int turn = 0; turn < 30000000; turn++) {} }
int main(void) {
    if (fork() == 0) in_the_child(), _exit(0);
    in_the_parent();
    wait(0);
}
C
exits 0 perf record --event cpu-clock:u --no-buildid --no-bpf-event sinter run -- sh -c './spin; :'
exits 0 perf report --stdio --sort dso,symbol
has 'spin .* in_the_parent' out
has 'spin .* in_the_child' out
