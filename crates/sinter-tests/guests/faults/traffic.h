// Two programs that exchange checked traffic beside whatever a case does. All of it has to arrive whole.
#pragma once

#include "case.h"

#include <arpa/inet.h>
#include <poll.h>

enum { TRAFFIC_PORT = 7100, CONTROL = 100 };

static inline struct sockaddr *loopback(int port) {
    static __thread struct sockaddr_in address;
    address = (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    return (struct sockaddr *)&address;
}

static inline int listen_on(int port) {
    int listener = MUST(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    MUST(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    MUST(bind(listener, loopback(port), sizeof(struct sockaddr_in))), MUST(listen(listener, 128));
    return listener;
}

static inline int connect_to(int port) {
    int connection = MUST(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    MUST(connect(connection, loopback(port), sizeof(struct sockaddr_in)));
    return connection;
}

// Starts a helper as a program of its own, and gives the other end of its CONTROL socket.
static inline pid_t start_program(const char *name, int *control) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    pid_t child = CHILD(MUST(dup2(ends[1], CONTROL)); exec_helper(name));
    close(ends[1]);
    *control = ends[0];
    return child;
}

static inline void tell(int control) {
    CHECK(write(control, "", 1) == 1);
}

static inline void hear(int control) {
    char byte;
    CHECK(read(control, &byte, 1) == 1);
}

HELPER(echo_server) {
    static char buffer[1 << 16];
    int listener = listen_on(TRAFFIC_PORT);
    tell(CONTROL);
    int connection = MUST(accept(listener, NULL, NULL));
    for (long got; (got = MUST(read(connection, buffer, sizeof buffer)));) CHECK(write(connection, buffer, got) == got);
}

// Exchanges a block every millisecond. It answers a byte on CONTROL after one more exchange, and stops at end of file.
HELPER(echo_client) {
    static uint64_t sent[2048], received[2048];
    int connection = connect_to(TRAFFIC_PORT);
    for (uint64_t state = 1;;) {
        char byte;
        bool asked = MUST(poll(&(struct pollfd){CONTROL, POLLIN, 0}, 1, 1));
        long words = 1 + (state >> 53), size = words * sizeof *sent;
        for (long word = 0; word < words; word++) sent[word] = state = state * 6364136223846793005u + 1;
        CHECK(write(connection, sent, size) == size && recv(connection, received, size, MSG_WAITALL) == size);
        CHECK(memcmp(sent, received, size) == 0);
        if (asked && MUST(read(CONTROL, &byte, 1)) == 0) return;
        if (asked) tell(CONTROL);
    }
}

static struct { pid_t server, client; int server_control, client_control; } traffic;

static inline void check_traffic(void) {
    tell(traffic.client_control), hear(traffic.client_control);
}

static inline void start_traffic(void) {
    traffic.server = start_program("echo_server", &traffic.server_control);
    hear(traffic.server_control);
    traffic.client = start_program("echo_client", &traffic.client_control);
    check_traffic();
}

static inline void finish_traffic(void) {
    check_traffic();
    MUST(shutdown(traffic.client_control, SHUT_WR));
    CHECK(reap(traffic.client) == 0 && reap(traffic.server) == 0);
}
