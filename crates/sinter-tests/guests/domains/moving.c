// A process that gives up root keeps all that it had.
// case: root option=--isolation=domains
#include <grp.h>
#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sem.h>
#include <sys/time.h>

#include "case.h"

enum { NOBODY = 65534 };

static void drop(void) {
    MUST(setgroups(0, NULL));
    MUST(setgid(NOBODY));
    MUST(setuid(NOBODY));
}

static void *shared_page(void) { return MUST(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)); }

static sigset_t block(int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    MUST(sigprocmask(SIG_BLOCK, &set, NULL));
    return set;
}

CASE(ids_memory_and_files) {
    pid_t pid = getpid(), parent = getppid(), group = getpgrp();
    char *heap = strdup("kept"), *wiped = MUST(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    MUST(madvise(wiped, 4096, MADV_WIPEONFORK));
    strcpy(wiped, "not wiped");
    int file = MUST(open("secret", O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    MUST(write(file, "abc", 3));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, 200}));
    MUST(prctl(PR_SET_NAME, "mover"));
    umask(027);
    // Enough calls for the site to be patched.
    for (int i = 0; i < 100; i++) getppid();
    drop();
    CHECK(getpid() == pid && getppid() == parent && getpgrp() == group);
    char name[16];
    struct rlimit limit;
    MUST(prctl(PR_GET_NAME, name));
    MUST(getrlimit(RLIMIT_NOFILE, &limit));
    printf("%s, %s, %s, %lu %lu, %o, %s\n", heap, wiped, name, limit.rlim_cur, limit.rlim_max, umask(0), getcwd(NULL, 0));
    SHOW(lseek(file, 0, SEEK_CUR));
    SHOW(fcntl(file, F_GETFD));
    SHOW(open("secret", O_RDONLY));
    SHOW(setuid(0));
    SHOW(prctl(PR_GET_DUMPABLE));
    show_end(CHILD(printf("%s, wiped: %d\n", heap, !wiped[0]); execlp("id", "id", "-u", NULL)));
}

static volatile sig_atomic_t handled;
static void note(int signal) { handled = signal; }

CASE(signals_and_timers) {
    sigset_t queued = block(SIGRTMIN), timed = block(SIGUSR2);
    signal(SIGUSR1, note);
    for (int value = 1; value <= 2; value++) MUST(sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = value}));
    timer_t timer;
    MUST(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGUSR2, .sigev_value.sival_int = 7}, &timer));
    MUST(timer_settime(timer, 0, &(struct itimerspec){{0, 20000000}, {0, 20000000}}, NULL));
    alarm(1000);
    struct timespec before, after;
    do MUST(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before));
    while (before.tv_nsec < 30000000);
    drop();
    MUST(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after));
    CHECK(after.tv_sec > before.tv_sec || after.tv_nsec >= before.tv_nsec);
    CHECK(clock() >= 30000);
    siginfo_t info;
    for (int i = 0; i < 5; i++) {
        MUST(sigwaitinfo(i < 2 ? &queued : &timed, &info));
        SHOW(info.si_value.sival_int);
    }
    CHECK(alarm(0) > 900);
    raise(SIGUSR1);
    SHOW(handled);
}

static pthread_barrier_t barrier;
static volatile int has_dropped;

static void *wait_or_spin(void *spins) {
    static __thread long own;
    pid_t tid = own = gettid();
    double sum = 0;
    pthread_barrier_wait(&barrier);
    for (long count = 0; spins && !has_dropped;) CHECK((sum += 1) == ++count);
    pthread_barrier_wait(&barrier);
    CHECK(gettid() == tid && own == tid);
    return (void *)syscall(SYS_geteuid);
}

CASE(threads) {
    pthread_t threads[6];
    pthread_barrier_init(&barrier, NULL, 7);
    for (long i = 0; i < 6; i++) threads[i] = start_thread(wait_or_spin, (void *)(i / 4));
    pthread_barrier_wait(&barrier);
    drop();
    has_dropped = 1;
    pthread_barrier_wait(&barrier);
    for (int i = 0; i < 6; i++) SHOW(join_thread(threads[i]));
}

static void *own_id(void *offset) { return (char *)offset + gettid(); }

CASE(thread_ids_differ_between_domains) {
    pid_t *ids = shared_page();
    ids[0] = (long)join_thread(start_thread(own_id, NULL));
    for (int i = 1; i < 3; i++) reap(CHILD(drop(); ids[i] = (long)join_thread(start_thread(own_id, NULL))));
    CHECK(ids[1] && ids[2] && ids[0] != ids[1] && ids[0] != ids[2] && ids[1] != ids[2]);
}

CASE(parent_sees_stops_and_the_end) {
    sigset_t told = block(SIGUSR1), changed = block(SIGCHLD), ended = block(SIGTERM);
    volatile int *is_ready = shared_page();
    pid_t child = CHILD(drop(); SHOW(kill(getppid(), SIGUSR1)); while (clock() < 30000); *is_ready = 1;
                        while (sigwaitinfo(&ended, NULL) == -1));
    while (!*is_ready) sleep_ms(5);
    SHOW(sigtimedwait(&told, NULL, &(struct timespec){0}));
    int status;
    SHOW(setpgid(child, child));
    CHECK(getpgid(child) == child);
    MUST(kill(child, SIGSTOP));
    CHECK(waitpid(-child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    MUST(kill(-child, SIGCONT));
    CHECK(waitpid(child, &status, WCONTINUED) == child && WIFCONTINUED(status));
    MUST(sigwaitinfo(&changed, NULL));
    MUST(kill(child, SIGKILL));
    siginfo_t info;
    MUST(sigwaitinfo(&changed, &info));
    printf("%d %d %d\n", info.si_pid == child, info.si_uid, info.si_status);
    SHOW(kill(child, 0));
    struct rusage usage;
    CHECK(wait4(-1, &status, 0, &usage) == child && usage.ru_utime.tv_usec + usage.ru_stime.tv_usec + usage.ru_utime.tv_sec * 1000000 >= 25000);
    SHOW(status);
    SHOW(kill(child, 0));
    SHOW(wait(NULL));
}

CASE(children_stay_behind) {
    volatile int *may_end = shared_page();
    pid_t zombie = CHILD(_exit(3)), living = CHILD(while (!*may_end) sleep_ms(5); SHOW(getuid()); _exit(4));
    MUST(waitid(P_PID, zombie, &(siginfo_t){0}, WEXITED | WNOWAIT));
    drop();
    SHOW(kill(living, SIGKILL));
    show_end(zombie);
    *may_end = 1;
    show_end(living);
    SHOW(wait(NULL));
}

CASE(orphans_go_to_the_subreaper) {
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    pid_t top = getpid();
    volatile int *is_ready = shared_page();
    sigset_t orphaned = block(SIGUSR1);
    // The orphan has moved, and its parent has not.
    show_end(CHILD(CHILD(drop(); MUST(prctl(PR_SET_PDEATHSIG, SIGUSR1)); *is_ready = 1; sigwaitinfo(&orphaned, NULL);
                         _exit(getppid() == top ? 6 : 1));
                   while (!*is_ready) sleep_ms(5)));
    int status;
    MUST(wait(&status));
    SHOW(WEXITSTATUS(status));
    // The orphan was born in another domain.
    *is_ready = 0;
    show_end(CHILD(drop(); CHILD(while (!*is_ready || getppid() != top) sleep_ms(5); _exit(7))));
    *is_ready = 1;
    MUST(wait(&status));
    SHOW(WEXITSTATUS(status));
}

CASE(futex_in_shared_memory) {
    int *word = shared_page();
    pid_t child = CHILD(sleep_ms(50); drop(); *word = 1; MUST(syscall(SYS_futex, word, FUTEX_WAKE, 1));
                        while (*word == 1) syscall(SYS_futex, word, FUTEX_WAIT, 1, NULL));
    while (*word == 0) syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL);
    sleep_ms(20);
    *word = 2;
    MUST(syscall(SYS_futex, word, FUTEX_WAKE, 1));
    show_end(child);
}

CASE(locks_and_semaphores) {
    int file = MUST(open("locked", O_RDWR | O_CREAT, 0600)), set = MUST(semget(IPC_PRIVATE, 1, 0666));
    volatile int *step = shared_page();
    pid_t child = CHILD(MUST(lockf(file, F_TLOCK, 10)); MUST(semop(set, &(struct sembuf){0, 2, SEM_UNDO}, 1)); drop();
                        MUST(lockf(file, F_TLOCK, 10)); *step = 1; while (*step == 1) sleep_ms(5));
    while (!*step) sleep_ms(5);
    sleep_ms(50);
    SHOW(lockf(file, F_TLOCK, 10));
    SHOW(semctl(set, 0, GETVAL));
    *step = 2;
    show_end(child);
    SHOW(lockf(file, F_TLOCK, 10));
    SHOW(semctl(set, 0, GETVAL));
}

CASE(pipes_keep_their_bytes) {
    int ends[2];
    char text[16] = "";
    MUST(pipe(ends));
    MUST(write(ends[1], "before", 6));
    pid_t child = CHILD(close(ends[0]); drop(); MUST(write(ends[1], " after", 6)));
    close(ends[1]);
    show_end(child);
    SHOW(read(ends[0], text, sizeof text));
    SHOW(read(ends[0], text, sizeof text));
    puts(text);
}

CASE(in_a_root_of_its_own) {
    MUST(mkdir("jail", 0755));
    close(MUST(creat("jail/inside", 0644)));
    MUST(chroot("jail"));
    MUST(chdir("/"));
    drop();
    SHOW(access("/inside", R_OK));
    SHOW(access("/../etc", F_OK));
    puts(getcwd(NULL, 0));
    show_end(CHILD(SHOW(access("inside", R_OK))));
}

CASE(undumpable_and_back) {
    MUST(prctl(PR_SET_DUMPABLE, 0));
    show_end(CHILD(drop(); MUST(prctl(PR_SET_DUMPABLE, 1)); SHOW(prctl(PR_GET_DUMPABLE)); execlp("id", "id", "-u", NULL)));
    show_end(CHILD(execlp("id", "id", "-u", NULL)));
    SHOW(prctl(PR_GET_DUMPABLE));
}

CASE(private_huge_pages) {
    void *pages = mmap(NULL, 2 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) skip("this kernel was built without huge pages");
    drop();
    SHOW(mprotect(pages, 2 << 20, PROT_READ));
}
