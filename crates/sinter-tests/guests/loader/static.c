// A static program at a fixed address.
// case: cflag=-static
#include "start.h"

CASE(starts) { check_two_copies(); }
