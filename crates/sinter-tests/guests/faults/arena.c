// A guest fills the monitor's memory. It gets an errno, and once it lets go the pod is as good as before.
// case: outside sinter-only timeout=120
#include "case.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

static char bytes[1 << 20];

// Runs a helper with so few addresses that the monitor takes a heap of 64 MiB.
static void in_small_arena(const char *helper) {
    struct rlimit files;
    MUST(getrlimit(RLIMIT_NOFILE, &files));
    if (files.rlim_max < 4096) skip("the limit on descriptors is too low");
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}));
    MUST(setrlimit(RLIMIT_AS, &(struct rlimit){512 << 20, 512 << 20}));
    execlp("sinter", "sinter", "run", "--isolation=none", "--", arguments[0], helper, NULL);
    fail(__LINE__, "exec");
}

static void *nothing(void *unused) {
    return unused;
}

static void check_health(void) {
    int ends[2];
    MUST(pipe(ends));
    CHECK(write(ends[1], bytes, 1 << 16) == 1 << 16 && read(ends[0], bytes, 1 << 16) == 1 << 16);
    join_thread(start_thread(nothing, NULL));
    CHECK(reap(CHILD()) == 0);
}

// Runs `fill` in a child until it fails, twice over.
static void exhaust(void (*fill)(void)) {
    for (int round = 0; round < 2; round++) {
        CHECK(reap(CHILD(fill(); CHECK(errno == ENOMEM || errno == ENOBUFS || errno == EAGAIN))) == 0);
        check_health();
    }
}

static void fill_pipes(void) {
    for (int ends[2]; !pipe(ends);)
        if (fcntl(ends[1], F_SETPIPE_SZ, sizeof bytes) == -1 || write(ends[1], bytes, sizeof bytes) == -1) return;
}

static void fill_datagrams(void) {
    for (int ends[2]; !socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, ends);) {
        for (int side = 0; side < 2; side++) {
            while (send(ends[side], bytes, 70000, 0) != -1) {}
            if (errno != EAGAIN) return;
        }
    }
}

static void *rest(void *unused) {
    pause();
    return unused;
}

static void fill_threads(void) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 32 << 10);
    while (!(errno = pthread_create(&thread, &small, rest, NULL))) {}
}

// With the memory full, each kind of call that makes something fails too, and other calls go on.
static void fill_everything(void) {
    int set = MUST(epoll_create1(0)), ends[2];
    MUST(pipe(ends));
    sigset_t all;
    sigfillset(&all);
    MUST(sigprocmask(SIG_BLOCK, &all, NULL));
    fill_pipes();
    FAILS(fork(), ENOMEM);
    FAILS(socket(AF_INET, SOCK_STREAM, 0), ENOMEM);
    FAILS(write(ends[1], bytes, 1000), ENOMEM);
    FAILS(epoll_ctl(set, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){.events = EPOLLIN}), ENOMEM);
    FAILS(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), ENOMEM);
    FAILS(dup2(0, 4000), ENOMEM);
    FAILS(poll((struct pollfd *)bytes, 4000, 0), ENOMEM);
    FAILS(timer_create(CLOCK_MONOTONIC, NULL, &(timer_t){0}), EAGAIN);
    FAILS(sigqueue(getpid(), SIGRTMIN, (union sigval){0}), EAGAIN);
    MUST(access("/", F_OK));
    errno = ENOMEM;
}

HELPER(pod_pipes) { exhaust(fill_pipes); }
HELPER(pod_datagrams) { exhaust(fill_datagrams); }
HELPER(pod_threads) { exhaust(fill_threads); }
HELPER(pod_everything) { exhaust(fill_everything); }

CASE(pipes) { in_small_arena("pod_pipes"); }
CASE(datagrams) { in_small_arena("pod_datagrams"); }
CASE(threads) { in_small_arena("pod_threads"); }
CASE(every_kind_of_call) { in_small_arena("pod_everything"); }
