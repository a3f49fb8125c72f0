// O_ASYNC on a socket that is read too: room to write is told only to a writer that has found none.
#include "case.h"

#include <netinet/in.h>
#include <sys/socket.h>

static sigset_t wanted;

static void show_room(int writer, int reader) {
    static char bytes[1 << 16];
    siginfo_t info;
    MUST(sigaddset(&wanted, SIGRTMIN) | sigprocmask(SIG_BLOCK, &wanted, NULL));
    MUST(fcntl(writer, F_SETOWN, getpid()) | fcntl(writer, F_SETSIG, SIGRTMIN) | fcntl(writer, F_SETFL, O_ASYNC | O_NONBLOCK));
    MUST(write(writer, bytes, 1)), MUST(read(reader, bytes, 1));
    SHOW(sigtimedwait(&wanted, &info, &(struct timespec){0, 10000000}));
    size_t sent = 0;
    for (ssize_t count; (count = write(writer, bytes, sizeof bytes)) > 0;) sent += count;
    while (sent != 0) sent -= MUST(read(reader, bytes, sizeof bytes));
    MUST(sigwaitinfo(&wanted, &info));
    SHOW(info.si_code), SHOW(info.si_fd == writer);
}

CASE(room_on_a_unix_socket) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    show_room(ends[0], ends[1]);
}

static void over_tcp(void) {
    struct sockaddr_in address = {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = MUST(socket(AF_INET, SOCK_STREAM, 0)), client = MUST(socket(AF_INET, SOCK_STREAM, 0));
    MUST(bind(listener, (void *)&address, sizeof address)), MUST(listen(listener, 1));
    MUST(connect(client, (void *)&address, sizeof address));
    show_room(client, MUST(accept(listener, NULL, NULL)));
}
CASE(room_on_a_local_connection) { over_tcp(); }
CASE(room_on_a_host_connection, option=--local=off) { over_tcp(); }
