// With no option, protection keys keep programs that have the same rights apart, and no code can lift them.
// case: keys
#include "case.h"

HELPER(keeper) {
    static volatile long secret = 42;
    MUST(write(9, &(volatile long *){&secret}, sizeof(long *)));
    pause();
}

static pid_t keeper;

static void end(int unused) {
    (void)unused;
    kill(keeper, SIGKILL);
    reap(keeper);
    _exit(0);
}

static void load_after(void (*prepare)(void)) {
    int ends[2];
    volatile long *secret;
    MUST(pipe(ends));
    keeper = CHILD(dup2(ends[1], 9); exec_helper("keeper"));
    MUST(read(ends[0], &secret, sizeof secret));
    signal(SIGSEGV, end);
    prepare();
    CHECK(*secret != 42);
    end(0);
}

static void lift_keys(void) {
    for (int key = 0; key < 16; key++) pkey_set(key, 0);
}

// The monitor of its new domain is its own to take over, and has nothing of the keeper's.
static void leave_and_lift_keys(void) {
    MUST(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    lift_keys();
}

CASE(keys_cannot_be_lifted) {
    load_after(lift_keys);
}

CASE(code_that_leaves_takes_nothing_along) {
    load_after(leave_and_lift_keys);
}
