// Descriptors in flight.
#include "sockets.h"

#include <sys/resource.h>

CASE(a_read_stops_after_descriptors) {
    struct pair pair = unix_pair(SOCK_STREAM);
    put(pair.client, "ab");
    send_fd(pair.client, "cd", 1);
    send_fd(pair.client, "ef", 1);
    put(pair.client, "gh");
    SHOW(show_message(pair.server, 9, 100, MSG_PEEK));
    SHOW(show_message(pair.server, 9, 100, 0));
    SHOW(fcntl(show_message(pair.server, 1, 100, MSG_CMSG_CLOEXEC), F_GETFD));
    SHOW(show_message(pair.server, 9, 100, 0));
}

CASE(those_without_room_are_closed) {
    for (int *type = (int[]){SOCK_STREAM, SOCK_DGRAM, 0}; *type; type++)
        for (size_t room = 0; room < 32; room += 4) {
            struct pair pair = unix_pair(*type), last = unix_pair(SOCK_STREAM);
            MUST(send_control(pair.client, "x", SCM_RIGHTS, (int[]){1, 1, last.server}, 3 * sizeof(int)));
            close(last.server);
            show_message(pair.server, 9, room, 0);
            SHOW(ready(last.client));
        }
}

CASE(bad_messages) {
    struct pair pair = unix_pair(SOCK_STREAM);
    SHOW(send_control(pair.client, "x", SCM_RIGHTS, &(int){999}, sizeof(int)));
    SHOW(send_control(pair.client, "x", SCM_RIGHTS, bytes, 254 * sizeof(int)));
    for (size_t *length = (size_t[]){0, 15, 17, -1, 1}; *length != 1; length++) {
        struct cmsghdr control = {*length, SOL_SOCKET, SCM_RIGHTS};
        SHOW(sendmsg(pair.client, &(struct msghdr){NULL, 0, &(struct iovec){bytes, 1}, 1, &control, sizeof control, 0}, 0));
    }
    SHOW(sendmsg(pair.client, &(struct msghdr){.msg_control = BAD_POINTER, .msg_controllen = 16}, 0));
    SHOW(sendmsg(pair.client, &(struct msghdr){.msg_control = bytes, .msg_controllen = 1ul << 40}, 0));
    SHOW(sendmsg(pair.client, &(struct msghdr){.msg_iov = (void *)bytes, .msg_iovlen = 1025}, 0));
    SHOW(recvmsg(pair.server, BAD_POINTER, 0));
    send_fd(pair.client, "x", 1);
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}));
    show_message(pair.server, 9, 100, 0);
}

// Waits until the witness's other end, which is in flight, has been closed. Any Unix socket's close collects garbage.
static void await_collection(int witness) {
    while (!(ready(witness) & POLLHUP)) close(MUST(socket(AF_UNIX, SOCK_STREAM, 0))), sleep_ms(5);
    puts("collected");
}

CASE(cycles_are_collected) {
    struct pair cycle = unix_pair(SOCK_STREAM), witness = unix_pair(SOCK_STREAM), keeper = unix_pair(SOCK_DGRAM);
    send_fd(cycle.client, "x", witness.server);
    send_fd(cycle.client, "y", cycle.server);
    send_fd(keeper.client, "z", cycle.server);
    close(witness.server), close(cycle.server), close(cycle.client);
    SHOW(ready(witness.client));
    int kept = show_message(keeper.server, 9, 100, 0);
    close(show_message(kept, 1, 100, MSG_PEEK));
    close(kept);
    await_collection(witness.client);
}

CASE(a_listener_in_its_own_backlog) {
    int listener = listening(SOCK_STREAM, local("@cycle"), 1), client = connected(SOCK_STREAM, local("@cycle"));
    send_fd(client, "x", listener);
    close(listener);
    await_collection(client);
}

CASE(a_long_chain_is_dropped) {
    struct rlimit files;
    MUST(getrlimit(RLIMIT_NOFILE, &files));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}));
    struct pair witness = unix_pair(SOCK_STREAM);
    int last = witness.server;
    for (rlim_t i = 0; i < 2000 && i < files.rlim_max / 2; i++) {
        struct pair link = unix_pair(SOCK_DGRAM);
        send_fd(link.client, "x", last);
        close(last), close(link.client);
        last = link.server;
    }
    SHOW(ready(witness.client));
    close(last);
    await_collection(witness.client);
}

static ssize_t send_urgent_fd(int fd, int passed) {
    needs_linux(6, 16);
    ssize_t count = send_control_with(MSG_OOB | MSG_DONTWAIT, fd, "!", SCM_RIGHTS, &passed, sizeof passed);
    if (count == -1 && errno != EAGAIN) skip("Unix sockets have no urgent data here");
    return count;
}

CASE(with_an_urgent_byte_that_is_read_apart) {
    struct pair pair = unix_pair(SOCK_STREAM);
    int ends[2];
    MUST(pipe2(ends, O_NONBLOCK));
    MUST(send_urgent_fd(pair.client, ends[1]));
    close(ends[1]);
    SHOW(recv(pair.server, bytes, 1, MSG_OOB));
    SHOW(recv(pair.server, bytes, 1, MSG_DONTWAIT));
    SHOW(ready(pair.server) & POLLIN);
    SHOW(read(ends[0], bytes, 1));
}

CASE(a_read_that_drops_them_makes_room_before_it_waits) {
    struct pair pair = unix_pair(SOCK_STREAM);
    MUST(set_option(pair.client, SOL_SOCKET, SO_SNDBUF, 1));
    for (int left = 100; left > 0 && send_urgent_fd(pair.client, 0) == 1; left--)
        CHECK(recv(pair.server, bytes, 1, MSG_OOB) == 1);
    pid_t writer = CHILD(put(pair.client, "x"));
    sleep_ms(50);
    show_received(pair.server, 1, 0);
    SHOW(reap(writer));
}
