// Mappings that grow when the page below them is touched.
// case: notices
#include <sys/resource.h>

#include "case.h"

enum { PAGE = 4096, MIB = 1 << 20, RW = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

// One page that grows down, with 4 MiB free below it and then a page that does not.
static volatile char *map_top(void) {
    char *room = MUST(mmap(NULL, 4 * MIB + 2 * PAGE, RW, PRIVATE, -1, 0));
    MUST(munmap(room + PAGE, 4 * MIB + PAGE));
    return MUST(mmap(room + 4 * MIB + PAGE, PAGE, RW, PRIVATE | MAP_GROWSDOWN | MAP_FIXED, -1, 0));
}

CASE(as_far_as_it_is_touched) {
    volatile char *top = map_top();
    top[-8] = 1, top[-2 * MIB] = 2;
    SHOW(top[-8] + top[-2 * MIB] + top[-MIB]);
    SHOW(msync((char *)top - 2 * MIB, PAGE, 0));
    SHOW(msync((char *)top - 2 * MIB - PAGE, PAGE, 0));
}

CASE(not_past_its_limits) {
    MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    volatile char *top = map_top();
    show_end(CHILD(top[-3 * MIB - PAGE] = 1));
    show_end(CHILD(MUST(setrlimit(RLIMIT_STACK, &(struct rlimit){MIB, MIB})); top[-MIB] = 1));
    SHOW(mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS | MAP_GROWSDOWN, -1, 0));
}
