// Many threads, children or timers wait for one thing and end together. None may be left behind.
// case: timeout=60
#include "case.h"

#include <poll.h>
#include <stdatomic.h>

enum { THREADS = 1000, CHILDREN = 100, TIMERS = 2000, PIPE_PAGES = 16 };

static int ends[2];
static atomic_int started;
static pthread_t threads[THREADS];

static void start_all(int count, void *(*run)(void *)) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    for (long index = 0; index < count; index++) CHECK(!pthread_create(&threads[index], &small, run, (void *)index));
    while (started < count) sleep_ms(1);
    sleep_ms(20);
}

static long sum_of_all(int count) {
    long sum = 0;
    for (int index = 0; index < count; index++) sum += (long)join_thread(threads[index]);
    return sum;
}

static void *read_a_byte(void *unused) {
    (void)unused;
    started++;
    return (void *)MUST(read(ends[0], &(char){0}, 1));
}

CASE(each_reader_wakes_the_next) {
    static char bytes[THREADS];
    MUST(pipe(ends));
    start_all(THREADS, read_a_byte);
    MUST(write(ends[1], bytes, THREADS));
    SHOW(sum_of_all(THREADS));
}

static void *read_to_nowhere_or_a_byte(void *index) {
    started++;
    return (void *)(long)(read(ends[0], index ? &(char){0} : BAD_POINTER, 1) == 1);
}

CASE(a_reader_that_faults_wakes_the_next) {
    MUST(pipe(ends));
    start_all(2, read_to_nowhere_or_a_byte);
    MUST(write(ends[1], "ab", 2));
    SHOW(sum_of_all(2));
}

static void *write_a_byte(void *unused) {
    (void)unused;
    started++;
    return (void *)MUST(write(ends[1], "x", 1));
}

CASE(each_writer_wakes_the_next) {
    static char bytes[PIPE_PAGES << 12];
    MUST(pipe(ends));
    MUST(write(ends[1], bytes, sizeof bytes));
    start_all(PIPE_PAGES, write_a_byte);
    MUST(read(ends[0], bytes, sizeof bytes));
    SHOW(sum_of_all(PIPE_PAGES));
}

static void *poll_until_readable(void *index) {
    struct pollfd entry = {ends[0], POLLIN, 0};
    started++;
    if ((long)index % 2) return (void *)(long)MUST(poll(&entry, 1, 1));
    return (void *)(long)MUST(poll(&entry, 1, -1));
}

CASE(pollers_stay_when_others_give_up) {
    MUST(pipe(ends));
    start_all(THREADS, poll_until_readable);
    long found = 0;
    for (int index = 1; index < THREADS; index += 2) found += (long)join_thread(threads[index]);
    MUST(write(ends[1], "x", 1));
    for (int index = 0; index < THREADS; index += 2) found += (long)join_thread(threads[index]);
    SHOW(found);
}

static pid_t children[CHILDREN];

static void *wait_for_own_child(void *index) {
    started++;
    return (void *)(long)(WEXITSTATUS(reap(children[(long)index])) == (long)index);
}

CASE(each_thread_reaps_its_own_child) {
    MUST(pipe(ends));
    for (int index = 0; index < CHILDREN; index++)
        children[index] = CHILD(close(ends[1]); read_a_byte(NULL); _exit(index));
    start_all(CHILDREN, wait_for_own_child);
    close(ends[1]);
    SHOW(sum_of_all(CHILDREN));
    SHOW(wait(NULL));
}

static sigset_t hold(int signal) {
    sigset_t held;
    sigemptyset(&held), sigaddset(&held, signal);
    MUST(sigprocmask(SIG_BLOCK, &held, NULL));
    return held;
}

static timer_t every_millisecond(int signal, int value) {
    timer_t timer;
    struct sigevent how = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal, .sigev_value.sival_int = value};
    MUST(timer_create(CLOCK_MONOTONIC, &how, &timer));
    MUST(timer_settime(timer, 0, &(struct itimerspec){{0, 1000000}, {0, 1000000}}, NULL));
    return timer;
}

CASE(blocked_timers_count_overruns_and_go_on) {
    static int signals[TIMERS];
    sigset_t held = hold(SIGRTMIN);
    for (int index = 0; index < TIMERS; index++) every_millisecond(SIGRTMIN, index);
    sleep_ms(200);
    int with_overruns = 0;
    for (int twice = 0; twice < TIMERS;) {
        siginfo_t info;
        MUST(sigwaitinfo(&held, &info));
        int count = ++signals[info.si_value.sival_int];
        with_overruns += count == 1 && info.si_overrun > 0;
        twice += count == 2;
    }
    SHOW(with_overruns);
}

CASE(a_timer_goes_on_after_its_signal_is_discarded) {
    needs_linux(6, 13);
    sigset_t held = hold(SIGUSR1);
    every_millisecond(SIGUSR1, 0);
    sleep_ms(20);
    signal(SIGUSR1, SIG_IGN), signal(SIGUSR1, (void (*)(int))abort);
    for (int round = 0; round < 2; round++) SHOW(sigwaitinfo(&held, NULL));
}
