#!/bin/bash
# case: outside sinter-only needs=cc needs=objdump
# A crash is told with the program's name, the signal, and the file that holds the instruction.
. "$GUESTS/cli/cli.bash"
ulimit -c 0

cc -x c -O1 -o broken - <<'C'
int main(int count, char **words) { return *(volatile char *)(count > 1 ? (char *)main : (char *)16) = **words; }
C
exits 139 sinter run -- ./broken
has "^sinter: broken \(pid [0-9]+\) crashed with SIGSEGV on address 0x10 \(not mapped\), at 0x[0-9a-f]+ \($PWD/broken\+0x" err
objdump --disassemble=main broken >code
has "^ *$(sed 's/.* at [^+]*+0x\([0-9a-f]*\).*/\1/' err):.*mov" code

exits 139 sinter run -- ./broken constant
has "on address 0x[0-9a-f]+ \($PWD/broken\+" err

# Its callers follow, for `abort` too.
cc -x c -g -o aborts - <<'C'
#include <stdlib.h>
void inner(void) { abort(); }
void outer(void) { inner(); }
int main(void) { outer(); }
C
exits 134 sinter run -- ./aborts
has '^sinter: aborts \(pid [0-9]+\) crashed with SIGABRT, at ' err
grep -oE 'aborts\+0x[0-9a-f]+' err | cut -d+ -f2 | while read -r offset; do printf '%x\n' $((offset - 1)); done >calls
expect 'inner outer main _start' "$(addr2line -f -e aborts <calls | sed -n 'p;n' | xargs)"

# A signal that was sent is no crash.
exits 139 sinter run -- sh -c 'kill -SEGV $$'
expect "" "$(cat err)"
