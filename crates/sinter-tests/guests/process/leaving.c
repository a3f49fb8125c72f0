// Calls that only the kernel can answer move a process to plain Linux, with all that it has.
#include "case.h"

#include <arpa/inet.h>
#include <asm/prctl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <mqueue.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/shm.h>
#include <sys/signalfd.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <xmmintrin.h>

enum { PAGE = 4096, NOBODY = 65534 };

static long add_filter(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mkdir, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EXDEV),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){4, steps});
}

static void leave(void) {
    pid_t pid = getpid(), parent = getppid();
    MUST(add_filter());
    FAILS(mkdir("made", 0777), EXDEV);
    CHECK(getpid() == pid && getppid() == parent);
}

static char *map(size_t bytes, int flags, int file) {
    return MUST(mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags | (file < 0 ? MAP_ANONYMOUS : 0), file, 0));
}

static void await_byte(int end) { CHECK(read(end, &(char){0}, 1) == 1); }

CASE(a_filter_binds_the_process_and_its_children) {
    leave();
    show_end(CHILD(FAILS(mkdir("made", 0777), EXDEV)));
    SHOW(system("mkdir made 2>/dev/null"));
    SHOW(prctl(PR_GET_SECCOMP));
    SHOW(wait(NULL));
}

CASE(a_filter_that_kills) {
    show_end(CHILD(MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)), MUST(write(1, "strict\n", 7)), getppid()));
}

CASE(landlock) {
    show_end(CHILD({
        struct landlock_ruleset_attr rules = {.handled_access_fs = LANDLOCK_ACCESS_FS_MAKE_DIR};
        int set = syscall(SYS_landlock_create_ruleset, &rules, sizeof rules, 0);
        SHOW(set >= 0);
        MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
        SHOW(syscall(SYS_landlock_restrict_self, set, 0));
        SHOW(mkdir("inner", 0777));
    }));
    SHOW(mkdir("outer", 0777));
}

CASE(namespaces_and_mounts) {
    MUST(mkdir("place", 0777));
    show_end(CHILD({
        MUST(unshare(CLONE_NEWNS | CLONE_NEWUTS));
        MUST(mount("none", "place", "tmpfs", 0, NULL)), MUST(creat("place/file", 0666)), MUST(sethostname("inner", 5));
    }));
    char name[65];
    MUST(gethostname(name, sizeof name));
    SHOW(access("place/file", F_OK)), SHOW(strcmp(name, "inner") == 0);
    pid_t first = MUST(syscall(SYS_clone, CLONE_NEWPID | SIGCHLD, 0, 0, 0, 0));
    if (first == 0) _exit(syscall(SYS_getpid));
    show_end(first);
}

static int recurse(int depth) {
    volatile char room[PAGE] = {1};
    return depth ? recurse(depth - 1) + room[0] : 0;
}

CASE(memory_comes_along) {
    int file = MUST(open("file", O_RDWR | O_CREAT, 0600)), gone = MUST(open("gone", O_RDWR | O_CREAT, 0600));
    int unnamed = MUST(memfd_create("unnamed", 0)), segment = MUST(shmget(IPC_PRIVATE, PAGE, 0600));
    MUST(write(file, "first", 5)), MUST(ftruncate(file, 2 * PAGE)), MUST(write(gone, "gone", 4)), MUST(ftruncate(unnamed, PAGE));
    char *private = map(3 * PAGE, MAP_PRIVATE, file), *shared = map(PAGE, MAP_SHARED, file), *lost = map(PAGE, MAP_PRIVATE, gone);
    char *sparse = map(4l << 30, MAP_PRIVATE | MAP_NORESERVE, -1), *hidden = map(PAGE, MAP_PRIVATE, -1);
    char *wiped = map(PAGE, MAP_PRIVATE, -1), *in_memory = map(PAGE, MAP_SHARED, unnamed), *attached = MUST(shmat(segment, NULL, 0));
    char *heap = strdup("heap"), *end = sbrk(0);
    strcpy(private + PAGE, "own"), strcpy(sparse + (3l << 30), "far"), strcpy(hidden, "hidden"), strcpy(wiped, "wiped");
    MUST(mprotect(hidden, PAGE, PROT_NONE)), MUST(madvise(wiped, PAGE, MADV_WIPEONFORK)), MUST(unlink("gone")), close(gone);
    // These sites get patched.
    for (int round = 0; round < 100; round++) getppid(), clock(), syscall(SYS_getuid);
    _MM_SET_ROUNDING_MODE(_MM_ROUND_UP);
    leave();
    SHOW(_MM_GET_ROUNDING_MODE() == _MM_ROUND_UP);
    FAILS(write(file, hidden, 1), EFAULT);
    MUST(mprotect(hidden, PAGE, PROT_READ));
    strcpy(shared, "second"), strcpy(in_memory, "unnamed"), strcpy(attached, "segment");
    char text[2][8] = {"", ""};
    MUST(pread(file, text[0], 7, 0)), MUST(pread(unnamed, text[1], 7, 0));
    printf("%s %s %s %s %s %s %s %s\n", text[0], text[1], private, private + PAGE, lost, sparse + (3l << 30), hidden, heap);
    puts(MUST(shmat(segment, NULL, 0)));
    show_end(CHILD(_exit(*wiped)));
    SHOW(syscall(SYS_brk, 0) == (long)end), SHOW(MUST(sbrk(1 << 20)) == end), SHOW(recurse(1000));
    SHOW(clock() >= 0 && now_ms() > 0 && time(NULL) > 0);
    SHOW(join_thread(start_thread((void *(*)(void *))strdup, "thread")) != NULL);
    char line[256] = "";
    MUST(read(MUST(open("/proc/self/cmdline", O_RDONLY)), line, sizeof line - 1));
    SHOW(strcmp(line, arguments[0]));
}

CASE(shared_memory_and_the_program, root) {
    char before[256] = "", after[256] = "", *shared = map(PAGE, MAP_SHARED, -1);
    show_end(CHILD({
        MUST(readlink("/proc/self/exe", before, sizeof before - 1));
        leave();
        MUST(readlink("/proc/self/exe", after, sizeof after - 1));
        strcpy(shared, strcmp(before, after) ? after : "the same program");
    }));
    puts(shared);
}

CASE(the_program_without_capabilities, root) {
    char before[256] = "", after[256] = "", command[512];
    snprintf(command, sizeof command, "cp %s copy; chmod 755 . copy", arguments[0]);
    if (!getenv("IS_COPY")) CHECK(system(command) == 0), MUST(setenv("IS_COPY", "", 0)), MUST(execv("./copy", arguments));
    MUST(setgroups(0, NULL)), MUST(setgid(NOBODY)), MUST(setuid(NOBODY));
    if (reap(CHILD(_exit(unshare(CLONE_NEWUSER)))) != 0) skip("only root may make a user namespace");
    MUST(readlink("/proc/self/exe", before, sizeof before - 1));
    leave();
    MUST(readlink("/proc/self/exe", after, sizeof after - 1));
    SHOW(strcmp(before, after)), SHOW(waitpid(-1, NULL, __WALL));
}

CASE(descriptors_come_along) {
    int ends[2], listener = MUST(socket(AF_INET, SOCK_STREAM, 0)), client = MUST(socket(AF_INET, SOCK_STREAM, 0));
    struct sockaddr_in address = {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}, {0}};
    MUST(bind(listener, (void *)&address, sizeof address)), MUST(listen(listener, 1));
    MUST(connect(client, (void *)&address, sizeof address)), MUST(pipe2(ends, O_CLOEXEC));
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, NULL), raise(SIGUSR1);
    int server = MUST(accept(listener, NULL, NULL)), epoll = MUST(epoll_create1(EPOLL_CLOEXEC));
    int timer = MUST(timerfd_create(CLOCK_MONOTONIC, 0)), signals = MUST(signalfd(-1, &set, SFD_NONBLOCK));
    int watched[] = {ends[0], server, timer, signals, MUST(eventfd(5, EFD_NONBLOCK))};
    for (int index = 0; index < 5; index++)
        MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, watched[index], &(struct epoll_event){EPOLLIN, {.u64 = 1ul << 32 << index}}));
    MUST(write(ends[1], "pipe", 4)), MUST(write(client, "socket", 6)), MUST(dup2(epoll, 40));
    MUST(timerfd_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL)), sleep_ms(2);
    MUST(setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 20000}, sizeof(struct timeval)));
    leave();
    for (int fd = 3; fd < 64; fd++)
        if (fcntl(fd, F_GETFD) >= 0) printf("%d: %d %d\n", fd, fcntl(fd, F_GETFD), fcntl(fd, F_GETFL) & O_NONBLOCK);
    struct epoll_event events[8];
    uint64_t all = 0;
    char bytes[128];
    for (int left = SHOW(epoll_wait(40, events, 8, 5000)); left--;) all |= events[left].data.u64;
    SHOW(all >> 32);
    for (int index = 0; index < 5; index++) SHOW(read(watched[index], bytes, sizeof bytes));
    SHOW(read(client, bytes, 1));
}

static void tell(int signal, siginfo_t *info, void *context) {
    (void)context;
    stack_t stack;
    sigaltstack(NULL, &stack);
    printf("signal %d, code %d, value %d, stack %d\n", signal, info->si_code, info->si_value.sival_int, stack.ss_flags);
}

CASE(signals_and_timers_come_along) {
    sigset_t set, none;
    sigemptyset(&none), sigemptyset(&set), sigaddset(&set, SIGRTMIN), sigprocmask(SIG_BLOCK, &set, NULL);
    MUST(sigaltstack(&(stack_t){malloc(1 << 16), 0, 1 << 16}, NULL)), signal(SIGTERM, SIG_IGN);
    MUST(sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = tell, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL));
    MUST(sigqueue(getpid(), SIGRTMIN, (union sigval){1})), MUST(sigqueue(getpid(), SIGRTMIN, (union sigval){2}));
    timer_t unused, timer;
    MUST(timer_create(CLOCK_MONOTONIC, NULL, &unused)), MUST(timer_delete(unused));
    MUST(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGRTMIN, .sigev_value = {3}}, &timer));
    struct itimerspec setting = {.it_value = {1000, 0}};
    MUST(timer_settime(timer, 0, &setting, NULL)), alarm(1000), MUST(prctl(PR_SET_NAME, "named")), umask(027);
    leave();
    char name[16];
    MUST(timer_gettime(timer, &setting)), MUST(prctl(PR_GET_NAME, name)), raise(SIGTERM), puts(name);
    SHOW(setting.it_value.tv_sec > 900), SHOW(alarm(0) > 900), SHOW(umask(0)), SHOW(prctl(PR_GET_DUMPABLE));
    MUST(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL));
    for (int round = 0; round < 3; round++) sigsuspend(&none);
}

static void show_rights(void) {
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (!strncmp(line, "Cap", 3) || !strncmp(line, "Uid", 3) || !strncmp(line, "Gid", 3)) fputs(line, stdout);
    SHOW(prctl(PR_GET_DUMPABLE)), SHOW(prctl(PR_GET_KEEPCAPS)), SHOW(getgroups(0, NULL));
}

static void keep_one_capability(void) {
    struct __user_cap_data_struct sets[2] = {{0, 1 << CAP_NET_BIND_SERVICE, 0}};
    MUST(syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, sets));
}

CASE(rights_stay_as_they_were, root) {
    // Without `no_new_privs`, an exec gives root all its capabilities back.
    show_end(CHILD(keep_one_capability(), MUST(syscall(SYS_arch_prctl, ARCH_SET_GS, 0)), show_rights()));
    show_end(CHILD({
        MUST(prctl(PR_SET_KEEPCAPS, 1)), MUST(setgroups(0, NULL)), MUST(setgid(NOBODY)), MUST(setuid(NOBODY));
        keep_one_capability(), leave(), show_rights();
    }));
}

static void with_children(void) {
    int ends[2], ready[2];
    MUST(pipe(ends)), MUST(pipe(ready));
    reap(CHILD());
    pid_t exited = CHILD(_exit(3)), killed = CHILD(raise(SIGTERM)), stopped = CHILD(raise(SIGSTOP), _exit(4));
    pid_t waiting = CHILD({
        pid_t inner = CHILD(MUST(write(ready[1], "", 1)), await_byte(ends[0]), _exit(5));
        _exit(WEXITSTATUS(reap(inner)) + 1);
    });
    volatile char *done = MUST(shmat(MUST(shmget(IPC_PRIVATE, PAGE, 0600)), NULL, 0));
    pid_t busy = CHILD({
        double sum = 0;
        long count = 0;
        while (!*done) sum += 1, count++, getppid();
        _exit(sum == count ? 7 : 1);
    });
    siginfo_t info;
    MUST(waitid(P_PID, exited, &info, WEXITED | WNOWAIT)), MUST(waitid(P_PID, killed, &info, WEXITED | WNOWAIT));
    MUST(waitid(P_PID, stopped, &info, WSTOPPED | WNOWAIT)), await_byte(ready[0]);
    leave();
    MUST(waitid(P_PID, stopped, &info, WSTOPPED));
    *done = 1, MUST(write(ends[1], "", 1)), MUST(kill(stopped, SIGCONT));
    show_end(exited), show_end(killed), show_end(stopped), show_end(waiting), show_end(busy);
    SHOW(wait(NULL));
}

CASE(children_come_along) { show_end(CHILD(with_children())); }

CASE(children_of_the_pods_first_program) { with_children(); }

static void trace_one_call(pid_t traced) {
    int status;
    MUST(waitpid(traced, &status, 0)), SHOW(status);
    SHOW(ptrace(PTRACE_PEEKDATA, traced, &arguments, 0) == (long)arguments);
    MUST(ptrace(PTRACE_SYSCALL, traced, 0, 0)), MUST(waitpid(traced, &status, 0)), SHOW(status);
    MUST(ptrace(PTRACE_DETACH, traced, 0, 0));
}

CASE(a_child_asks_to_be_traced) {
    pid_t child = CHILD(MUST(ptrace(PTRACE_TRACEME, 0, 0, 0)), raise(SIGSTOP), _exit(3));
    trace_one_call(child), show_end(child);
}

CASE(the_child_of_a_vfork_asks_to_be_traced) {
    pid_t child = MUST(vfork());
    if (child == 0) _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) || execl("/bin/false", "false", NULL) ? 9 : 0);
    int status;
    MUST(waitpid(child, &status, 0)), SHOW(status), MUST(ptrace(PTRACE_DETACH, child, 0, 0)), show_end(child);
}

CASE(the_child_of_a_vfork_makes_a_namespace) {
    pid_t child = MUST(vfork());
    if (child == 0) _exit(unshare(CLONE_NEWUTS) || sethostname("inner", 5) || execl("/bin/uname", "uname", "-n", NULL));
    show_end(child);
}

CASE(attaching_to_a_neighbour) {
    int ends[2], ready[2];
    MUST(pipe(ends)), MUST(pipe(ready));
    pid_t target = CHILD(MUST(write(ready[1], "", 1)), await_byte(ends[0]), _exit(3));
    await_byte(ready[0]);
    SHOW(ptrace(PTRACE_CONT, target, 0, 0)), SHOW(ptrace(PTRACE_ATTACH, getpid(), 0, 0));
    show_end(CHILD(MUST(ptrace(PTRACE_ATTACH, target, 0, 0)), trace_one_call(target)));
    MUST(write(ends[1], "", 1)), show_end(target);
}

CASE(strace, needs=strace) {
    SHOW(system("strace -qq -f -e signal=none -e trace=chdir -o calls sh -c '(cd /usr)'; tr -d ' 0-9' <calls"));
}

CASE(a_gs_base_of_its_own) {
    long word = 42, seen;
    MUST(syscall(SYS_arch_prctl, ARCH_SET_GS, &word)), getppid();
    __asm__ volatile("mov %%gs:0, %0" : "=r"(seen) : : "memory");
    SHOW(seen);
}

CASE(an_io_priority) {
    enum { ONE_THREAD = 1, IDLE = 3 << 13 };
    SHOW(syscall(SYS_ioprio_get, ONE_THREAD, 0)), SHOW(syscall(SYS_ioprio_set, ONE_THREAD, 0, 7 << 13));
    show_end(CHILD(SHOW(syscall(SYS_ioprio_set, ONE_THREAD, 0, IDLE)), SHOW(syscall(SYS_ioprio_get, ONE_THREAD, 0))));
    SHOW(syscall(SYS_ioprio_get, ONE_THREAD, getpid()));
}

CASE(watching_a_directory) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGIO), sigprocmask(SIG_BLOCK, &set, NULL);
    if (SHOW(fcntl(MUST(open(".", O_RDONLY)), F_NOTIFY, DN_CREATE)) == 0) MUST(creat("file", 0600)), SHOW(sigwaitinfo(&set, NULL));
    SHOW(syscall(SYS_fanotify_init, -1, 0));
}

CASE(leases_and_queues_signal) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, NULL);
    struct timespec patience = {10, 0};
    show_end(CHILD({
        int file = MUST(open("file", O_RDONLY | O_CREAT, 0600));
        MUST(fcntl(file, F_SETSIG, SIGUSR1)), SHOW(fcntl(file, F_SETLEASE, F_RDLCK)), SHOW(fcntl(file, F_GETLEASE));
        SHOW(open("file", O_WRONLY | O_NONBLOCK)), SHOW(sigtimedwait(&set, NULL, &patience));
    }));
    mqd_t queue = MUST(mq_open("/queue", O_RDWR | O_CREAT, 0600, NULL));
    MUST(mq_notify(queue, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}));
    MUST(mq_send(queue, "x", 1, 0)), SHOW(sigtimedwait(&set, NULL, &patience));
}

CASE(what_cannot_move_is_refused, sinter-only, notices) {
    int ends[2];
    MUST(pipe(ends));
    pid_t child = CHILD(MUST(lockf(MUST(creat("other", 0600)), F_LOCK, 0)), MUST(write(ends[1], "", 1)), pause());
    await_byte(ends[0]);
    FAILS(add_filter(), ENOSYS), FAILS(unshare(CLONE_NEWUTS), EPERM);
    CHECK(reap(CHILD(FAILS(ptrace(PTRACE_SEIZE, child, 0, 0), EPERM))) == 0);
    MUST(kill(child, SIGKILL)), reap(child);
    int file = MUST(creat("file", 0600));
    MUST(lockf(file, F_LOCK, 0)), FAILS(add_filter(), ENOSYS), MUST(close(file));
    leave();
}

CASE(an_isolation_that_was_asked_for_is_not_left, sinter-only, notices, option=--isolation=none) {
    FAILS(add_filter(), ENOSYS), FAILS(unshare(CLONE_NEWUTS), EPERM), FAILS(ptrace(PTRACE_TRACEME, 0, 0, 0), EPERM);
}
