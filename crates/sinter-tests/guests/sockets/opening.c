// A client keeps trying while its server opens. However the two meet, the client takes the way inside the pod.
#include "sockets.h"

#include <sys/eventfd.h>

enum { ROUNDS = 300 };

// In each round the client calls `attempt` until that succeeds and the server has a byte.
static void race(int type, struct name (*name_in)(int round), int (*attempt)(int fd, struct name name)) {
    int turns[2], family = name_in(0).any.sa_family;
    char byte;
    MUST(pipe(turns));
    pid_t client = CHILD(for (int round = 0; round < ROUNDS; round++) {
        int fd = MUST(socket(family, type, 0));
        put(turns[1], "x");
        while (attempt(fd, name_in(round)) == -1) CHECK(errno == ECONNREFUSED);
        close(fd);
    });
    close(turns[1]);
    for (int round = 0; round < ROUNDS; round++) {
        CHECK(read(turns[0], &byte, 1) == 1);
        int server = bound(type, name_in(round));
        if (type == SOCK_STREAM) MUST(listen(server, 1));
        int inlet = type == SOCK_STREAM ? MUST(accept(server, NULL, NULL)) : MUST(dup(server));
        CHECK(read(inlet, &byte, 1) == 1);
        close(inlet), close(server);
    }
    SHOW(reap(client));
}

static struct name port_in(int round) { return inet("127.0.0.1", 2000 + round); }

static struct name abstract_in(int round) {
    char text[16];
    snprintf(text, sizeof text, "@%d", round);
    return local(text);
}

static int connect_and_write(int fd, struct name name) { return connect_to(fd, name) ?: write(fd, "x", 1); }

// Only that way can carry an eventfd.
static int connect_and_pass(int fd, struct name name) {
    if (connect_to(fd, name)) return -1;
    int event = MUST(eventfd(0, 0));
    send_fd(fd, "x", event);
    return close(event);
}

CASE(tcp, bypass) { race(SOCK_STREAM, port_in, connect_and_write); }

CASE(unix_stream) { race(SOCK_STREAM, abstract_in, connect_and_pass); }

CASE(unix_datagram) { race(SOCK_DGRAM, abstract_in, connect_and_pass); }
