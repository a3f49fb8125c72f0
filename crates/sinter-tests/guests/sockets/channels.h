// What the cases of channels share. Each runs outside, starts its programs in a pod each, and talks to them on descriptor 9.
#pragma once

#include "sockets.h"

#include <glob.h>
#include <sys/epoll.h>
#include <sys/uio.h>

enum { CONTROL = 9, PORT = 2000, ROUNDS = 300 };

struct pod {
    pid_t pid;
    int control;
};

static inline bool is_under_sinter(void) { return strcmp(getenv("RUN"), "env") != 0; }
static inline bool is_unix(void) { return strcmp(getenv("FAMILY"), "unix") == 0; }
static inline struct name address(void) { return is_unix() ? local("socket") : inet("127.0.0.1", PORT); }
static inline void tell(int fd) { put(fd, "."); }
static inline void hear(int fd) { CHECK(read(fd, &(char){0}, 1) == 1); }

static inline struct pod start(const char *helper) {
    struct pair control = unix_pair(SOCK_STREAM | SOCK_CLOEXEC);
    pid_t pid = CHILD(MUST(dup2(fcntl(control.server, F_DUPFD_CLOEXEC, 20), CONTROL));
                      execlp("sh", "sh", "-c", "exec $RUN \"$0\" \"$1\"", arguments[0], helper, NULL));
    close(control.server);
    return (struct pod){pid, control.client};
}

// Runs `body` with a new server and client, for TCP and for a Unix socket.
static inline void each_family(const char *serves, const char *calls, void (*body)(struct pod, struct pod)) {
    for (int i = 0; i < 2; i++) {
        setenv("FAMILY", i ? "unix" : "tcp", 1);
        puts(getenv("FAMILY"));
        struct pod server = start(serves);
        hear(server.control);
        struct pod client = start(calls);
        body(server, client);
        close(server.control), close(client.control);
        CHECK(!is_unix() || unlink("socket") == 0);
    }
}

static inline int listen_and_tell(void) {
    int listener = MUST(socket(address().any.sa_family, SOCK_STREAM, 0));
    MUST(set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1));
    MUST(bind_to(listener, address()));
    MUST(listen(listener, 64));
    tell(CONTROL);
    return listener;
}

// Enough calls to earn a channel, and the time to set it up.
static inline int warmed(int fd, bool is_server) {
    for (int i = 0; i < ROUNDS; i++) {
        is_server ? (hear(fd), tell(fd)) : (tell(fd), hear(fd));
        if (!is_server && i % 30 == 0) sleep_ms(10);
    }
    return fd;
}

static inline int serve(void) { return warmed(MUST(accept(listen_and_tell(), NULL, NULL)), true); }
static inline int call(void) { return warmed(connected(SOCK_STREAM, address()), false); }

// Opens the file of each channel that some monitor has, and gives how many.
static inline int open_channels(int *files, int room) {
    glob_t found;
    int count = 0;
    CHECK(glob("/proc/[0-9]*/fd/*", 0, NULL, &found) == 0);
    for (size_t i = 0; i < found.gl_pathc && count < room; i++) {
        char target[64] = "";
        struct stat own, other;
        if (readlink(found.gl_pathv[i], target, 63) < 0 || !strstr(target, "memfd:sinter-channel")) continue;
        bool is_new = stat(found.gl_pathv[i], &own) == 0 && own.st_size > 4096;
        for (int j = 0; j < count && is_new; j++) is_new = fstat(files[j], &other) || other.st_ino != own.st_ino;
        if (is_new) files[count++] = MUST(open(found.gl_pathv[i], O_RDWR | O_CLOEXEC));
    }
    return count;
}

static inline long bytes_held_by(int file) {
    struct stat status;
    MUST(fstat(file, &status));
    return status.st_blocks * 512;
}

static inline void expect_channel(void) {
    int file;
    if (is_under_sinter()) CHECK(open_channels(&file, 1) == 1 && close(file) == 0);
}

static inline char byte_at(long offset) { return offset * 2654435761u >> 13 ^ offset >> 16; }

static inline void write_run(int fd, long *offset, long count) {
    static __thread char run[1 << 19];
    for (long i = 0; i < count; i++) run[i] = byte_at(*offset + i);
    CHECK(writev(fd, (struct iovec[]){{run, count / 3}, {run + count / 3, count - count / 3}}, 2) == count);
    *offset += count;
}

static inline long read_run(int fd, long *offset, long room, int flags) {
    long count = MUST(recv(fd, bytes, room, flags));
    for (long i = 0; i < count; i++) CHECK(bytes[i] == byte_at(*offset + i));
    *offset += flags & MSG_PEEK ? 0 : count;
    return count;
}

static inline long read_to_end(int fd, long offset) {
    while (read_run(fd, &offset, 70001, 0)) {}
    return offset;
}

static inline void end_both(struct pod server, struct pod client) { show_end(server.pid), show_end(client.pid); }

static inline void pause_here(void) { tell(CONTROL), hear(CONTROL); }

// The pids of the host processes that have a monitor, in the order in which they were made.
static inline int list_spaces(pid_t *pids, int room) {
    int count = 0;
    for (pid_t pid = 1; pid < 1000 && count < room; pid++) {
        char path[32], name[32] = "", line[64];
        sprintf(path, "/proc/%d/status", pid);
        FILE *status = fopen(path, "r");
        pid_t group = 0;
        while (status && fgets(line, sizeof line, status)) sscanf(line, "Name: %31s", name), sscanf(line, "Tgid: %d", &group);
        if (status) fclose(status);
        if (group == pid && strcmp(name, "sinter-space") == 0) pids[count++] = pid;
    }
    return count;
}

static inline void *echo(void *fd) {
    char piece[64];
    for (long count; (count = read((long)fd, piece, sizeof piece)) > 0;) send((long)fd, piece, count, MSG_NOSIGNAL);
    return NULL;
}

HELPER(echo_server) {
    int listener = listen_and_tell();
    for (int i = 0; i < 2; i++) start_thread(echo, (void *)(long)MUST(accept(listener, NULL, NULL)));
    hear(CONTROL);
}

HELPER(two_callers) {
    int first = call(), second = call();
    pause_here();
    int served = 0;
    for (int i = 0; i < 2; i++) {
        int fd = i ? second : first;
        bool is_sent = send(fd, "ping", 4, MSG_NOSIGNAL) == 4;
        served += is_sent && recv(fd, bytes, 4, MSG_WAITALL) == 4 && memcmp(bytes, "ping", 4) == 0;
    }
    CHECK(served == atoi(getenv("SERVED")));
}

static inline void end_callers(struct pod server, struct pod client) {
    tell(client.control);
    CHECK(reap(client.pid) == 0);
    tell(server.control);
    CHECK(reap(server.pid) == 0);
}
