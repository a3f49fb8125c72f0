#!/bin/bash
# AddressSanitizer, whose search for leaks traces the program from a process that shares its memory.
# case: needs=cc timeout=120
. "$GUESTS/case.bash"

echo 'void *malloc(unsigned long); int main(int count) { for (int i = 0; i < 9; i++) count > 1 && malloc(77); }' >main.c
cc -fsanitize=address main.c -o main
status ./main
status ./main leak 2>log
grep -o 'detected memory leaks' log
