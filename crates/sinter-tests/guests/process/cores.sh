#!/bin/bash
# case: needs=cc needs=gdb notices timeout=120
# A crash leaves the core that Linux would: every thread, the program's memory and nobody else's.
. "$GUESTS/case.bash"

[ "$(cat /proc/sys/kernel/core_pattern /proc/sys/kernel/core_uses_pid)" = $'core\n0' ] || skip "kernel.core_pattern is not the default"
ulimit -c unlimited 2>/dev/null || skip "a hard limit is too low"
cc -x c -g -pthread -D_GNU_SOURCE -o broken - <<'C'
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>
int ready[2];
char *heap, *hidden, *shared;
__thread int own;
void *rest(void *unused) { own = 7; for (write(ready[1], "", 1);;) pause(); }
void inner(const char *how) { if (*how == 'a') abort(); *(volatile int *)16 = 1; }
char *page(int flags, const char *text) {
    char *page = mmap(0, 4096, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    return memcpy(page, "mark-", 5), strcat(page, text);
}
int main(int count, char **words) {
    pipe(ready), pthread_create(&(pthread_t){0}, 0, rest, 0), read(ready[0], &(char){0}, 1);
    heap = strdup("on the heap"), shared = page(MAP_SHARED, "shared"), hidden = page(MAP_PRIVATE, "hidden");
    madvise(hidden, 4096, MADV_DONTDUMP);
    if (*words[1] == 'u') prctl(PR_SET_DUMPABLE, 0);
    inner(words[1]);
}
C
crash() { perl -e 'system @ARGV; printf "status %#x\n", $?' ./broken "$1"; }
debug() { gdb -batch -nx -iex 'set debuginfod enabled off' "$@" broken core 2>&1; }

MARK=mark-neighbour sleep 1000 &
for how in fault abort; do
    crash $how
    stat --format %A core
    debug -ex 'thread apply all bt' | grep -oE 'Program terminated with signal [A-Z]+|\b(inner|main|rest) \(' | sort -u
    debug -ex 'printf "%s, %s\n", heap, shared' -ex 'thread 2' -ex 'printf "own %d\n", own' | grep -E '^(on the|own )'
    grep -aoE 'mark-(hidden|shared|neighbour)' core | sort -u
done
kill $!
rm core

crash undumpable
(ulimit -c 0 && crash fault)
mkdir core
crash fault
rmdir core
ls
