// Sleeps, alarms, POSIX timers, timerfds and CPU time.
#include "case.h"
#include <poll.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/timerfd.h>

static const struct itimerspec every_ms = {{0, 1000000}, {0, 1000000}};
static volatile sig_atomic_t caught;

static void note(int number) { caught = number; }

static sigset_t block(int number) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    MUST(sigprocmask(SIG_BLOCK, &set, NULL));
    return set;
}

CASE(a_handler_ends_a_sleep) {
    struct timespec left;
    signal(SIGALRM, note);
    SHOW(alarm(100)), SHOW(alarm(0) >= 99);
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
    SHOW(nanosleep(&(struct timespec){20, 0}, &left)), SHOW(left.tv_sec > 10 && left.tv_sec < 20);
    SHOW(poll(NULL, 0, 20000));
    SHOW(nanosleep(&(struct timespec){0, 1000000000}, NULL));
    SHOW(clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &(struct timespec){1, 0}, NULL));
    SHOW(clock_nanosleep(CLOCK_MONOTONIC_COARSE, 0, &left, NULL));
    show_end(CHILD(SHOW(alarm(0))));
}

CASE(sleeps_are_never_short) {
    for (long ns = 1; ns < 4000000; ns *= 3) {
        struct timespec before, after;
        MUST(clock_gettime(CLOCK_MONOTONIC, &before));
        MUST(nanosleep(&(struct timespec){0, ns}, NULL));
        MUST(clock_gettime(CLOCK_MONOTONIC, &after));
        CHECK((after.tv_sec - before.tv_sec) * 1000000000 + after.tv_nsec - before.tv_nsec >= ns);
    }
}

CASE(posix_timers_count_overruns) {
    sigset_t set = block(SIGUSR1);
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1, .sigev_value.sival_int = 42};
    struct itimerspec setting;
    siginfo_t info;
    timer_t timer;
    event._sigev_un._tid = gettid();
    MUST(timer_create(CLOCK_MONOTONIC, &event, &timer));
    MUST(timer_settime(timer, 0, &every_ms, NULL));
    sleep_ms(30);
    SHOW(sigwaitinfo(&set, &info)), SHOW(info.si_code == SI_TIMER), SHOW(info.si_int), SHOW(info.si_overrun >= 20);
    SHOW(timer_gettime(timer, &setting)), SHOW(setting.it_interval.tv_nsec), SHOW(setting.it_value.tv_nsec <= 1000000);
    SHOW(timer_delete(timer)), SHOW(timer_gettime(timer, &setting));
    event.sigev_signo = 99;
    SHOW(timer_create(CLOCK_MONOTONIC, &event, &timer));
}

static void post(union sigval fd) { MUST(write(fd.sival_int, "x", 1)); }

CASE(a_timer_starts_a_thread) {
    int ends[2];
    timer_t timer;
    MUST(pipe(ends));
    struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = post, .sigev_value = {ends[1]}};
    MUST(timer_create(CLOCK_REALTIME, &event, &timer));
    MUST(timer_settime(timer, TIMER_ABSTIME, &(struct itimerspec){.it_value = {1, 0}}, NULL));
    SHOW(read(ends[0], &(char){0}, 1));
}

CASE(timerfds) {
    uint64_t count;
    int fd = MUST(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK));
    SHOW(read(fd, &count, 8));
    MUST(timerfd_settime(fd, 0, &every_ms, NULL));
    sleep_ms(20);
    SHOW(read(fd, &count, 8)), SHOW(count >= 20);
    for (int i = 0; i < 3; i++) SHOW(poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1)), SHOW(read(fd, &count, 8));
    sleep_ms(2);
    MUST(timerfd_settime(fd, 0, &(struct itimerspec){0}, NULL));
    SHOW(read(fd, &count, 8)), SHOW(read(fd, &count, 4));
    SHOW(timerfd_create(CLOCK_PROCESS_CPUTIME_ID, 0)), SHOW(timerfd_settime(0, 0, &every_ms, NULL));
}

// Linux counts the timer in ticks, so on a busy machine it can expire before the time has been used.
CASE(cpu_time_is_each_guests_own) {
    struct rusage usage;
    struct timespec used;
    signal(SIGPROF, note);
    show_end(CHILD(MUST(setitimer(ITIMER_PROF, &(struct itimerval){.it_value = {0, 100000}}, NULL));
                   while (!caught || clock() < CLOCKS_PER_SEC / 10) continue));
    MUST(getrusage(RUSAGE_CHILDREN, &usage));
    SHOW(usage.ru_utime.tv_sec || usage.ru_utime.tv_usec + usage.ru_stime.tv_usec >= 80000);
    MUST(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used));
    SHOW(used.tv_sec == 0 && used.tv_nsec < 80000000);
}

CASE(the_cpu_limit_signals) {
    show_end(CHILD(MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
                   MUST(setrlimit(RLIMIT_CPU, &(struct rlimit){0, 5})); for (;;) continue));
}

static __thread volatile sig_atomic_t samples;

static void sample(int number) { samples += number == SIGPROF; }

static void *be_sampled(void *unused) {
    while (samples < 10) continue;
    return unused;
}

CASE(profiling_signals_go_to_the_busy_thread) {
    timer_t timer;
    signal(SIGPROF, sample);
    MUST(setitimer(ITIMER_PROF, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL));
    join_thread(start_thread(be_sampled, NULL));
    MUST(setitimer(ITIMER_PROF, &(struct itimerval){{0, 0}, {0, 0}}, NULL));
    MUST(timer_create(CLOCK_PROCESS_CPUTIME_ID, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGPROF}, &timer));
    MUST(timer_settime(timer, 0, &every_ms, NULL));
    join_thread(start_thread(be_sampled, NULL));
    SHOW(samples < 10);
}
