// A position-independent, dynamically linked program.
// case: cflag=-fPIE cflag=-pie
#include "start.h"

CASE(starts) { check_two_copies(); }
