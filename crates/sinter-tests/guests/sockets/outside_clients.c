// case: outside
// A server in a pod finds requests on many connections at once. Its client is outside, so the kernel carries them.
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include "case.h"

enum { PEERS = 8, TALK = 20, PORT = 7000 };
static int peers[PEERS], watcher;
static pid_t pod;

#define EACH(peer) for (int index = 0, peer; index < PEERS && (peer = peers[index], true); index++)
// A case's client, which follows, and its server, which is the helper of the same name with `serve_` in front.
#define PLAY(name, ...)         \
    do {                        \
        start("serve_" #name);  \
        __VA_ARGS__;            \
        show_end(pod);          \
        EACH(peer) close(peer); \
    } while (0)

static void tell(void) { CHECK(write(TALK, "", 1) == 1); }
static void hear(void) { CHECK(read(TALK, &(char){0}, 1) == 1); }
static void say(int peer, const char *text) { CHECK(write(peer, text, strlen(text)) == (ssize_t)strlen(text)); }
static void set(int peer, int level, int name, int value) { MUST(setsockopt(peer, level, name, &value, sizeof value)); }
static void reset(int peer) { MUST(setsockopt(peer, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, 8)); close(peer); }
static void expect_end(int peer) { CHECK(read(peer, &(char){0}, 1) == 0); }
static int holds(int peer) {
    struct pollfd entry = {peer, POLLIN | POLLOUT | POLLRDHUP, 0};
    MUST(poll(&entry, 1, 0));
    return entry.revents;
}

static void expect(int peer, const char *text, int flags) {
    char got[64] = "";
    CHECK(recv(peer, got, flags & MSG_WAITALL ? strlen(text) : sizeof got - 1, flags) > 0 && strcmp(got, text) == 0);
}

static struct sockaddr *address(void) {
    static struct sockaddr_in address;
    address = (struct sockaddr_in){AF_INET, htons(PORT), {htonl(INADDR_LOOPBACK)}, {0}};
    return (struct sockaddr *)&address;
}

// The client's side, up to where every connection has "request" waiting.
static void start(const char *server) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    pod = CHILD({
        MUST(dup2(ends[1], TALK));
        execlp("sh", "sh", "-c", "exec $RUN $0 $1", arguments[0], server, NULL);
    });
    MUST(dup2(ends[0], TALK));
    close(ends[0]), close(ends[1]);
    hear();
    for (int index = 0; index < PEERS; index++) {
        MUST(connect(peers[index] = MUST(socket(AF_INET, SOCK_STREAM, 0)), address(), sizeof(struct sockaddr_in)));
        set(peers[index], SOL_TCP, TCP_NODELAY, 1);
    }
    hear();
    EACH(peer) say(peer, "request");
    tell();
}

// The server's side, up to the same point.
static void serve(void) {
    struct epoll_event events[PEERS];
    int listener = MUST(socket(AF_INET, SOCK_STREAM, 0));
    signal(SIGPIPE, SIG_IGN);
    set(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    set(listener, SOL_TCP, TCP_NODELAY, 1);
    // The spaces of a pod that was killed end a moment after it.
    while (bind(listener, address(), sizeof(struct sockaddr_in)) == -1) CHECK(errno == EADDRINUSE), sleep_ms(1);
    MUST(listen(listener, PEERS));
    watcher = MUST(epoll_create1(0));
    tell();
    for (int index = 0; index < PEERS; index++) {
        peers[index] = MUST(accept4(listener, NULL, NULL, SOCK_NONBLOCK));
        MUST(epoll_ctl(watcher, EPOLL_CTL_ADD, peers[index], &(struct epoll_event){EPOLLIN, {.u32 = index}}));
    }
    CHECK(epoll_wait(watcher, events, PEERS, 0) == 0);
    // It does not sleep for the answer, or it would hear of the requests one by one.
    tell();
    while (recv(TALK, &(char){0}, 1, MSG_DONTWAIT) != 1) CHECK(errno == EAGAIN);
    CHECK(epoll_wait(watcher, events, PEERS, 0) == PEERS);
}

HELPER(serve_reads) {
    serve();
    EACH(peer) {
        int unread;
        expect(peer, "req", MSG_WAITALL | MSG_DONTWAIT);
        CHECK(holds(peer) == (POLLIN | POLLOUT));
        if (index % 3 == 1) expect(peer, "uest", MSG_PEEK);
        if (index % 3 == 2) CHECK(ioctl(peer, FIONREAD, &unread) == 0 && unread == 4);
        FAILS(read(peer, BAD_POINTER, 4), EFAULT);
        expect(peer, "uest", 0);
        FAILS(read(peer, &unread, 1), EAGAIN);
    }
    CHECK(epoll_wait(watcher, &(struct epoll_event){0}, 1, 0) == 0);
    // What it learns on the side must agree with the socket at once.
    for (int round = 0; round < 200; round++) {
        tell(), hear();
        if (round % 2) CHECK(holds(peers[0]) & POLLIN);
        expect(peers[0], "more", 0);
    }
    tell(), hear();
    EACH(peer) expect(peer, "last", 0), expect_end(peer);
}
CASE(reads) {
    PLAY(reads, {
        for (int round = 0; round < 200; round++) hear(), say(peers[0], "more"), tell();
        hear();
        EACH(peer) say(peer, "last"), MUST(shutdown(peer, SHUT_WR));
        tell();
    });
}

// Connections that were last found empty, beside a pipe that is always ready.
HELPER(serve_readiness) {
    struct epoll_event events[PEERS + 1];
    struct pollfd entries[PEERS];
    int ends[2];
    serve();
    MUST(pipe(ends)), MUST(epoll_ctl(watcher, EPOLL_CTL_ADD, ends[1], &(struct epoll_event){EPOLLOUT, {0}}));
    EACH(peer) expect(peer, "request", 0), entries[index] = (struct pollfd){peer, POLLIN, 0};
    for (int round = 0; round < 40; round++) {
        tell();
        while (recv(TALK, &(char){0}, 1, MSG_DONTWAIT) != 1) CHECK(errno == EAGAIN);
        CHECK(poll(entries, PEERS, round % 2 ? 0 : -1) == PEERS / 2);
        EACH(peer) CHECK(entries[index].fd == peer && entries[index].revents == (index % 2 ? POLLIN : 0));
        CHECK(epoll_wait(watcher, events, PEERS + 1, round % 2 ? 0 : -1) == PEERS / 2 + 1);
        EACH(peer) if (index % 2) expect(peer, "more", 0);
    }
    tell();
}
CASE(readiness_is_whole) {
    PLAY(readiness, for (int round = 0; round < 40; round++) {
        hear();
        EACH(peer) if (index % 2) say(peer, "more");
        tell();
    } hear());
}

static int unsent(int peer) {
    int count;
    return MUST(ioctl(peer, SIOCOUTQNSD, &count)), count;
}

HELPER(serve_corks) {
    serve();
    EACH(peer) {
        expect(peer, "request", 0);
        set(peer, SOL_TCP, TCP_CORK, 1);
        say(peer, "head"), say(peer, "body");
        if (index % 2 == 0) set(peer, SOL_TCP, TCP_CORK, 0);
    }
    // A cork that stays in holds the bytes. Linux lets them go after 200 ms.
    long start = now_ms();
    EACH(peer) CHECK(unsent(peer) == (index % 2 ? 8 : 0) || now_ms() > start + 100);
    EACH(peer) if (index % 4 == 1) set(peer, SOL_TCP, TCP_CORK, 0);
    EACH(peer) close(peer);
}
CASE(corks) {
    PLAY(corks, EACH(peer) expect(peer, "headbody", 0), expect_end(peer));
}

HELPER(serve_order) {
    serve();
    int file = MUST(memfd_create("file", 0));
    say(file, "file");
    EACH(peer) {
        expect(peer, "request", 0);
        say(peer, "one ");
        CHECK(send(peer, "two ", 4, index % 2 ? MSG_MORE : 0) == 4);
        CHECK(sendfile(peer, file, &(off_t){0}, 4) == 4);
        say(peer, " end");
    }
    tell(), hear();
    EACH(peer) say(peer, "bye"), MUST(shutdown(peer, SHUT_WR));
    EACH(peer) FAILS(write(peer, "x", 1), EPIPE);
}
CASE(order) {
    PLAY(order, {
        hear();
        EACH(peer) expect(peer, "one two file end", MSG_DONTWAIT);
        tell();
        EACH(peer) expect(peer, "bye", 0), expect_end(peer);
    });
}

HELPER(serve_closes) {
    serve();
    EACH(peer) {
        expect(peer, index % 3 == 1 ? "req" : "request", MSG_WAITALL | MSG_DONTWAIT);
        say(peer, "reply");
        if (index % 3 == 2) reset(peer);
        else close(peer);
    }
    hear();
}
CASE(closes) {
    PLAY(closes, {
        // Unread bytes and a linger time of zero each make the close a reset.
        EACH(peer) {
            expect(peer, "reply", 0);
            if (index % 3) FAILS(read(peer, &(char){0}, 1), ECONNRESET);
            else expect_end(peer);
        }
        tell();
    });
}

static int open_and_read(const char *name) {
    int file = MUST(open(name, O_RDONLY));
    CHECK(read(file, &(char){0}, 1) == 1);
    return file;
}

HELPER(serve_files) {
    serve();
    EACH(peer) expect(peer, "request", 0), close(open_and_read("page"));
    say(peers[0], "closed");
    hear();
}
CASE(files_are_closed_before_the_reply) {
    CHECK(system("echo text >page") == 0);
    PLAY(files, {
        // Only a file that nobody else has open can be leased for writing.
        int file = MUST(open("page", O_RDONLY));
        while (recv(peers[0], &(char){0}, 1, MSG_DONTWAIT) != 1) {}
        if (fcntl(file, F_SETLEASE, F_WRLCK) == -1) errno == EINVAL ? skip("there are no leases") : CHECK(false);
        close(file), tell();
    });
}

HELPER(serve_locked) {
    int first = open_and_read("page"), second = open_and_read("page");
    MUST(flock(first, LOCK_EX));
    serve();
    close(first);
    MUST(flock(second, LOCK_EX | LOCK_NB));
}
HELPER(serve_watched) {
    int first = open_and_read("page"), second = open_and_read("page"), watch = MUST(inotify_init1(IN_NONBLOCK));
    struct inotify_event event;
    serve();
    close(first);
    MUST(inotify_add_watch(watch, "page", IN_CLOSE_NOWRITE));
    FAILS(read(watch, &event, sizeof event), EAGAIN);
    close(second);
    CHECK(read(watch, &event, sizeof event) == sizeof event);
}
CASE(a_file_close_that_the_guest_can_see) {
    CHECK(system("echo text >page") == 0);
    PLAY(locked, {});
    PLAY(watched, {});
}

HELPER(serve_errors) {
    serve();
    EACH(peer) expect(peer, "request", 0);
    tell();
    while (access("reset", F_OK) != 0) {}
    // The reset has come. Whichever call reports it, exactly one does.
    EACH(peer) {
        int error = send(peer, "late", 4, 0) == -1 ? errno : 0;
        MUST(poll(&(struct pollfd){peer, 0, 0}, 1, -1));
        if (!error && index % 3 == 0) MUST(getsockopt(peer, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}));
        if (!error && index % 3 == 1 && read(peer, &error, 1) == -1) error = errno;
        if (!error && index % 3 == 2 && write(peer, "x", 1) == -1) error = errno;
        CHECK(error == ECONNRESET);
        expect_end(peer);
        FAILS(write(peer, "x", 1), EPIPE);
    }
    MUST(unlink("reset"));
}
CASE(errors) {
    PLAY(errors, {
        hear();
        EACH(peer) reset(peer), peers[index] = -1;
        close(MUST(creat("reset", 0600)));
    });
}

// Fills every socket, says how much each took, and ends with the client yet to read.
HELPER(serve_full) {
    static char bytes[4096 + 256];
    long sent[PEERS] = {0};
    for (size_t at = 0; at < sizeof bytes; at++) bytes[at] = (char)at;
    int file = MUST(memfd_create("file", 0));
    for (int page = 0; page < 17; page++) CHECK(write(file, bytes, 4096) == 4096);
    serve();
    EACH(peer) expect(peer, "request", 0);
    EACH(peer) {
        for (ssize_t count; (count = write(peer, bytes + sent[index] % 256, 4096)) != -1; sent[index] += count) {}
        CHECK(errno == EAGAIN && sent[index] < 32 << 20);
        // Nor may a long sendfile overtake what was sent before.
        ssize_t more = sendfile(peer, file, &(off_t){sent[index] % 256}, 1 << 16);
        CHECK(more > 0 || errno == EAGAIN);
        sent[index] += more > 0 ? more : 0;
        if (index % 2) MUST(shutdown(peer, SHUT_WR));
    }
    CHECK(write(TALK, sent, sizeof sent) == sizeof sent);
}
static void drain(void) {
    static unsigned char bytes[1 << 16];
    long sent[PEERS];
    CHECK(recv(TALK, sent, sizeof sent, MSG_WAITALL) == sizeof sent);
    EACH(peer) {
        long got = 0;
        for (ssize_t count; (count = MUST(read(peer, bytes, sizeof bytes))) != 0; got += count)
            for (ssize_t at = 0; at < count; at++) CHECK(bytes[at] == (got + at) % 256);
        CHECK(got == sent[index]);
    }
}
static void configure(const char *path, const char *value) {
    int file = open(path, O_WRONLY);
    if (file == -1) skip("the network namespace's settings cannot be changed");
    say(file, value);
}
CASE(back_pressure) { PLAY(full, drain()); }
// With this setting the kernel refuses bytes for which its buffer has room.
CASE(refused_bytes) {
    configure("/proc/sys/net/ipv4/tcp_notsent_lowat", "1");
    configure("/proc/sys/net/ipv4/tcp_rmem", "4096 16384 16384");
    PLAY(full, drain());
}

static void reply(void) {
    serve();
    EACH(peer) expect(peer, "request", 0);
    EACH(peer) say(peer, "reply");
}
static void await_replies(void) { EACH(peer) expect(peer, "reply", 0); }
HELPER(serve_and_exit) { reply(), _exit(3); }
HELPER(serve_and_die) { reply(), raise(SIGKILL); }
HELPER(serve_and_spin) { for (reply();;) {} }
HELPER(serve_and_mark) { for (reply(), creat("mark", 0600);;) {} }
CASE(exit_loses_nothing) { PLAY(and_exit, await_replies()); }
CASE(death_loses_nothing) { PLAY(and_die, await_replies()); }
CASE(a_busy_guest_holds_nothing_back) { PLAY(and_spin, await_replies(); kill(pod, SIGKILL)); }
CASE(a_killed_pod_loses_nothing) { PLAY(and_mark, while (unlink("mark") != 0) {} kill(pod, SIGKILL); await_replies()); }

// A store to shared memory makes no syscall, so each reply has to be in the kernel when its send returns.
static volatile int *map_count(void) {
    int file = MUST(open("count", O_RDWR | O_CREAT, 0600));
    MUST(ftruncate(file, sizeof(int)));
    return mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}
HELPER(serve_and_count) {
    volatile int *count = map_count();
    serve();
    EACH(peer) {
        expect(peer, "request", 0), say(peer, "reply");
        for (*count = index + 1; *count != 0;) {}
    }
}
CASE(a_store_never_overtakes_a_reply) {
    volatile int *count = map_count();
    PLAY(and_count, EACH(peer) {
        while (*count != index + 1) {}
        expect(peer, "reply", MSG_DONTWAIT), *count = 0;
    });
}

HELPER(serve_counted) {
    volatile int *count = map_count();
    serve();
    expect(peers[0], "request", 0);
    for (int round = 0; round < 100; round++) {
        FAILS(read(peers[0], &(char){0}, 1), EAGAIN);
        for (*count = 1; *count != 0;) {}
        expect(peers[0], "more", 0);
    }
}
CASE(a_read_finds_what_a_store_has_announced) {
    volatile int *count = map_count();
    PLAY(counted, for (int round = 0; round < 100; round++) {
        while (*count != 1) {}
        say(peers[0], "more"), *count = 0;
    });
}

static int pass(int peer) {
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof peer)]; } control = {{CMSG_LEN(sizeof peer), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {NULL, 0, &(struct iovec){&(char){0}, 1}, 1, &control, sizeof control, 0};
    memcpy(CMSG_DATA(&control.header), &peer, sizeof peer);
    CHECK((peer == -1 ? recvmsg(TALK, &message, 0) : sendmsg(TALK, &message, 0)) == 1);
    memcpy(&peer, CMSG_DATA(&control.header), sizeof peer);
    return peer;
}
HELPER(serve_and_pass) {
    serve();
    EACH(peer) expect(peer, "req", MSG_WAITALL | MSG_DONTWAIT), say(peer, "inside ");
    EACH(peer) pass(peer), close(peer);
}
CASE(a_passed_socket_takes_its_bytes_along) {
    PLAY(and_pass, EACH(peer) {
        int passed = pass(-1);
        expect(passed, "uest", MSG_DONTWAIT);
        say(passed, "outside");
        expect(peer, "inside outside", MSG_WAITALL);
        close(passed);
        expect_end(peer);
    });
}
