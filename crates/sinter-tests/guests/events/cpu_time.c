// CPU time is what a thread has had, and nice values share it out.
#include "case.h"

#include <sched.h>
#include <sys/resource.h>

static void keep_to_one_cpu(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    MUST(sched_setaffinity(0, sizeof one, &one));
}

static long read_us(clockid_t clock) {
    struct timespec time;
    MUST(clock_gettime(clock, &time));
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

CASE(rivals_together_get_no_more_than_there_was) {
    keep_to_one_cpu();
    long start = now_us(), used_us = 0;
    for (int index = 0; index < 4; index++) CHILD(while (now_us() < start + 400000) {});
    struct rusage usage;
    while (wait3(NULL, 0, &usage) > 0) {
        used_us += (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000000 + usage.ru_utime.tv_usec + usage.ru_stime.tv_usec;
    }
    CHECK(used_us > 0 && used_us < (now_us() - start) * 5 / 4);
}

CASE(a_threads_own_clock_never_goes_back_and_reaches_any_value) {
    for (long last = 0, now; last < 30000; last = now) CHECK((now = read_us(CLOCK_THREAD_CPUTIME_ID)) >= last);
}

static void *computes(void *nice) {
    MUST(setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, 0) + (long)nice));
    for (;;) {}
}

// Weights of 1024 and 335 make three to one. The bounds leave room for the ticks of a busy machine.
CASE(nice_values_weigh_threads, option=--workers=1) {
    if (getpriority(PRIO_PROCESS, 0) > 14) skip("the nice value is too high already");
    keep_to_one_cpu();
    clockid_t clocks[2];
    for (long index = 0; index < 2; index++) {
        CHECK(pthread_getcpuclockid(start_thread(computes, (void *)(5 * index)), &clocks[index]) == 0);
    }
    while (read_us(clocks[0]) < 300000) sleep_ms(20);
    long usual = read_us(clocks[0]), nicer = read_us(clocks[1]);
    CHECK(usual > 2 * nicer && usual < 5 * nicer);
}
