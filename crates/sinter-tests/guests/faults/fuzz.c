// Random syscalls and damaged programs must leave the pod and its other guests unharmed.
// SINTER_SEED chooses another run.
// case: sinter-only notices
#include "traffic.h"

#include <elf.h>
#include <grp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/uio.h>

#define COUNT(array) (sizeof array / sizeof *array)
#define ONE_OF(...) ({ long values_[] = {__VA_ARGS__}; values_[below(COUNT(values_))]; })

enum { PAGE = 4096, NOBODY = 65534, BUFFER_WORDS = 1024 };

static uint64_t state;
static long *buffer;

static uint64_t below(uint64_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 20 ^ state << 44) % limit;
}

static void seed(int round) {
    state = (getenv("SINTER_SEED") ? atol(getenv("SINTER_SEED")) : 1) * 1000003 + round;
}

// Leaves the caller no file but its own, no privilege, and little room.
static void confine(void) {
    mkdir("jail", 0777), chmod("jail", 0777);
    MUST(chroot("jail")), MUST(chdir("/")), MUST(setsid());
    // In a user namespace with one user, there is nobody to become and no privilege outside it.
    if (setgroups(0, NULL) == 0 && setgid(NOBODY) == 0) MUST(setuid(NOBODY));
    MUST(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, 1 << 20}));
    MUST(setrlimit(RLIMIT_AS, &(struct rlimit){1 << 28, 1 << 28}));
    MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    MUST(close_range(0, ~0u, 0));
}

// Calls that are meant to reach other processes or the machine, or to end the caller.
static bool is_left_out(long number) {
    static const long calls[] = {
        SYS_clone, SYS_clone3, SYS_fork, SYS_vfork, SYS_exit, SYS_exit_group, SYS_rt_sigreturn, SYS_kill, SYS_tkill,
        SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_pidfd_open, SYS_prlimit64, SYS_ptrace, SYS_sync,
        SYS_syncfs, SYS_reboot, SYS_syslog, SYS_add_key, SYS_request_key, SYS_keyctl, SYS_vhangup, SYS_process_vm_writev,
    };
    for (size_t index = 0; index < COUNT(calls); index++)
        if (calls[index] == number) return true;
    return false;
}

static long argument(void) {
    long monitor;
    __asm__("rdgsbase %0" : "=r"(monitor));
    switch (below(10)) {
    case 0 ... 3: return below(16);
    case 4: return 1l << below(64) | below(2) << below(24);
    case 5: return ONE_OF(-1, -2, AT_FDCWD, INT32_MAX, INT32_MIN, UINT32_MAX, INT64_MAX, INT64_MIN, PAGE, -PAGE, 128);
    case 6: return ONE_OF((long)"file", (long)".", (long)"a/b", (long)"", monitor, (long)(buffer + BUFFER_WORDS) - 3);
    default: return (long)(buffer + below(4) * 256);
    }
}

static void open_one_of_each(void) {
    int ends[2], listener = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr address;
    sigset_t all;
    sigfillset(&all);
    listen(listener, 4), getsockname(listener, &address, &(socklen_t){sizeof address});
    connect(socket(AF_INET, SOCK_STREAM, 0), &address, sizeof address), accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    pipe2(ends, O_NONBLOCK), socketpair(AF_UNIX, ONE_OF(SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET) | SOCK_NONBLOCK, 0, ends);
    open("file", O_RDWR | O_CREAT, 0600), open(".", O_RDONLY), epoll_create(1), eventfd(1, EFD_NONBLOCK);
    timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK), signalfd(-1, &all, SFD_NONBLOCK), socket(AF_INET, SOCK_DGRAM, 0);
}

static void interrupt(int signal) {
    (void)signal;
}

static void make_random_calls(void) {
    buffer = MUST(mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    MUST(mprotect(buffer + BUFFER_WORDS, PAGE, PROT_NONE));
    open_one_of_each();
    signal(SIGPIPE, SIG_IGN), signal(SIGXFSZ, SIG_IGN);
    MUST(sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt}, NULL));
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
    for (int call = 0; call < 1000; call++) {
        long number = below(470), first = argument();
        for (int word = 0; word < 32; word++) buffer[word / 8 * 256 + word % 8] = below(3) ? argument() : 0;
        if (number == SYS_socket || number == SYS_socketpair) first = ONE_OF(AF_UNIX, AF_INET, AF_INET6, -1);
        if (!is_left_out(number)) syscall(number, first, argument(), argument(), argument(), argument(), argument());
    }
}

// Gives a child a moment to end by itself.
static void end(pid_t child) {
    for (int wait = 0; wait < 100; wait++, sleep_ms(1))
        if (waitpid(child, NULL, WNOHANG) == child) return;
    MUST(kill(child, SIGKILL));
    reap(child);
}

CASE(syscall_arguments) {
    start_traffic();
    for (int round = 0; round < 30; round++) {
        printf("round %d\n", round);
        end(CHILD(seed(round); confine(); make_random_calls()));
        check_traffic();
    }
    finish_traffic();
}

static void exec_damaged_program(void) {
    struct __attribute__((packed)) { Elf64_Ehdr header; Elf64_Phdr segments[3]; char loader[8], code[9]; } file = {
        {ELFMAG "\2\1\1", ONE_OF(ET_EXEC, ET_DYN), EM_X86_64, 1, 0x400000 + 240, 64, 0, 0, 64, 56, 3, 0, 0, 0},
        {{PT_LOAD, PF_R | PF_X, 0, 0x400000, 0, 249, 249, PAGE},
         {PT_LOAD, PF_R | PF_W, 0, 0x402000, 0, 100, 9000, PAGE},
         {ONE_OF(PT_GNU_STACK, PT_INTERP, PT_PHDR, PT_LOAD), PF_R, 232, 0x4060e8, 0, 8, 8, 8}},
        "program",
        "\x31\xff\xb8\xe7\0\0\0\x0f\x05",
    };
    for (int change = below(3); change >= 0; change--) {
        long value = ONE_OF(0, 1, -1, -PAGE, 1l << below(64), (1l << 47) - PAGE * below(3), below(1 << 16));
        size_t size = 1 << below(4);
        memcpy((char *)&file + below(232 / size) * size, &value, size);
    }
    int output = MUST(open("program", O_WRONLY | O_CREAT | O_TRUNC, 0700));
    MUST(write(output, &file, below(8) ? sizeof file : below(sizeof file)));
    close(output);
    execl("program", "program", NULL);
}

CASE(program_files) {
    start_traffic();
    for (int round = 0; round < 200; round++) {
        printf("round %d\n", round);
        end(CHILD(seed(round); confine(); exec_damaged_program()));
    }
    finish_traffic();
}
