// What the socket cases share.
#pragma once

#include "case.h"

#include <arpa/inet.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

struct name {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    };
    socklen_t size;
};

// The two ends of a connection.
struct pair {
    int client, server;
};

// Room for whatever a case reads or writes.
static char bytes[1 << 20] __attribute__((unused));

static inline struct name inet(const char *address, int port) {
    struct name name = {.v4 = {AF_INET, htons(port), {0}, {0}}, .size = sizeof name.v4};
    if (inet_pton(AF_INET, address, &name.v4.sin_addr) == 1) return name;
    name = (struct name){.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}, .size = sizeof name.v6};
    CHECK(inet_pton(AF_INET6, address, &name.v6.sin6_addr) == 1);
    return name;
}

// A path, or an abstract name if it starts with @.
static inline struct name local(const char *path) {
    struct name name = {.local = {.sun_family = AF_UNIX}, .size = offsetof(struct sockaddr_un, sun_path) + strlen(path)};
    memcpy(name.local.sun_path, path, strlen(path));
    if (path[0] == '@') name.local.sun_path[0] = 0;
    return name;
}

static inline int bind_to(int fd, struct name name) { return bind(fd, &name.any, name.size); }
static inline int connect_to(int fd, struct name name) { return connect(fd, &name.any, name.size); }

static inline ssize_t send_to(int fd, const char *text, struct name name) {
    return sendto(fd, text, strlen(text), 0, &name.any, name.size);
}

static inline struct name name_of(int fd, int (*get)(int, struct sockaddr *, socklen_t *)) {
    struct name name = {.size = sizeof name.local};
    MUST(get(fd, &name.any, &name.size));
    return name;
}

// Prints a name without its port.
static inline void show_name(const char *label, struct name name) {
    char text[128] = "";
    if (name.size && name.any.sa_family == AF_INET) inet_ntop(AF_INET, &name.v4.sin_addr, text, sizeof text);
    if (name.size && name.any.sa_family == AF_INET6) inet_ntop(AF_INET6, &name.v6.sin6_addr, text, sizeof text);
    for (size_t i = 0; name.any.sa_family == AF_UNIX && i + 2 < name.size && i < sizeof name.local.sun_path; i++)
        text[i] = name.local.sun_path[i] ?: '@';
    printf("%s: '%s' in %u bytes\n", label, text, name.size);
}

static inline int set_option(int fd, int level, int name, int value) {
    return setsockopt(fd, level, name, &value, sizeof value);
}

static inline int option(int fd, int level, int name) {
    int value = 0;
    return getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}) ?: value;
}

static inline int count_of(int fd, unsigned long request) {
    int count;
    return ioctl(fd, request, &count) ?: count;
}

static inline int bound(int type, struct name name) {
    int fd = MUST(socket(name.any.sa_family, type, 0));
    MUST(bind_to(fd, name));
    return fd;
}

static inline int listening(int type, struct name name, int backlog) {
    int fd = bound(type, name);
    MUST(listen(fd, backlog));
    return fd;
}

static inline int connected(int type, struct name name) {
    int fd = MUST(socket(name.any.sa_family, type, 0));
    MUST(connect_to(fd, name));
    return fd;
}

static inline struct pair tcp_pair(void) {
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 0), 1);
    struct pair pair = {connected(SOCK_STREAM, name_of(listener, getsockname)), 0};
    pair.server = MUST(accept(listener, NULL, NULL));
    close(listener);
    return pair;
}

static inline struct pair unix_pair(int type) {
    int ends[2];
    MUST(socketpair(AF_UNIX, type, 0, ends));
    return (struct pair){ends[0], ends[1]};
}

static inline void put(int fd, const char *text) { CHECK(write(fd, text, strlen(text)) == (ssize_t)strlen(text)); }

// Receives up to `size` bytes, and prints them or the error.
static inline void show_received(int fd, size_t size, int flags) {
    ssize_t count = recv(fd, memset(bytes, 0, size + 1), size, flags);
    if (count < 0) printf("received: %s\n", errno_name(errno));
    else printf("received: %zd '%s'\n", count, bytes);
}

// All that poll says of a descriptor now.
static inline int ready(int fd) {
    struct pollfd entry = {fd, POLLIN | POLLPRI | POLLOUT | POLLRDHUP, 0};
    MUST(poll(&entry, 1, 0));
    return entry.revents;
}

static inline void await(int fd, short events) { CHECK(poll(&(struct pollfd){fd, events, 0}, 1, 20000) == 1); }

// Writes until the socket is full, and gives how many bytes that took.
static inline long fill(int fd, size_t piece) {
    long total = 0;
    for (ssize_t count; (count = send(fd, bytes, piece, MSG_DONTWAIT)) > 0;) CHECK((total += count) < 64 << 20);
    CHECK(errno == EAGAIN);
    return total;
}

static inline long drain(int fd) {
    long total = 0;
    for (ssize_t count; (count = MUST(read(fd, bytes, sizeof bytes))) > 0;) total += count;
    return total;
}

static inline ssize_t send_control_with(int flags, int fd, const char *text, int type, const void *data, size_t size) {
    _Alignas(struct cmsghdr) char control[2048] = {0};
    struct msghdr message = {NULL, 0, &(struct iovec){(void *)text, strlen(text)}, 1, control, CMSG_SPACE(size), 0};
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(size), SOL_SOCKET, type};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), data, size);
    return sendmsg(fd, &message, flags);
}

static inline ssize_t send_control(int fd, const char *text, int type, const void *data, size_t size) {
    return send_control_with(0, fd, text, type, data, size);
}

static inline void send_fd(int fd, const char *text, int passed) {
    MUST(send_control(fd, text, SCM_RIGHTS, &passed, sizeof passed));
}

// Receives a message with so much room for control messages, prints it, and gives its last descriptor or -1.
static inline int show_message(int fd, size_t size, size_t room, int flags) {
    _Alignas(struct cmsghdr) char control[2048];
    struct msghdr message = {NULL, 0, &(struct iovec){memset(bytes, 0, size + 1), size}, 1, control, room, 0};
    ssize_t count = MUST(recvmsg(fd, &message, flags));
    printf("message: %zd '%s', flags %#x, %zu control bytes", count, bytes, message.msg_flags, message.msg_controllen);
    int last = -1;
    for (struct cmsghdr *item = CMSG_FIRSTHDR(&message); item; item = CMSG_NXTHDR(&message, item)) {
        printf(", type %d of %zu", item->cmsg_type, item->cmsg_len);
        if (item->cmsg_type == SCM_RIGHTS) memcpy(&last, (char *)item + item->cmsg_len - sizeof last, sizeof last);
        if (item->cmsg_type != SCM_CREDENTIALS || item->cmsg_len < CMSG_LEN(sizeof(struct ucred))) continue;
        struct ucred sender;
        memcpy(&sender, CMSG_DATA(item), sizeof sender);
        printf(" from %s of user %d", sender.pid == getpid() ? "me" : sender.pid ? "another" : "nobody", sender.uid);
    }
    puts("");
    return last;
}
