// Limits, scheduling and stops that are aimed at a program's pid from outside its pod.
// case: outside
#include "files/files.h"

#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

enum { CONTROL = 9, MIB = 1 << 20 };

static long put(const char *path, const char *text) {
    int file = MUST(open(path, O_WRONLY));
    long written = MUST(write(file, text, strlen(text)));
    return close(file), written;
}

static void show_settings(pid_t pid) {
    struct rlimit limit;
    cpu_set_t cpus;
    MUST(prlimit(pid, RLIMIT_NOFILE, NULL, &limit)), MUST(sched_getaffinity(pid, sizeof cpus, &cpus));
    printf("files %ld/%ld, nice %d, policy %d, one CPU %d, oom %s", limit.rlim_cur, limit.rlim_max,
           getpriority(PRIO_PROCESS, pid), sched_getscheduler(pid), CPU_COUNT(&cpus) == 1,
           text_of(format("/proc/%d/oom_score_adj", pid)));
}

static void change_settings(pid_t pid, int number) {
    cpu_set_t cpus;
    MUST(sched_getaffinity(pid, sizeof cpus, &cpus));
    for (int cpu = 0; CPU_COUNT(&cpus) > 1; cpu++) CPU_CLR(cpu, &cpus);
    MUST(sched_setaffinity(pid, sizeof cpus, &cpus));
    MUST(prlimit(pid, RLIMIT_NOFILE, &(struct rlimit){100 - number, 200 - number}, NULL));
    MUST(setpriority(PRIO_PROCESS, pid, number)), MUST(sched_setscheduler(pid, SCHED_BATCH, &(struct sched_param){0}));
    put(format("/proc/%d/oom_score_adj", pid), format("%d", 900 + number));
}

__attribute__((noinline)) static int use_stack(long bytes) {
    volatile char frame[2048];
    frame[0] = 0;
    return (bytes > (long)sizeof frame ? use_stack(bytes - sizeof frame) : 0) + frame[0];
}

// Carries out commands of one letter, and answers each with its pid.
HELPER(obeys) {
    for (char command; MUST(read(CONTROL, &command, 1));) {
        int last = 0;
        if (command == 's') show_settings(getpid());
        if (command == 'c') change_settings(getpid(), 12);
        if (command == 'u') MUST(setgid(NOBODY)), MUST(setuid(NOBODY));
        if (command == 'd') use_stack(16 * MIB);
        if (command == 'o') {
            for (int next; (next = dup(1)) != -1;) last = next;
            SHOW(last);
        }
        if (command == 'f') {
            pid_t child = MUST(fork());
            if (child) exit(WTERMSIG(reap(child)));
        }
        MUST(write(CONTROL, &(pid_t){getpid()}, sizeof(pid_t)));
        if (command == 'b') {
            volatile long *count = MUST(mmap(NULL, 8, PROT_WRITE, MAP_SHARED, MUST(open("count", O_RDWR)), 0));
            for (;;) ++*count;
        }
    }
}

static int control;

static pid_t hear(void) {
    pid_t pid;
    CHECK(read(control, &pid, sizeof pid) == sizeof pid);
    return pid;
}

static pid_t ask(char command) { return MUST(write(control, &command, 1)), hear(); }

static pid_t launch(const char *helper) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    pid_t pid = CHILD(MUST(dup2(ends[1], CONTROL)); execlp("sh", "sh", "-c", "exec $RUN \"$0\" $1", arguments[0], helper, NULL));
    close(ends[1]), control = ends[0];
    return pid;
}

static pid_t start(void) { return launch("obeys"), ask(' '); }

static void finish(pid_t pid) { close(control), show_end(pid); }

// Lets a program be asleep for a while, as one is that an operator has found with `ps`.
static void settle(void) { sleep_ms(300); }

CASE(changes_reach_the_program_and_show_outside) {
    pid_t pid = start();
    change_settings(pid, 7), ask('s');
    ask('c'), show_settings(pid);
    finish(pid);
}

CASE(changes_reach_a_child) {
    pid_t pid = start(), child = ask('f');
    settle(), change_settings(child, 7), ask('s');
    SHOW(getpriority(PRIO_PROCESS, pid) == getpriority(PRIO_PROCESS, 0));
    finish(pid);
}

CASE(limits_hold_unasked) {
    struct rlimit stack;
    pid_t pid = start();
    MUST(prlimit(pid, RLIMIT_STACK, NULL, &stack));
    if (stack.rlim_max < 32 * MIB) skip("the hard limit on the stack is too low");
    MUST(prlimit(pid, RLIMIT_STACK, &(struct rlimit){32 * MIB, stack.rlim_max}, NULL));
    MUST(prlimit(pid, RLIMIT_NOFILE, &(struct rlimit){20, 40}, NULL));
    settle(), ask('d'), ask('o');
    MUST(prlimit(pid, RLIMIT_NOFILE, &(struct rlimit){40, 40}, NULL));
    settle(), ask('o');
    finish(pid);
}

CASE(limits_reach_another_user, root) {
    pid_t pid = start();
    ask('u'), settle();
    CHECK(reap(CHILD(MUST(setgid(NOBODY)); MUST(setuid(NOBODY)); SHOW(prlimit(pid, RLIMIT_NOFILE, &(struct rlimit){20, 40}, NULL)))) == 0);
    settle(), ask('o');
    finish(pid);
}

CASE(cpu_limit_ends_a_busy_program, notices) {
    MUST(ftruncate(make_file("count", ""), 8));
    pid_t pid = start();
    ask('b');
    MUST(prlimit(pid, RLIMIT_CPU, &(struct rlimit){1, 1}, NULL));
    show_end(pid);
}

static char state_of(pid_t pid) { return strrchr(text_of(format("/proc/%d/stat", pid)), ')')[2]; }

static void stop_and_continue(pid_t pid) {
    MUST(kill(pid, SIGSTOP)), settle();
    MUST(write(control, " ", 1));
    SHOW(poll(&(struct pollfd){.fd = control, .events = POLLIN}, 1, 300)), SHOW(state_of(pid) == 'T');
    MUST(kill(pid, SIGCONT));
    SHOW(hear() == pid);
}

CASE(stop_holds_a_program_that_sleeps) {
    pid_t pid = start();
    stop_and_continue(pid), stop_and_continue(pid);
    stop_and_continue(ask('f'));
    finish(pid);
}

CASE(stop_holds_a_program_that_computes) {
    int file = make_file("count", "");
    MUST(ftruncate(file, 8));
    volatile long *count = MUST(mmap(NULL, 8, PROT_READ, MAP_SHARED, file, 0));
    pid_t pid = start();
    ask('b');
    while (*count == 0) sleep_ms(1);
    MUST(kill(pid, SIGSTOP));
    long before;
    do before = *count, settle();
    while (*count != before);
    MUST(kill(pid, SIGCONT));
    while (*count == before) sleep_ms(1);
    MUST(kill(pid, SIGTERM)), show_end(pid);
}

CASE(quick_stops_leave_a_program_running) {
    pid_t pid = start(), child = ask('f');
    for (int round = 0; round < 300; round++) {
        MUST(kill(child, SIGSTOP)), usleep(round % 30 * 20), MUST(kill(child, SIGCONT));
        if (round % 3 == 0) ask(' ');
    }
    ask(' ');
    finish(pid);
}

HELPER(kills_its_child) {
    pid_t child = CHILD(for (;;) pause());
    MUST(write(CONTROL, &child, sizeof child));
    CHECK(read(CONTROL, &(char){0}, 1) == 1);
    MUST(kill(child, SIGKILL)), show_end(child);
    MUST(write(CONTROL, &child, sizeof child)), pause();
}

CASE(a_stopped_child_can_be_killed_from_inside) {
    pid_t pid = launch("kills_its_child"), child = hear();
    MUST(kill(child, SIGSTOP)), settle(), ask(' ');
    while (kill(child, 0) == 0) sleep_ms(5);
    MUST(kill(pid, SIGTERM)), show_end(pid);
}

// The kernel's OOM killer goes by host processes, so all of them must have the value, though the program never wakes.
CASE(oom_adjustment_reaches_a_pod_that_sleeps) {
    pid_t pid = start();
    settle(), put(format("/proc/%d/oom_score_adj", pid), "987");
    char *children = strdup(text_of(format("/proc/%d/task/%d/children", pid, pid)));
    for (char *child = strtok(children, " "); child; child = strtok(NULL, " "))
        while (atoi(text_of(format("/proc/%s/oom_score_adj", child))) != 987) sleep_ms(5);
    finish(pid);
}

// Whichever host processes run the program, they all yield to the rest of the machine.
CASE(renice_counts_against_the_machine) {
    pid_t pid = start();
    MUST(setpriority(PRIO_PROCESS, pid, 19)), settle(), ask(' ');
    char *children = strdup(text_of(format("/proc/%d/task/%d/children", pid, pid)));
    for (char *child = strtok(children, " "); child; child = strtok(NULL, " "))
        CHECK(getpriority(PRIO_PROCESS, atoi(child)) == 19);
    finish(pid);
}

HELPER(changes_an_outsider) {
    pid_t outsider = atoi(getenv("OUTSIDER"));
    int handle = MUST(syscall(SYS_pidfd_open, outsider, 0));
    change_settings(outsider, 5), show_settings(outsider);
    SHOW(tgkill(outsider, outsider, 0)), SHOW(tgkill(getpid(), outsider, 0));
    SHOW(poll(&(struct pollfd){.fd = handle, .events = POLLIN}, 1, 0));
    SHOW(syscall(SYS_pidfd_send_signal, handle, SIGTERM, NULL, 0));
    SHOW(poll(&(struct pollfd){.fd = handle, .events = POLLIN}, 1, -1));
    SHOW(waitid(P_PIDFD, handle, &(siginfo_t){0}, WEXITED));
}

CASE(a_program_reaches_an_outsider) {
    pid_t outsider = CHILD(pause());
    setenv("OUTSIDER", format("%d", outsider), 1);
    show_end(launch("changes_an_outsider")), show_end(outsider);
}

static void note_death(int signal) { (void)signal; }

HELPER(outlives_its_parent) {
    pid_t parent = getppid();
    sigset_t death, none;
    sigemptyset(&none), sigemptyset(&death), sigaddset(&death, SIGUSR1), sigprocmask(SIG_BLOCK, &death, NULL);
    signal(SIGUSR1, note_death);
    MUST(prctl(PR_SET_PDEATHSIG, SIGUSR1));
    MUST(write(CONTROL, &parent, sizeof parent));
    sigsuspend(&none);
    SHOW(getppid() != parent);
}

CASE(death_of_a_parent_outside) {
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    reap(CHILD(launch("outlives_its_parent"); hear()));
    int status;
    MUST(wait(&status)), SHOW(status);
}
