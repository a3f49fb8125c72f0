// Two pairs of threads, each in a space of its own, take turns at rounds of traffic. A lock on the path of that traffic
// that both pairs take would pass from one space to the other in every round. Timers and idle workers may pass one now
// and then, so a single round without any is enough. Only the debug image counts, so these cases always run on it.
// case: outside sinter-only timeout=120
#include "case.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <poll.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>

enum { LOCK_HANDOVERS = 0x53494e55, ROUNDS = 200, WARM_UP = 4, LARGEST = 100000 };

static struct {
    atomic_int turn;
    atomic_bool was_clean;
    char place[512];
} *shared;

// What each side of a pair reads from and writes to.
static int in[2], out[2];
static int set;
static void (*step)(int side);

static void move(int side, bool sends, size_t length) {
    static char bytes[2][LARGEST] = {{1}, {1}};
    for (size_t done = 0; done < length;) {
        char *at = bytes[side] + done;
        done += MUST(sends ? write(out[side], at, length - done) : read(in[side], at, length - done));
    }
}

static void echo(int side, size_t length) {
    move(side, !side, length), move(side, side, length);
}

static void messages(int side) {
    for (size_t length = 1; length <= LARGEST; length *= 10) echo(side, length);
}

static void counts(int side) {
    echo(side, 8);
}

static void events(int side) {
    if (!side) move(side, true, 1000);
    if (side) MUST(poll(&(struct pollfd){in[side], POLLIN, 0}, 1, 60000));
    else MUST(epoll_wait(set, &(struct epoll_event){0}, 1, 60000));
    move(side, false, 1000);
    if (side) move(side, true, 1000);
}

// Futexes that collide in the hash table share a lock by chance, so each round takes other ones.
static sem_t semaphores[2][ROUNDS + 1][2], (*own_semaphores)[2];

static void futexes(int side) {
    static int steps[2];
    sem_t *pair = own_semaphores[steps[side]++];
    if (!side) MUST(sem_post(&pair[1]));
    MUST(sem_wait(&pair[side]));
    if (side) MUST(sem_post(&pair[0]));
}

static void pipes(void) {
    for (int side = 0, ends[2]; side < 2; side++) MUST(pipe(ends)), in[side] = ends[0], out[!side] = ends[1];
}

static void counters(void) {
    for (int side = 0; side < 2; side++) in[side] = out[!side] = MUST(eventfd(0, 0));
}

static void unix_stream(void) {
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, in));
    memcpy(out, in, sizeof in);
}

static void unix_datagrams(void) {
    MUST(socketpair(AF_UNIX, SOCK_DGRAM, 0, in));
    memcpy(out, in, sizeof in);
}

static void tcp_pair(int ends[2]) {
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = MUST(socket(AF_INET, SOCK_STREAM, 0));
    MUST(bind(listener, (void *)&name, sizeof name)), MUST(listen(listener, 1));
    MUST(getsockname(listener, (void *)&name, &(socklen_t){sizeof name}));
    MUST(connect(ends[0] = MUST(socket(AF_INET, SOCK_STREAM, 0)), (void *)&name, sizeof name));
    ends[1] = MUST(accept(listener, NULL, NULL));
    MUST(close(listener));
}

static void tcp(void) {
    tcp_pair(in);
    memcpy(out, in, sizeof in);
}

static int doomed[6];

// Opening a connection may take shared locks, so it is not counted. The ends are watched, and used until they are cached.
static void open_doomed(void) {
    MUST(pipe(doomed)), MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, doomed + 2)), tcp_pair(doomed + 4);
    for (int end = 0; end < 6; end += 2) {
        MUST(epoll_ctl(set, EPOLL_CTL_ADD, doomed[end], &(struct epoll_event){.events = EPOLLIN}));
        for (int use = 0; use < 16; use++) MUST(write(doomed[end + 1], "x", 1)), MUST(read(doomed[end], &(char){0}, 1));
    }
}

static void closes(int side) {
    move(side, !side, 1);
    for (int end = 0; side && end < 6; end++) MUST(close(doomed[end]));
    move(side, side, 1);
}

static void *answer(void *unused) {
    for (;;) step(1);
    return unused;
}

static void run_pair(int pair, void (*connect_pair)(void)) {
    connect_pair();
    own_semaphores = semaphores[pair];
    for (int index = 0; index < 2 * (ROUNDS + 1); index++) MUST(sem_init(&own_semaphores[index / 2][index % 2], 0, 0));
    MUST(epoll_ctl(set = MUST(epoll_create1(0)), EPOLL_CTL_ADD, in[0], &(struct epoll_event){.events = EPOLLIN}));
    start_thread(answer, NULL);
    for (int round = 0; round < ROUNDS && !shared->was_clean; round++) {
        if (step == closes) open_doomed();
        if (round) shared->turn = !pair;
        while (shared->turn != pair && !shared->was_clean) sleep_ms(2);
        long before = MUST(prctl(LOCK_HANDOVERS, shared->place));
        step(0);
        if (MUST(prctl(LOCK_HANDOVERS, shared->place)) == before && round >= WARM_UP) shared->was_clean = true;
    }
    shared->turn = !pair;
}

static bool share_no_lock(void (*connect_pair)(void), void (*traffic)(int side)) {
    if (!arguments[2]) {
        char *sinter;
        MUST(asprintf(&sinter, "%s/../sinter", getenv("CACHE")));
        MUST(execl(sinter, "sinter", "run", "--isolation=none", "--", arguments[0], arguments[1], "inside", NULL));
    }
    shared = MUST(mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    if (prctl(LOCK_HANDOVERS, shared->place) == -1) skip("needs a debug build");
    step = traffic;
    pid_t first = CHILD(run_pair(0, connect_pair)), second = CHILD(run_pair(1, connect_pair));
    CHECK(reap(first) == 0 && reap(second) == 0);
    if (!shared->was_clean) fprintf(stderr, "both pairs took the lock at %s\n", shared->place);
    return shared->was_clean;
}

CASE(pipe_messages) { CHECK(share_no_lock(pipes, messages)); }
CASE(unix_stream_messages) { CHECK(share_no_lock(unix_stream, messages)); }
CASE(unix_datagram_messages) { CHECK(share_no_lock(unix_datagrams, messages)); }
CASE(tcp_messages) { CHECK(share_no_lock(tcp, messages)); }
CASE(tcp_events) { CHECK(share_no_lock(tcp, events)); }
CASE(pipe_events) { CHECK(share_no_lock(pipes, events)); }
CASE(eventfd_counts) { CHECK(share_no_lock(counters, counts)); }
CASE(futex_wakes) { CHECK(share_no_lock(pipes, futexes)); }
CASE(closes) { CHECK(share_no_lock(pipes, closes)); }

// Both pairs ask one pipe how much it holds.
static void common_pipe(int side) {
    if (!side) CHECK(ioctl(100, FIONREAD, &(int){0}) == 0);
    echo(side, 1);
}

CASE(a_shared_lock_is_seen) {
    pipes();
    if (arguments[2]) MUST(dup2(in[0], 100));
    CHECK(!share_no_lock(pipes, common_pipe));
}
