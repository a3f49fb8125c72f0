// Futexes: plain, shared, requeued, inheriting and robust.
#include "case.h"
#include <linux/futex.h>

static uint32_t words[2];

static long futex(void *word, int operation, int value, long timeout, void *second, int third) {
    return syscall(SYS_futex, word, operation, value, timeout, second, third);
}

static void *wait_for_bits(void *bits) { return (void *)futex(words, FUTEX_WAIT_BITSET, 0, 0, NULL, (long)bits); }

// Moving waiters to the word that they wait on counts them.
static void await_waiters(void *word, int count) {
    while (MUST(futex(word, FUTEX_REQUEUE, 0, 99, word, 0)) != count) sleep_ms(1);
}

CASE(refusals) {
    SHOW(futex(words, FUTEX_WAIT, 1, 0, NULL, 0));
    SHOW(futex(words, FUTEX_WAIT, 0, (long)&(struct timespec){0, 1000000}, NULL, 0));
    SHOW(futex(words, FUTEX_WAIT, 0, (long)&(struct timespec){0, -1}, NULL, 0));
    SHOW(futex(words, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME, 0, (long)&(struct timespec){1, 0}, NULL, 1));
    SHOW(futex(words, FUTEX_WAIT_BITSET, 0, 0, NULL, 0));
    SHOW(futex((char *)words + 1, FUTEX_WAKE, 1, 0, NULL, 0));
    SHOW(futex(BAD_POINTER, FUTEX_WAIT_PRIVATE, 0, 0, NULL, 0));
    SHOW(futex(BAD_POINTER, FUTEX_WAKE, 1, 0, NULL, 0));
    SHOW(futex(MUST(mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), FUTEX_WAKE, 1, 0, NULL, 0));
    SHOW(futex(words, FUTEX_CMP_REQUEUE, 1, 1, words + 1, 5));
    SHOW(futex(words, FUTEX_UNLOCK_PI, 0, 0, NULL, 0));
    SHOW(futex(words, FUTEX_LOCK_PI, 0, 0, NULL, 0)), SHOW(futex(words, FUTEX_LOCK_PI, 0, 0, NULL, 0));
    SHOW(futex(words, 99, 0, 0, NULL, 0));
}

CASE(bitsets_requeue_and_wake_op) {
    pthread_t threads[4];
    for (long i = 0; i < 4; i++) threads[i] = start_thread(wait_for_bits, (void *)(1L << i));
    await_waiters(words, 4);
    SHOW(futex(words, FUTEX_WAKE_PRIVATE, 9, 0, NULL, 0));
    SHOW(futex(words, FUTEX_WAKE_BITSET, 9, 0, NULL, 4));
    SHOW((long)join_thread(threads[2]));
    SHOW(futex(words, FUTEX_CMP_REQUEUE, 0, 2, words + 1, 0));
    SHOW(futex(words, FUTEX_WAKE_OP, 9, 9, words + 1, FUTEX_OP(FUTEX_OP_ADD, 5, FUTEX_OP_CMP_NE, 0)));
    SHOW(futex(words, FUTEX_WAKE_OP, 9, 9, words + 1, FUTEX_OP(FUTEX_OP_XOR, 1, FUTEX_OP_CMP_GT, 4)));
    SHOW(words[1]);
}

CASE(shared_by_object_and_offset) {
    int file = MUST(memfd_create("words", 0));
    MUST(ftruncate(file, 8192));
    char *whole = MUST(mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    pid_t child = CHILD(SHOW(futex(mmap(NULL, 4096, PROT_READ, MAP_SHARED, file, 4096), FUTEX_WAIT, 0, 0, NULL, 0)));
    await_waiters(whole + 4096, 1);
    CHECK(futex(whole, FUTEX_WAKE, 1, 0, NULL, 0) == 0 && futex(whole + 4096, FUTEX_WAKE, 1, 0, NULL, 0) == 1);
    show_end(child);
}

static pthread_mutex_t *shared_mutex(int protocol) {
    pthread_mutexattr_t attributes;
    pthread_mutex_t *mutex = MUST(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setprotocol(&attributes, protocol);
    CHECK(pthread_mutex_init(mutex, &attributes) == 0);
    return mutex;
}

CASE(a_dead_owner_is_reported) {
    for (int way = 0; way < 4; way++) {
        pthread_mutex_t *mutex = shared_mutex(way & 1 ? PTHREAD_PRIO_INHERIT : PTHREAD_PRIO_NONE);
        int ends[2];
        MUST(pipe(ends));
        pid_t child = CHILD(pthread_mutex_lock(mutex); MUST(write(ends[1], "x", 1)); sleep_ms(10);
                            if (way & 2) execlp("true", "true", NULL); raise(SIGKILL));
        MUST(read(ends[0], &(char){0}, 1));
        puts(errno_name(pthread_mutex_lock(mutex)));
        reap(child);
    }
}

static long total;

static void *count_up(void *mutex) {
    for (int i = 0; i < 2000; i++) {
        CHECK(pthread_mutex_lock(mutex) == 0);
        long seen = total;
        if (i % 16 == 0) syscall(SYS_sched_yield);
        total = seen + 1;
        CHECK(pthread_mutex_unlock(mutex) == 0);
    }
    return NULL;
}

CASE(inheriting_locks_exclude) {
    pthread_t threads[3];
    pthread_mutex_t *mutex = shared_mutex(PTHREAD_PRIO_INHERIT);
    for (int i = 0; i < 3; i++) threads[i] = start_thread(count_up, mutex);
    for (int i = 0; i < 3; i++) join_thread(threads[i]);
    SHOW(total);
}

static struct futex_waitv both[2];

static long wait_for_both(int count, long timeout) { return syscall(SYS_futex_waitv, both, count, 0, timeout, CLOCK_MONOTONIC); }

static void *wait_for_either(void *unused) { return (char *)unused + wait_for_both(2, 0); }

CASE(several_words) {
    needs_linux(5, 16);
    for (int index = 0; index < 2; index++) both[index] = (struct futex_waitv){0, (long)(words + index), FUTEX_32, 0};
    for (int index = 0; index < 2; index++) {
        pthread_t waiter = start_thread(wait_for_either, NULL);
        await_waiters(words + 1, 1);
        SHOW(futex(words + index, FUTEX_WAKE, 9, 0, NULL, 0)), SHOW(join_thread(waiter));
        SHOW(futex(words + !index, FUTEX_WAKE, 9, 0, NULL, 0));
    }
    SHOW(wait_for_both(2, (long)&(struct timespec){0, 1})), SHOW(wait_for_both(0, 0)), SHOW(wait_for_both(129, 0));
    words[1] = 1, SHOW(wait_for_both(2, 0));
    both[1].uaddr++, SHOW(wait_for_both(2, 0));
}
