// However a guest ends, what it held comes back, and its neighbours go on.
// case: notices
#include "traffic.h"

#include <linux/futex.h>
#include <sys/resource.h>

// More deaths than a space has keys.
enum { ROUNDS = 16, PORT = 7101, SIZE = 1 << 20 };
static char *const MEMORY = (char *)0x100000000000;
static int listener;

// Takes a port and an address that the next victim needs too, and waits for a connection.
static int settle(void) {
    MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    MUST(mmap(MEMORY, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    CHECK(MEMORY[0] == 0);
    memset(MEMORY, 1, SIZE);
    listener = listen_on(PORT);
    tell(CONTROL);
    int connection = MUST(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
    tell(CONTROL);
    return connection;
}

static void outlive(const char *victim, int signal) {
    static char buffer[1 << 16];
    start_traffic();
    for (int round = 0; round < ROUNDS; round++) {
        int control;
        pid_t child = start_program(victim, &control);
        hear(control);
        int connection = connect_to(PORT);
        hear(control);
        if (signal == SIGKILL) usleep(round * 150), MUST(kill(child, SIGKILL));
        CHECK(WTERMSIG(reap(child)) == signal);
        while (read(connection, buffer, sizeof buffer) > 0) {}
        CHECK(read(control, buffer, 1) == 0);
        close(connection), close(control);
        check_traffic();
    }
    finish_traffic();
}

HELPER(segfaults) {
    settle();
    *(volatile char *)BAD_POINTER = 0;
}

CASE(segfault) {
    outlive("segfaults", SIGSEGV);
}

HELPER(overflows) {
    settle();
    __asm__ volatile("1: sub $4000, %rsp; call 1b");
}

CASE(stack_overflow) {
    outlive("overflows", SIGSEGV);
}

HELPER(aborts) {
    settle();
    abort();
}

CASE(abort) {
    outlive("aborts", SIGABRT);
}

static void *spin(void *unused) {
    for (;;) {}
    return unused;
}

HELPER(spins) {
    settle();
    start_thread(spin, NULL);
    spin(NULL);
}

CASE(killed_while_spinning) {
    outlive("spins", SIGKILL);
}

static void *wait_on_futex(void *word) {
    return (void *)syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, 0, NULL);
}

static void *open_fifo(void *unused) {
    mkfifo("fifo", 0600);
    open("fifo", O_RDONLY);
    return unused;
}

HELPER(blocks) {
    int connection = settle(), word = 0;
    start_thread(wait_on_futex, &word), start_thread(open_fifo, NULL);
    for (;;) MUST(write(connection, MEMORY, SIZE));
}

CASE(killed_while_blocked) {
    outlive("blocks", SIGKILL);
}

static void *drain(void *descriptor) {
    for (;;) MUST(read((long)descriptor, MEMORY, SIZE));
    return NULL;
}

HELPER(copies) {
    int ends[2];
    settle();
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    start_thread(drain, (void *)(long)ends[0]);
    for (;;) MUST(write(ends[1], MEMORY, SIZE));
}

CASE(killed_in_a_copy) {
    outlive("copies", SIGKILL);
}

HELPER(forks) {
    settle();
    // A child that outlives this process would hold the port for a moment longer than the connection.
    close(listener);
    for (;;) reap(CHILD());
}

CASE(killed_in_fork) {
    outlive("forks", SIGKILL);
}

HELPER(execs_again) {
    exec_helper("execs_again");
}

HELPER(execs) {
    settle();
    exec_helper("execs_again");
}

CASE(killed_in_exec) {
    outlive("execs", SIGKILL);
}
