// Policies, nice values and CPU masks.
#include "case.h"
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>

CASE(policies_read_back_and_are_inherited) {
    struct sched_param zero = {0};
    int before = getpriority(PRIO_PROCESS, 0);
    SHOW(sched_getscheduler(0));
    SHOW(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){1}));
    SHOW(sched_setscheduler(0, 77, &zero)), SHOW(sched_setscheduler(-1, SCHED_BATCH, &zero));
    SHOW(sched_setscheduler(0, SCHED_BATCH | SCHED_RESET_ON_FORK, &zero)), SHOW(sched_getscheduler(getpid()));
    SHOW(setpriority(PRIO_PROCESS, 0, 100));
    reap(CHILD(SHOW(sched_getscheduler(0)); SHOW(getpriority(PRIO_PROCESS, 0))));
    SHOW(sched_get_priority_max(SCHED_RR)), SHOW(sched_get_priority_min(77));
    MUST(setrlimit(RLIMIT_NICE, &(struct rlimit){0, 0})), MUST(setrlimit(RLIMIT_RTPRIO, &(struct rlimit){0, 0}));
    if (setuid(65534) == 0) {
        CHECK(before == 19 || setpriority(PRIO_PROCESS, 0, before) == -1);
        FAILS(sched_setscheduler(0, SCHED_FIFO | SCHED_RESET_ON_FORK, &(struct sched_param){1}), EPERM);
    }
}

CASE(a_mask_moves_the_thread) {
    cpu_set_t allowed, one, seen;
    MUST(sched_getaffinity(0, sizeof allowed, &allowed));
    CPU_ZERO(&one);
    SHOW(sched_setaffinity(0, sizeof one, &one));
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        MUST(sched_setaffinity(0, sizeof one, &one));
        CHECK(sched_getcpu() == cpu);
        CHECK(reap(CHILD(MUST(sched_getaffinity(0, sizeof seen, &seen)); CHECK(CPU_EQUAL(&seen, &one));
                         CHECK(sched_getcpu() == cpu))) == 0);
    }
}

static volatile int stage;

static void *work_when_idle(void *unused) {
    MUST(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}));
    for (int i = 1; i < 6; i += 2) {
        while (stage != i - 1) continue;
        stage = i;
    }
    return unused;
}

CASE(batch_work_is_not_starved) {
    pthread_t thread = start_thread(work_when_idle, NULL);
    for (int i = 2; i < 7; i += 2) {
        while (stage != i - 1) continue;
        stage = i;
    }
    join_thread(thread);
    SHOW(stage);
}

CASE(batch_processes_do_not_starve_each_other) {
    MUST(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}));
    for (int round = 0; round < 20; round++) {
        pid_t rivals[] = {CHILD(for (;;) {}), CHILD(for (;;) {})};
        for (volatile long count = 0; count < 20000000; count++) {}
        for (int index = 0; index < 2; index++) MUST(kill(rivals[index], SIGKILL)), SHOW(reap(rivals[index]));
    }
}

static void sleep_beside_batch_work(long length_ns) {
    stage = 0;
    pthread_t thread = start_thread(work_when_idle, NULL);
    for (int i = 2; i < 7; i += 2) {
        while (stage != i - 1) nanosleep(&(struct timespec){0, length_ns}, NULL);
        stage = i;
    }
    join_thread(thread);
    SHOW(stage);
}

CASE(short_sleeps_do_not_starve_batch_work) { sleep_beside_batch_work(1000); }

// At one of these lengths, the sleep ends just as its thread is leaving the CPU.
CASE(no_length_of_sleep_starves_batch_work) {
    MUST(prctl(PR_SET_TIMERSLACK, 1));
    for (long length_ns = 50; length_ns < 20000; length_ns += length_ns / 4) sleep_beside_batch_work(length_ns);
}

static void compute(long wanted_ms) {
    // A gap between two readings of the clock is time that it did not get.
    for (long used_ns = 0, last = 0; used_ns < wanted_ms * 1000000;) {
        struct timespec time;
        MUST(clock_gettime(CLOCK_MONOTONIC, &time));
        long now = time.tv_sec * 1000000000 + time.tv_nsec;
        if (now - last < 10000) used_ns += now - last;
        last = now;
    }
}

// A busy machine can only make these take longer.
HELPER(use_a_share) {
    long start = now_ms();
    compute(60);
    CHECK(now_ms() - start >= 150);
}

HELPER(use_a_share_as_four_users) {
    long start = now_ms();
    pid_t workers[4];
    for (int index = 0; index < 4; index++) workers[index] = CHILD(MUST(setuid(1 + index)); compute(60));
    for (int index = 0; index < 4; index++) CHECK(reap(workers[index]) == 0);
    CHECK(now_ms() - start >= 600);
}

static void run_with_a_share(const char *helper) {
    FILE *pod = fopen("pod.toml", "w");
    fprintf(pod, "[programs.busy]\ncommand = ['%s', '%s']\ncpu = '30%%'\nessential = true\n", arguments[0], helper);
    fclose(pod);
    MUST(execlp("sinter", "sinter", "up", "--isolation=domains", NULL));
}

CASE(a_share_is_a_ceiling, outside, sinter-only) {
    run_with_a_share("use_a_share");
}

CASE(domains_have_one_share_between_them, root, outside, sinter-only) {
    run_with_a_share("use_a_share_as_four_users");
}
