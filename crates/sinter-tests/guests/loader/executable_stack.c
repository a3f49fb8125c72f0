// A program that asks for an executable stack gets one.
// case: cflag=-Wl,-z,execstack
#include "case.h"

CASE(runs_code) {
    volatile unsigned char code[] = {0xb8, 42, 0, 0, 0, 0xc3}; // mov $42, %eax; ret
    int (*volatile run)(void) = (int (*)(void))(void *)code;
    SHOW(run());
}
