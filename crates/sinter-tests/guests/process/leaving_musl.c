// case: cc=musl-gcc
#include "leaving_threads.h"

CASE(locks_keep_their_owners) { locks_keep_their_owners(); }
