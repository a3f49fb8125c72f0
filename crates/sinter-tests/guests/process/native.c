// Programs that gain privileges, and 32-bit ones. Under Sinter they run on plain Linux, with all that they inherit.
// case: root
#include <elf.h>
#include <grp.h>
#include <linux/capability.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/xattr.h>

#include "case.h"

enum { OWNER = 1234, NOBODY = 65534 };

static void copy_self(mode_t mode) {
    char command[512];
    snprintf(command, sizeof command, "cp %s copy", arguments[0]);
    CHECK(system(command) == 0);
    MUST(chown("copy", OWNER, OWNER)), MUST(chmod("copy", mode)), MUST(chmod(".", 0755));
}

static void become_nobody(void) {
    MUST(setgroups(2, (gid_t[]){7, 8})), MUST(setgid(NOBODY)), MUST(setuid(NOBODY));
}

static void run_copy(const char *helper) {
    char pid[16];
    snprintf(pid, sizeof pid, "%d", getpid());
    execle("./copy", "other name", helper, pid, NULL, (char *[]){"A=1", "", "A=2", NULL});
    fail(__LINE__, "exec");
}

static void show_status(const char *keys) {
    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256], key[32]; fgets(line, sizeof line, status);)
        if (sscanf(line, "%31s", key) == 1 && strstr(keys, key)) fputs(line, stdout);
    fclose(status);
}

HELPER(rights) {
    show_status("Uid: Gid: Groups: CapInh: CapPrm: CapEff: CapAmb: NoNewPrivs:");
    SHOW(prctl(PR_CAPBSET_READ, CAP_NET_RAW));
    SHOW(getpid() == atoi(arguments[2]));
    exit(3);
}

CASE(set_id_bits_count) {
    copy_self(06755);
    show_end(CHILD(run_copy("rights")));
    show_end(CHILD(become_nobody(); run_copy("rights")));
    show_end(CHILD(MUST(prctl(PR_CAPBSET_DROP, CAP_NET_RAW)); become_nobody(); run_copy("rights")));
    show_end(CHILD(become_nobody(); SHOW(prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0)); MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)); run_copy("rights")));
}

CASE(file_capabilities_count) {
    copy_self(0755);
    struct vfs_cap_data granted = {VFS_CAP_REVISION_2 | VFS_CAP_FLAGS_EFFECTIVE, {{1 << CAP_KILL, 0}}};
    if (setxattr("copy", "security.capability", &granted, sizeof granted, 0)) skip("the file system has no capabilities");
    show_end(CHILD(become_nobody(); run_copy("rights")));
}

CASE(a_file_that_cannot_be_read) {
    copy_self(04711);
    show_end(CHILD(become_nobody(); run_copy("rights")));
}

HELPER(inheritance) {
    char text[64] = "";
    struct rlimit limit;
    sigset_t pending;
    for (char **word = environ; *word; word++) puts(*word);
    puts(arguments[0]), puts(getcwd(text, sizeof text));
    show_status("Name: Umask: SigBlk: SigIgn: SigCgt:");
    for (int file = 0; file < 400; file++)
        if (fcntl(file, F_GETFD) != -1) printf("%d ", file);
    printf("%.*s\n", (int)MUST(read(0, text, sizeof text)), text);
    MUST(write(100, "back", 4));
    SHOW(getrlimit(RLIMIT_NOFILE, &limit) ?: (int)limit.rlim_cur);
    SHOW(alarm(0) > 500);
    SHOW(sigpending(&pending) ?: sigismember(&pending, SIGUSR1));
    SHOW(getsid(0) == getpid());
}

static void ignore(int signal) { (void)signal; }
static void *rest(void *unused) { return pause(), unused; }

CASE(it_inherits_all) {
    int bytes[2], pair[2];
    char text[8] = "";
    sigset_t blocked;
    copy_self(04755);
    MUST(pipe(bytes)), MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair)), MUST(write(bytes[1], "queued", 6));
    sigemptyset(&blocked), sigaddset(&blocked, SIGUSR1);
    show_end(CHILD({
        MUST(setsid()), MUST(dup2(bytes[0], 0)), umask(027), alarm(1000);
        for (int number = 100; number < 300; number++) MUST(dup2(pair[1], number));
        MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){321, 543}));
        signal(SIGHUP, SIG_IGN), signal(SIGINT, ignore), sigprocmask(SIG_BLOCK, &blocked, NULL), kill(getpid(), SIGUSR1);
        start_thread(rest, NULL);
        run_copy("inheritance");
    }));
    MUST(read(pair[0], text, 4));
    puts(text);
}

HELPER(wait_for_signals) {
    while (clock() < CLOCKS_PER_SEC / 20) {}
    MUST(write(9, "", 1));
    pause();
}

CASE(its_parent_stops_and_ends_it) {
    int ready[2], status;
    pid_t child;
    struct rusage usage;
    posix_spawn_file_actions_t actions;
    copy_self(04755);
    MUST(pipe(ready));
    posix_spawn_file_actions_init(&actions), posix_spawn_file_actions_adddup2(&actions, ready[1], 9);
    CHECK(posix_spawn(&child, "./copy", &actions, NULL, (char *[]){"copy", "wait_for_signals", NULL}, environ) == 0);
    MUST(read(ready[0], &status, 1));
    SHOW(waitpid(child, &status, WNOHANG));
    MUST(kill(child, SIGSTOP));
    SHOW(waitpid(child, &status, WUNTRACED) == child ? status : 0);
    MUST(kill(child, SIGCONT));
    SHOW(waitpid(child, &status, WCONTINUED) == child ? status : 0);
    MUST(kill(child, SIGTERM));
    SHOW(wait4(child, &status, 0, &usage) == child ? status : 0);
    SHOW(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec > 0 || usage.ru_utime.tv_usec + usage.ru_stime.tv_usec >= 40000);
}

CASE(many_in_a_row) {
    CHECK(system("cp /bin/true copy && chown 1234 copy && chmod 4755 copy") == 0);
    int ended = 0;
    for (int round = 0; round < 200; round++) ended += reap(CHILD(execl("./copy", "copy", NULL); _exit(1))) == 0;
    SHOW(ended);
}

CASE(a_32_bit_program) {
    struct __attribute__((packed)) { Elf32_Ehdr header; Elf32_Phdr segment; char code[12]; } file = {
        {ELFMAG "\1\1\1", ET_EXEC, EM_386, 1, 0x10000 + 84, 52, 0, 0, 52, 32, 1, 0, 0, 0},
        {PT_LOAD, 0, 0x10000, 0x10000, 96, 96, PF_R | PF_X, 4096},
        // mov eax, 1; mov ebx, 32; int 0x80
        {0xb8, 1, 0, 0, 0, 0xbb, 32, 0, 0, 0, 0xcd, 0x80},
    };
    int narrow = MUST(creat("narrow", 0755));
    MUST(write(narrow, &file, sizeof file)), close(narrow);
    int status = reap(CHILD(execl("./narrow", "narrow", NULL); _exit(errno == ENOEXEC ? 77 : 1)));
    if (status == 77 << 8) skip("this kernel runs no 32-bit programs");
    SHOW(status);
}

HELPER(wait_for_events) {
    struct epoll_event events[4];
    uint64_t all = 0;
    raise(SIGUSR1);
    for (int left = SHOW(epoll_wait(20, events, 4, 0)); left-- > 0;) all |= events[left].data.u64;
    SHOW(all), SHOW(epoll_ctl(20, EPOLL_CTL_DEL, 21, NULL));
}

CASE(epoll_keeps_every_kind_of_entry) {
    copy_self(04755);
    show_end(CHILD({
        sigset_t set;
        sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, NULL);
        pid_t ended = CHILD();
        int inner = MUST(epoll_create1(0)), process = MUST(syscall(SYS_pidfd_open, ended, 0));
        int watched[] = {MUST(dup2(signalfd(-1, &set, 0), 21)), MUST(dup(process)), inner};
        reap(ended), MUST(epoll_ctl(inner, EPOLL_CTL_ADD, eventfd(1, 0), &(struct epoll_event){EPOLLIN, {0}}));
        MUST(dup2(epoll_create1(0), 20));
        for (int index = 0; index < 3; index++)
            MUST(epoll_ctl(20, EPOLL_CTL_ADD, watched[index], &(struct epoll_event){EPOLLIN, {.u64 = 1 << index}}));
        run_copy("wait_for_events");
    }));
}
