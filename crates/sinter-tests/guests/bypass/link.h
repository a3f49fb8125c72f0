// A pod on one end of a veth pair, and Linux's TCP in another namespace on the other.
#pragma once

#include "case.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#define NEAR "192.0.2.1"
#define FAR "192.0.2.2"
#define NEAR6 "2001:db8::1"
#define FAR6 "2001:db8::2"
// A set-up for `across` that uses the functions of link.bash.
#define SPOIL(commands) "bash -c '. \"$GUESTS/bypass/link.bash\"; " commands "'"
// The two sides keep in step over this descriptor.
enum { SIDE_CHANNEL = 9, PORT = 8000, NOBODY = 65534 };

// Returns when the other side has called it too.
static inline void meet(void) {
    char byte = 0;
    CHECK(write(SIDE_CHANNEL, &byte, 1) == 1 && read(SIDE_CHANNEL, &byte, 1) == 1);
}

// The same, but the other side is passed these sockets, and closes them.
static inline void meet_and_pass(const int *sockets, int count) {
    char byte = 0, control[CMSG_SPACE(8 * sizeof(int))] __attribute__((aligned(8))) = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1, .msg_control = control};
    message.msg_controllen = CMSG_SPACE(count * sizeof(int));
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){.cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), sockets, count * sizeof(int));
    CHECK(sendmsg(SIDE_CHANNEL, &message, 0) == 1 && read(SIDE_CHANNEL, &byte, 1) == 1);
}

// In the pod: fails if the kernel has had a TCP segment or a datagram so far. Unlike the trait `bypass`, it lets the peer
// close after the pod has ended.
static inline void check_bypassed(void) {
    if (strcmp(getenv("RUN"), "env") == 0 || getenv("PASSES")) return;
    long segments = -1, received = -1, sent = -1;
    FILE *table = fopen("/proc/net/snmp", "r");
    for (char line[512]; fgets(line, sizeof line, table);) {
        sscanf(line, "Tcp: %*d %*d %*d %*d %*d %*d %*d %*d %*d %ld", &segments);
        sscanf(line, "Udp: %ld %*d %*d %ld", &received, &sent);
    }
    fclose(table);
    CHECK(segments == 0 && received == 0 && sent == 0);
}

// Runs a case whose pod gives up root before anything else.
static inline void as_nobody(void (*run)(void)) { MUST(chmod(".", 0777)), MUST(setenv("AS_NOBODY", "", 1)), run(); }

__attribute__((constructor)) static void begin_as_nobody(void) {
    if (getenv("AS_NOBODY")) MUST(setuid(NOBODY));
}

// Makes the link, runs the shell commands `setup`, and then the helper `near` as the pod and `far` on Linux.
static inline void across(const char *setup, const char *near, void (*far)(void)) {
    CHECK(system("bash -c '. \"$GUESTS/bypass/link.bash\"; join_far'") == 0 && system(setup) == 0);
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    pid_t pod = CHILD(MUST(dup2(ends[0], SIDE_CHANNEL));
                      execlp("sh", "sh", "-c", "exec $RUN \"$0\" \"$1\"", arguments[0], near, NULL);
                      fail(__LINE__, "exec"));
    close(ends[0]);
    MUST(dup2(ends[1], SIDE_CHANNEL));
    MUST(setns(MUST(open("/run/netns/far", O_RDONLY)), CLONE_NEWNET));
    far();
    CHECK(reap(pod) == 0);
}

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} address;

static inline address at(const char *ip, int port) {
    address result = {.v6 = {.sin6_family = strchr(ip, ':') ? AF_INET6 : AF_INET, .sin6_port = htons(port)}};
    void *bytes = strchr(ip, ':') ? (void *)&result.v6.sin6_addr : (void *)&result.v4.sin_addr;
    CHECK(inet_pton(result.any.sa_family, ip, bytes) == 1);
    return result;
}

static inline void show_ip(const char *name, const address *end) {
    char text[INET6_ADDRSTRLEN];
    const void *bytes = end->any.sa_family == AF_INET ? (const void *)&end->v4.sin_addr : (const void *)&end->v6.sin6_addr;
    printf("%s: %s\n", name, inet_ntop(end->any.sa_family, bytes, text, sizeof text));
}

static inline void show_ends(int socket) {
    address end;
    MUST(getsockname(socket, &end.any, &(socklen_t){sizeof end}));
    show_ip("local", &end);
    MUST(getpeername(socket, &end.any, &(socklen_t){sizeof end}));
    show_ip("peer", &end);
}

static inline int bound(int type, const char *ip, int port) {
    address end = at(ip, port);
    int result = MUST(socket(end.any.sa_family, type, 0));
    MUST(setsockopt(result, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    MUST(bind(result, &end.any, sizeof end));
    return result;
}

static inline int listening(const char *ip, int port) {
    int result = bound(SOCK_STREAM, ip, port);
    MUST(listen(result, 1024));
    return result;
}

static inline int dial(const char *ip, int port) {
    address end = at(ip, port);
    int result = MUST(socket(end.any.sa_family, SOCK_STREAM, 0));
    MUST(connect(result, &end.any, sizeof end));
    return result;
}

// Waits for any of `events`, and gives all that then hold.
static inline int wait_for(int socket, short events) {
    struct pollfd entry = {socket, events, 0};
    MUST(poll(&entry, 1, -1));
    entry.events = POLLIN | POLLOUT | POLLRDHUP;
    MUST(poll(&entry, 1, 0));
    return entry.revents;
}

static inline unsigned char pattern(size_t offset) { return offset % 251 + offset / 65521; }

static inline void send_pattern(int socket, size_t total) {
    unsigned char block[50000];
    for (size_t done = 0, size = 1; done < total; done += size, size = size * 31 % sizeof block + 1) {
        if (size > total - done) size = total - done;
        for (size_t i = 0; i < size; i++) block[i] = pattern(done + i);
        CHECK(write(socket, block, size) == (ssize_t)size);
    }
}

// Reads to the end of the stream, and gives its length.
static inline size_t check_pattern(int socket) {
    unsigned char block[70000];
    for (size_t done = 0;;) {
        ssize_t size = MUST(read(socket, block, sizeof block));
        if (size == 0) return done;
        for (ssize_t i = 0; i < size; i++) CHECK(block[i] == pattern(done++));
    }
}

// Sends and checks `total` bytes at once. A forked child does the sending, so under Sinter two spaces take part.
static inline void trade(int socket, size_t total) {
    pid_t sender = CHILD(send_pattern(socket, total); MUST(shutdown(socket, SHUT_WR)));
    CHECK(check_pattern(socket) == total && reap(sender) == 0);
    close(socket);
}
