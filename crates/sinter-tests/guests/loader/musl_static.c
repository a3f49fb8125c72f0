// A static musl program.
// case: cc=musl-gcc cflag=-static
#include "start.h"

CASE(starts) { check_two_copies(); }
