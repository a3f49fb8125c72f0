// A static program that relocates itself.
// case: cflag=-fPIE cflag=-static-pie
#include "start.h"

CASE(starts) { check_two_copies(); }
