#!/bin/bash
# case: outside sinter-only needs=cc needs=readelf
# `sinter dump` writes the memory of one running process, which goes on.
. "$GUESTS/cli/cli.bash"

cc -x c -o waits - <<'C'
#include <stdio.h>
#include <unistd.h>
char made[32];
int main(void) {
    snprintf(made, sizeof made, "made-by-%d", getpid());
    printf("%d\n", getpid());
    fflush(stdout);
    while (access("go-on", F_OK)) usleep(10000);
    return 7;
}
C
sinter run -- ./waits >pid &
pod=$!
eventually test -s pid
pid=$(cat pid)

exits 0 sinter dump --pid "$pid" --output taken
expect 600 "$(stat -c %a taken)"
readelf --notes taken >notes
has NT_PRSTATUS notes
grep -qa "made-by-$pid" taken || fail "the core lacks the process's data"

exits 125 sinter dump --pid "$pid" --output taken
has 'taken: File exists' err
exits 125 sinter dump --pid $$ --output other
has 'is no guest' err
[ ! -e other ] || fail "a file is left"

touch go-on
ended=0
wait $pod || ended=$?
expect 7 $ended
