// A program with musl's dynamic linker.
// case: cc=musl-gcc
#include "start.h"

CASE(starts) { check_two_copies(); }
