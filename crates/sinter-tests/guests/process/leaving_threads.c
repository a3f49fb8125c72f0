// A process with several threads moves to plain Linux, where all but the first have new ids.
#include "leaving_threads.h"

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/user.h>

static void *compute(void *unused) {
    double sum = 0;
    long count = 0;
    for (meet(); !done; count++) sum += 1, count % 1000 || getppid();
    return sum == count ? "computed" : unused;
}

static void *read_text(void *end) {
    static char text[8];
    meet(), MUST(read((long)end, text, 7));
    return text;
}

static void *leave_now(void *result) { return leave(), result; }

CASE(each_goes_on_where_it_was) {
    int ends[2];
    MUST(pipe(ends)), expect_threads(2);
    pthread_t busy = start_thread(compute, "wrong"), reader = start_thread(read_text, (void *)(long)ends[0]);
    meet(), puts(join_thread(start_thread(leave_now, "left")));
    done = 1, MUST(write(ends[1], "read", 4));
    puts(join_thread(busy)), puts(join_thread(reader));
    FAILS(mkdir("made", 0777), EXDEV);
}

static void *leave_together(void *unused) { return meet(), leave(), unused; }

CASE(all_leave_at_once) {
    pthread_t threads[40];
    expect_threads(40);
    for (int index = 0; index < 40; index++) threads[index] = start_thread(leave_together, NULL);
    leave_together(NULL);
    for (int index = 0; index < 40; index++) join_thread(threads[index]);
    FAILS(mkdir("made", 0777), EXDEV);
}

static pthread_mutex_t counter_lock;
static long counter;

static void *count_once(void *unused) {
    CHECK(pthread_mutex_lock(&counter_lock) == 0), counter++, CHECK(pthread_mutex_unlock(&counter_lock) == 0);
    return unused;
}

static void *churn(void *starts_threads) {
    long count = 0;
    for (meet(); !done; count++) starts_threads ? join_thread(start_thread(count_once, NULL)) : count_once(NULL);
    return (void *)count;
}

static void leave_amid_churn(int round) {
    pthread_t threads[4];
    int type = round % 2 ? PTHREAD_MUTEX_RECURSIVE : PTHREAD_MUTEX_ERRORCHECK;
    make_mutex(&counter_lock, type, round % 6 / 2 == 1, round % 6 / 2 == 2 ? PTHREAD_PRIO_INHERIT : PTHREAD_PRIO_NONE);
    expect_threads(4);
    for (long index = 0; index < 4; index++) threads[index] = start_thread(churn, (void *)(index % 2));
    meet(), usleep(round * 200), leave(), usleep(1000), done = 1;
    long total = 0;
    for (int index = 0; index < 4; index++) total += (long)join_thread(threads[index]);
    CHECK(total == counter);
}

CASE(threads_start_end_and_take_locks_meanwhile, timeout=120) {
    for (int round = 0; round < 30; round++) CHECK(reap(CHILD(leave_amid_churn(round))) == 0);
}

static void *outlive(void *first) {
    join_thread((pthread_t)first), leave(), puts("alone");
    exit(3);
}

CASE(the_first_has_ended) { show_end(CHILD(start_thread(outlive, (void *)pthread_self()), pthread_exit(NULL))); }

static __thread int own_value;

static void *with_settings(void *unused) {
    sigset_t set;
    siginfo_t info;
    stack_t stack;
    char name[16];
    timer_t timer;
    sigemptyset(&set), sigaddset(&set, SIGRTMIN), pthread_sigmask(SIG_BLOCK, &set, NULL), own_value = 7;
    MUST(sigaltstack(&(stack_t){malloc(1 << 16), 0, 1 << 16}, NULL)), MUST(prctl(PR_SET_NAME, "second"));
    MUST(prctl(PR_SET_TIMERSLACK, 1234)), MUST(nice(5)), raise(SIGRTMIN);
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMIN, ._sigev_un._tid = gettid()};
    MUST(timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer));
    meet(), meet();
    MUST(sigaltstack(NULL, &stack)), MUST(prctl(PR_GET_NAME, name)), puts(name);
    SHOW(own_value), SHOW(stack.ss_size), SHOW(prctl(PR_GET_TIMERSLACK)), SHOW(nice(0));
    MUST(sigwaitinfo(&set, &info)), SHOW(info.si_pid == getpid());
    MUST(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1000000}}, NULL));
    while (sigtimedwait(&set, &info, &(struct timespec){0}) < 0) {}
    SHOW(info.si_code == SI_TIMER);
    meet(), MUST(sigwaitinfo(&set, &info)), SHOW(info.si_value.sival_int);
    return unused;
}

CASE(settings_signals_and_timers_stay_with_their_thread) {
    expect_threads(1);
    pthread_t thread = start_thread(with_settings, NULL);
    meet(), leave(), meet(), meet();
    CHECK(pthread_sigqueue(thread, SIGRTMIN, (union sigval){5}) == 0), join_thread(thread);
    SHOW(own_value), SHOW(nice(0));
}

CASE(locks_keep_their_owners) { locks_keep_their_owners(); }

static void *die_with(void *mutex) { return pthread_mutex_lock(mutex), meet(), meet(), NULL; }

CASE(a_robust_lock_in_shared_memory) {
    int file = MUST(memfd_create("lock", 0));
    MUST(ftruncate(file, 4096));
    pthread_mutex_t *mutex = MUST(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    make_mutex(mutex, PTHREAD_MUTEX_NORMAL, PTHREAD_MUTEX_ROBUST, PTHREAD_PRIO_NONE), expect_threads(1);
    start_thread(die_with, mutex), meet(), leave(), meet();
    SHOW(pthread_mutex_lock(mutex) == EOWNERDEAD);
}

static int numbers[4096];

static void *keep_numbers(void *unused) {
    for (int index = 0; index < 4096; index++) numbers[index] = index % 3 ? gettid() : index % 7;
    long sum = 0;
    for (int index = 0; index < 4096; index++) sum += numbers[index];
    meet(), meet();
    for (int index = 0; index < 4096; index++) sum -= numbers[index];
    return SHOW(sum), unused;
}

CASE(data_that_equals_an_id_is_left_alone) {
    expect_threads(1);
    pthread_t thread = start_thread(keep_numbers, NULL);
    meet(), leave(), meet(), join_thread(thread);
}

static void *idle(void *unused) { return meet(), pause(), unused; }

CASE(a_child_with_threads_comes_along) {
    int ends[2], ready[2];
    MUST(pipe(ends)), MUST(pipe(ready));
    pid_t child = CHILD({
        expect_threads(1);
        pthread_t reader = start_thread(read_text, (void *)(long)ends[0]);
        meet(), MUST(write(ready[1], "", 1)), _exit(strlen(join_thread(reader)));
    });
    MUST(read(ready[0], &(char){0}, 1)), leave(), MUST(write(ends[1], "abc", 3)), show_end(child);
}

// A tracer must never find the stand-in, or the code that rebuilds the process.
CASE(a_tracer_on_linux_attaches_to_one_guest_after_another) {
    int ready[2];
    pid_t targets[3];
    MUST(pipe(ready));
    for (int index = 0; index < 3; index++)
        targets[index] = CHILD({
            numbers[0] = 10 + index, expect_threads(1), start_thread(idle, NULL), meet();
            MUST(write(ready[1], "", 1)), pause();
        }),
        MUST(read(ready[0], &(char){0}, 1));
    show_end(CHILD({
        for (int index = 0; index < 3; index++) {
            struct user_regs_struct registers;
            MUST(ptrace(PTRACE_ATTACH, targets[index], 0, 0)), MUST(waitpid(targets[index], NULL, 0));
            MUST(ptrace(PTRACE_GETREGS, targets[index], 0, &registers));
            SHOW((int)ptrace(PTRACE_PEEKDATA, targets[index], numbers, 0)), SHOW(registers.fs_base == pthread_self());
            CHECK(dladdr((void *)registers.rip, &(Dl_info){0}));
            MUST(ptrace(PTRACE_DETACH, targets[index], 0, 0));
        }
        SHOW(wait(NULL));
    }));
    for (int index = 0; index < 3; index++) MUST(kill(targets[index], SIGTERM)), show_end(targets[index]);
}

static void *drop_a_group(void *unused) { return MUST(syscall(SYS_setresgid, 5, 5, 5)), idle(unused); }

CASE(threads_with_different_rights_are_refused, root, sinter-only, notices) {
    expect_threads(1), start_thread(drop_a_group, NULL), meet();
    FAILS(unshare(CLONE_NEWUTS), EPERM);
}
