// case: outside
// Futexes in a file and in a System V segment, between a guest and a process outside the pod.
#include "case.h"

#include <linux/futex.h>
#include <sys/shm.h>

static struct shared {
    _Atomic int words[2], step;
    pthread_mutex_t mutex;
} *shared;

static long futex(void *word, int operation, int value, long more, void *second, int third) {
    return syscall(SYS_futex, word, operation, value, more, second, third);
}

static void map_file(void) {
    int file = MUST(open("shared", O_RDWR | O_CREAT, 0600));
    MUST(ftruncate(file, sizeof *shared));
    shared = MUST(mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}
static void map_segment(void) { shared = MUST(shmat(MUST(shmget(7, sizeof *shared, IPC_CREAT | 0600)), NULL, 0)); }
static pid_t start(const char *helper) { return CHILD(execlp("sh", "sh", "-c", "exec $RUN $0 $1", arguments[0], helper, NULL)); }
static void await_step(int step) { while (shared->step != step) sleep_ms(1); }
// Repeats a call until it has found a waiter.
#define UNTIL_FOUND(call) while (MUST(call) == 0) sleep_ms(1)

// One side waits four times, and the other ends each wait in another way.
static void be_woken(void) {
    SHOW(futex(shared->words, FUTEX_WAIT, 1, 0, NULL, 0));
    SHOW(futex(shared->words, FUTEX_WAIT, 0, (long)&(struct timespec){0, 1000000}, NULL, 0));
    SHOW(futex(shared->words, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME, 0, (long)&(struct timespec){1, 0}, NULL, 1));
    for (int step = 1; step <= 4; step++) {
        shared->step = step;
        SHOW(futex(shared->words, FUTEX_WAIT_BITSET, 0, 0, NULL, 2));
    }
    shared->step = 5;
}
static void wake(void) {
    static int own;
    await_step(1);
    for (int round = 0; round < 5; round++) CHECK(futex(shared->words, FUTEX_WAKE_BITSET, 1, 0, NULL, 1) == 0), sleep_ms(1);
    UNTIL_FOUND(futex(shared->words, FUTEX_WAKE, 1, 0, NULL, 0));
    await_step(2);
    FAILS(futex(shared->words, FUTEX_CMP_REQUEUE, 0, 1, shared->words + 1, 1), EAGAIN);
    UNTIL_FOUND(futex(shared->words, FUTEX_CMP_REQUEUE, 0, 1, shared->words + 1, 0));
    CHECK(futex(shared->words + 1, FUTEX_WAKE, 1, 0, NULL, 0) == 1);
    await_step(3);
    UNTIL_FOUND(futex(&own, FUTEX_WAKE_OP, 1, 1, shared->words, FUTEX_OP(FUTEX_OP_SET, 0, FUTEX_OP_CMP_EQ, 0)));
    await_step(4);
    UNTIL_FOUND(futex(shared->words, FUTEX_REQUEUE, 0, 1, &own, 0));
    MUST(futex(&own, FUTEX_WAKE, 1, 0, NULL, 0));
    await_step(5);
}

HELPER(wait_in_file) { map_file(), be_woken(); }
HELPER(wake_in_file) { map_file(), wake(); }
HELPER(wait_in_segment) { map_segment(), be_woken(); }
HELPER(wake_in_segment) { map_segment(), wake(); }
#define BESIDE(helper, ...) ({ pid_t guest = start(#helper); __VA_ARGS__; show_end(guest); })
CASE(a_guest_is_woken_in_a_file) { map_file(), BESIDE(wait_in_file, wake()); }
CASE(a_guest_wakes_in_a_file) { map_file(), BESIDE(wake_in_file, be_woken()); }
CASE(a_guest_is_woken_in_a_segment) { map_segment(), BESIDE(wait_in_segment, wake()); }
CASE(a_guest_wakes_in_a_segment) { map_segment(), BESIDE(wake_in_segment, be_woken()); }

static void ignore(int signal) { (void)signal; }
HELPER(interrupted) {
    map_file();
    MUST(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    ualarm(10000, 10000);
    SHOW(futex(shared->words, FUTEX_WAIT, 0, 0, NULL, 0));
    pid_t child = CHILD(futex(shared->words, FUTEX_WAIT, 0, 0, NULL, 0));
    sleep_ms(20), kill(child, SIGKILL), show_end(child);
}
CASE(a_signal_ends_the_wait) { BESIDE(interrupted, {}); }

static void make_mutex(int protocol) {
    pthread_mutexattr_t kind;
    map_file();
    CHECK(!pthread_mutexattr_init(&kind) && !pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED));
    CHECK(!pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST) && !pthread_mutexattr_setprotocol(&kind, protocol));
    CHECK(!pthread_mutex_init(&shared->mutex, &kind));
}
static void hold_until_wanted(void) {
    CHECK(!pthread_mutex_lock(&shared->mutex));
    shared->step = 1;
    while (!(*(volatile int *)&shared->mutex & FUTEX_WAITERS)) sleep_ms(1);
    sleep_ms(20);
}
static void take(void) { await_step(1), SHOW(pthread_mutex_lock(&shared->mutex)); }

HELPER(die_holding) { map_file(), hold_until_wanted(); }
HELPER(take) { map_file(), take(); }
CASE(a_dead_guest_leaves_a_robust_lock) { make_mutex(PTHREAD_PRIO_NONE), BESIDE(die_holding, take()); }
CASE(a_guest_inherits_a_robust_lock) { make_mutex(PTHREAD_PRIO_NONE), BESIDE(take, reap(CHILD(hold_until_wanted()))); }
CASE(a_guest_gets_a_priority_lock) {
    make_mutex(PTHREAD_PRIO_INHERIT), BESIDE(take, hold_until_wanted(), CHECK(!pthread_mutex_unlock(&shared->mutex)));
}

HELPER(cannot_hand_over) {
    map_file(), hold_until_wanted();
    // Only the kernel's refusal to wake it shows that the other side has gone to sleep.
    while (futex(&shared->mutex, FUTEX_WAKE, 1, 0, NULL, 0) == 0) sleep_ms(1);
    FAILS(futex(&shared->mutex, FUTEX_UNLOCK_PI, 0, 0, NULL, 0), EOPNOTSUPP);
    FAILS(futex(shared->words, FUTEX_WAIT_REQUEUE_PI, 0, 0, shared->words + 1, 0), EOPNOTSUPP);
}
CASE(what_cannot_cross_is_refused, sinter-only) {
    make_mutex(PTHREAD_PRIO_INHERIT);
    pid_t guest = start("cannot_hand_over");
    await_step(1);
    CHECK(pthread_mutex_lock(&shared->mutex) == EOWNERDEAD && reap(guest) == 0);
}
