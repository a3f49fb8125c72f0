// What the cases for glibc and for musl share.
#include "case.h"

#include <sys/prctl.h>

static volatile int done;
static pthread_barrier_t barrier;

static inline void expect_threads(int others) { pthread_barrier_init(&barrier, NULL, others + 1); }

static inline void meet(void) { pthread_barrier_wait(&barrier); }

// Puts a filter on every thread, which makes `mkdir` fail with EXDEV.
static inline void leave(void) {
    enum { LOAD = 0x20, SKIP_UNLESS = 0x15, GIVE = 6, SET_FILTER = 1, ALL_THREADS = 1 };
    struct { uint16_t code; uint8_t yes, no; uint32_t value; } steps[] = {
        {LOAD, 0, 0, 0}, {SKIP_UNLESS, 0, 1, SYS_mkdir}, {GIVE, 0, 0, 0x50000 | EXDEV}, {GIVE, 0, 0, 0x7fff0000}};
    struct { unsigned short count; void *steps; } program = {4, steps};
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(syscall(SYS_seccomp, SET_FILTER, ALL_THREADS, &program) == 0);
}

static inline void make_mutex(pthread_mutex_t *mutex, int type, int robustness, int protocol) {
    pthread_mutexattr_t how;
    pthread_mutexattr_init(&how), pthread_mutexattr_settype(&how, type), pthread_mutexattr_setrobust(&how, robustness);
    pthread_mutexattr_setprotocol(&how, protocol), CHECK(pthread_mutex_init(mutex, &how) == 0);
}

enum { MUTEXES = 4 };
static pthread_mutex_t mutexes[MUTEXES];
static pthread_rwlock_t shared_lock = PTHREAD_RWLOCK_INITIALIZER;

static inline void *hold_locks(void *unused) {
    for (int index = 0; index < MUTEXES; index++) CHECK(pthread_mutex_lock(&mutexes[index]) == 0);
    CHECK(pthread_rwlock_wrlock(&shared_lock) == 0), meet(), meet();
    SHOW(pthread_mutex_trylock(&mutexes[0])), SHOW(pthread_mutex_unlock(&mutexes[0]));
    for (int index = 0; index < MUTEXES; index++) SHOW(pthread_mutex_unlock(&mutexes[index]));
    SHOW(pthread_rwlock_unlock(&shared_lock)), SHOW(pthread_rwlock_trywrlock(&shared_lock));
    return unused;
}

static inline void *await_lock(void *mutex) { return (void *)(long)(pthread_mutex_lock(mutex) | pthread_mutex_unlock(mutex)); }

// One thread holds a lock of each kind that records its owner, and others wait for those.
static inline void locks_keep_their_owners(void) {
    make_mutex(&mutexes[0], PTHREAD_MUTEX_RECURSIVE, PTHREAD_MUTEX_STALLED, PTHREAD_PRIO_NONE);
    make_mutex(&mutexes[1], PTHREAD_MUTEX_ERRORCHECK, PTHREAD_MUTEX_STALLED, PTHREAD_PRIO_NONE);
    make_mutex(&mutexes[2], PTHREAD_MUTEX_ERRORCHECK, PTHREAD_MUTEX_ROBUST, PTHREAD_PRIO_NONE);
    make_mutex(&mutexes[3], PTHREAD_MUTEX_ERRORCHECK, PTHREAD_MUTEX_STALLED, PTHREAD_PRIO_INHERIT);
    expect_threads(1);
    pthread_t holder = start_thread(hold_locks, NULL), waiters[MUTEXES];
    meet();
    for (int index = 0; index < MUTEXES; index++) waiters[index] = start_thread(await_lock, &mutexes[index]);
    sleep_ms(50), leave(), meet(), join_thread(holder);
    for (int index = 0; index < MUTEXES; index++) SHOW(join_thread(waiters[index]));
}
