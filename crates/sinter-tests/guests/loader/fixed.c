// A dynamically linked program at a fixed address.
// case: cflag=-fno-pie cflag=-no-pie
#include "start.h"

CASE(starts) { check_two_copies(); }
