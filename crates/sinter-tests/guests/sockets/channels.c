// Connections between two pods, whose bytes go through shared memory.
// case: outside
#include "channels.h"

enum { STREAM_BYTES = 6 << 20 };

static void *write_stream(void *fd) {
    unsigned seed = 1;
    for (long offset = 0; offset < STREAM_BYTES;) {
        long count = 1 + rand_r(&seed) % (2 << rand_r(&seed) % 19);
        write_run((long)fd, &offset, count < STREAM_BYTES - offset ? count : STREAM_BYTES - offset);
    }
    return NULL;
}

static void exchange_streams(int fd) {
    pthread_t writer = start_thread(write_stream, (void *)(long)fd);
    unsigned seed = 2;
    for (long offset = 0; offset < STREAM_BYTES;) {
        long room = 1 + rand_r(&seed) % (2 << rand_r(&seed) % 18), style = rand_r(&seed) % 8;
        if (style == 0) await(fd, POLLIN), CHECK(count_of(fd, FIONREAD) > 0);
        if (style == 1 && room <= STREAM_BYTES - offset) CHECK(read_run(fd, &offset, room, MSG_WAITALL) == room);
        else CHECK(read_run(fd, &offset, room, style == 2 ? MSG_PEEK : style == 0 ? MSG_DONTWAIT : 0) > 0);
    }
    join_thread(writer);
    pause_here();
}

HELPER(stream_server) { exchange_streams(MUST(accept(listen_and_tell(), NULL, NULL))); }
HELPER(stream_client) { exchange_streams(connected(SOCK_STREAM, address())); }

static void finish_streams(struct pod server, struct pod client) {
    hear(server.control), hear(client.control);
    expect_channel();
    tell(server.control), tell(client.control);
    end_both(server, client);
}

CASE(streams_are_whole_across_the_switch, timeout=120) { each_family("stream_server", "stream_client", finish_streams); }

// The server reads only after the client's pod has gone.
HELPER(late_reader) {
    int fd = serve();
    pause_here();
    await(fd, POLLRDHUP);
    SHOW(count_of(fd, FIONREAD));
    SHOW(read_to_end(fd, 0));
}

HELPER(writer) {
    int fd = call();
    write_run(fd, &(long){0}, 50000);
    pause_here();
}

static void end_client_first(struct pod server, struct pod client) {
    hear(server.control), hear(client.control);
    expect_channel();
    if (getenv("KILLS")) kill(client.pid, SIGKILL);
    else tell(client.control);
    show_end(client.pid);
    tell(server.control);
    show_end(server.pid);
}

CASE(bytes_outlive_their_writer) { each_family("late_reader", "writer", end_client_first); }

CASE(bytes_outlive_a_killed_writer) {
    setenv("KILLS", "", 1);
    each_family("late_reader", "writer", end_client_first);
}

HELPER(unheard_writer) {
    int fd = serve();
    put(fd, "unread");
    pause_here();
    await(fd, POLLRDHUP);
    SHOW(ready(fd) & (POLLIN | POLLERR | POLLHUP));
    SHOW(read_run(fd, &(long){0}, 50000, MSG_WAITALL));
    show_received(fd, 9, 0);
    show_received(fd, 9, 0);
    SHOW(send(fd, "x", 1, MSG_NOSIGNAL));
}

CASE(a_close_with_unread_bytes_resets) { each_family("unheard_writer", "writer", end_client_first); }

CASE(a_death_with_unread_bytes_resets) {
    setenv("KILLS", "", 1);
    each_family("unheard_writer", "writer", end_client_first);
}

HELPER(blocked_writer) {
    int fd = serve();
    fill(fd, 10000);
    SHOW(ready(fd) & POLLOUT);
    tell(CONTROL);
    while (send(fd, bytes, 10000, MSG_NOSIGNAL) > 0) {}
    CHECK(errno == EPIPE || errno == ECONNRESET);
    hear(CONTROL);
}

CASE(a_death_wakes_a_blocked_writer) {
    setenv("KILLS", "", 1);
    each_family("blocked_writer", "writer", end_client_first);
}

// The server reads a little, and passes its end out with the rest unread.
HELPER(passer) {
    int fd = serve();
    pause_here();
    CHECK(read_run(fd, &(long){0}, 1000, MSG_WAITALL) == 1000);
    write_run(fd, &(long){0}, 30000);
    send_fd(CONTROL, "f", fd);
    close(fd);
    hear(CONTROL);
}

HELPER(steady_writer) {
    int fd = call();
    long offset = 0;
    write_run(fd, &offset, 50000);
    pause_here();
    write_run(fd, &offset, 20000);
    MUST(shutdown(fd, SHUT_WR));
    SHOW(read_to_end(fd, 0));
}

static void take_over(struct pod server, struct pod client) {
    hear(server.control), hear(client.control);
    expect_channel();
    tell(server.control);
    int fd = show_message(server.control, 1, 64, MSG_CMSG_CLOEXEC);
    tell(server.control);
    show_end(server.pid);
    SHOW(option(fd, SOL_SOCKET, SO_DOMAIN));
    tell(client.control);
    SHOW(read_to_end(fd, 1000));
    write_run(fd, &(long){30000}, 5000);
    close(fd);
    show_end(client.pid);
}

CASE(a_passed_socket_takes_its_bytes_along) { each_family("passer", "steady_writer", take_over); }

static void take_over_late(struct pod server, struct pod client) {
    hear(server.control), hear(client.control);
    expect_channel();
    tell(client.control);
    show_end(client.pid);
    tell(server.control);
    int fd = show_message(server.control, 1, 64, MSG_CMSG_CLOEXEC);
    SHOW(read_to_end(fd, 0));
    close(fd);
    tell(server.control);
    show_end(server.pid);
}

HELPER(late_passer) {
    int fd = serve();
    pause_here();
    send_fd(CONTROL, "f", fd);
    close(fd);
    hear(CONTROL);
}

CASE(a_passed_socket_has_a_gone_writers_bytes) { each_family("late_passer", "writer", take_over_late); }

HELPER(special_reader) {
    int fd = serve();
    pause_here();
    if (is_unix()) {
        show_received(fd, 3, MSG_PEEK);
        SHOW(show_message(fd, 99, 64, 0) >= 0);
    } else {
        await(fd, POLLPRI);
        SHOW(count_of(fd, SIOCATMARK));
        show_received(fd, 99, 0);
        SHOW(count_of(fd, SIOCATMARK));
        show_received(fd, 1, MSG_OOB);
    }
    show_received(fd, 99, MSG_WAITALL);
}

HELPER(special_writer) {
    int fd = call();
    put(fd, "before");
    if (is_unix()) send_fd(fd, "with", 0);
    else MUST(send(fd, "!", 1, MSG_OOB));
    put(fd, "after");
    pause_here();
}

CASE(descriptors_and_urgent_data_keep_their_place) { each_family("special_reader", "special_writer", end_client_first); }

// Each byte is written before the outsider says so, so an exact `epoll_wait` never has to wait for it.
HELPER(poller) {
    int fd = serve(), set = MUST(epoll_create1(0));
    struct epoll_event event = {EPOLLIN | EPOLLET, {0}};
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    for (int i = 0; i < 200; i++) {
        CHECK(epoll_wait(set, &event, 1, 0) == 0);
        pause_here();
        CHECK(epoll_wait(set, &event, 1, 0) == 1);
        hear(fd);
    }
}

HELPER(prompter) {
    int fd = call();
    MUST(is_unix() ? 0 : set_option(fd, SOL_TCP, TCP_NODELAY, 1));
    for (int i = 0; i < 200; i++) pause_here(), tell(fd);
    pause_here();
}

static void prompt(struct pod server, struct pod client) {
    hear(client.control);
    for (int i = 0; i < 200; i++) {
        hear(server.control);
        if (i == 0) expect_channel();
        tell(client.control), hear(client.control), tell(server.control);
    }
    show_end(server.pid);
    tell(client.control);
    show_end(client.pid);
}

CASE(epoll_is_exact) { each_family("poller", "prompter", prompt); }

HELPER(sink) {
    int fd = serve();
    for (long offset = 0; offset < 400000;) read_run(fd, &offset, 200000, MSG_WAITALL), tell(fd);
    hear(CONTROL);
}

HELPER(burster) {
    int fd = call();
    for (long offset = 0; offset < 400000;) write_run(fd, &offset, 200000), hear(fd), pause_here();
}

static void await_trims(struct pod server, struct pod client) {
    for (int burst = 0, file; burst < 2; burst++) {
        hear(client.control);
        CHECK(open_channels(&file, 1) == 1);
        while (bytes_held_by(file) > 3 * 4096) sleep_ms(50);
        close(file);
        tell(client.control);
    }
    tell(server.control);
    CHECK(reap(server.pid) == 0 && reap(client.pid) == 0);
}

CASE(an_idle_channel_keeps_three_pages, sinter-only, root) { each_family("sink", "burster", await_trims); }

// It makes no call between the peer's death and its write, so its monitor has had no occasion to hear of that.
HELPER(unsuspecting_writer) {
    volatile char *flag = mmap(NULL, 1, PROT_READ, MAP_SHARED, MUST(open("flag", O_RDONLY)), 0);
    int fd = call();
    tell(CONTROL);
    while (!*flag) {}
    SHOW(send(fd, "x", 1, MSG_NOSIGNAL));
}

HELPER(idle_server) { serve(), pause_here(); }

CASE(a_unix_write_fails_once_the_peer_is_dead, notices) {
    setenv("FAMILY", "unix", 1);
    int flag = MUST(open("flag", O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    MUST(ftruncate(flag, 1));
    struct pod server = start("idle_server");
    hear(server.control);
    pid_t holder = server.pid;
    if (is_under_sinter()) CHECK(list_spaces(&holder, 1) == 1);
    int end = MUST(syscall(SYS_pidfd_open, holder, 0));
    struct pod client = start("unsuspecting_writer");
    hear(server.control), hear(client.control);
    expect_channel();
    kill(holder, SIGKILL);
    await(end, POLLIN);
    put(flag, "!");
    show_end(client.pid);
}

// Each child is a space of its own, so the server has more links than it keeps polling.
enum { CHILDREN = 12 };

HELPER(crowded_poller) {
    int listener = listen_and_tell(), set = MUST(epoll_create1(0));
    struct epoll_event event;
    for (int i = 0; i < CHILDREN; i++) {
        int fd = warmed(MUST(accept(listener, NULL, NULL)), true);
        MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
    }
    for (int i = 0; i < 2 * CHILDREN; i++) {
        for (int j = 0; j < 300; j++) CHECK(epoll_wait(set, &event, 1, 0) == 0);
        pause_here();
        CHECK(epoll_wait(set, &event, 1, 0) == 1);
        hear(event.data.fd);
    }
    pause_here();
}

HELPER(crowd) {
    struct pair pairs[CHILDREN];
    pid_t children[CHILDREN];
    for (int i = 0; i < CHILDREN; i++) {
        pairs[i] = unix_pair(SOCK_STREAM);
        children[i] = CHILD(int fd = call(); MUST(set_option(fd, SOL_TCP, TCP_NODELAY, 1));
                            for (;;) tell(pairs[i].server), hear(pairs[i].server), tell(fd));
        hear(pairs[i].client);
    }
    for (int i = 0; i < 2 * CHILDREN; i++) pause_here(), tell(pairs[i % CHILDREN].client), hear(pairs[i % CHILDREN].client);
    pause_here();
    for (int i = 0; i < CHILDREN; i++) kill(children[i], SIGKILL), reap(children[i]);
}

CASE(epoll_is_exact_with_many_peers) {
    setenv("FAMILY", "tcp", 1);
    struct pod server = start("crowded_poller");
    hear(server.control);
    struct pod client = start("crowd");
    hear(client.control);
    for (int i = 0; i < 2 * CHILDREN; i++) hear(server.control), tell(client.control), hear(client.control), tell(server.control);
    hear(server.control);
    expect_channel();
    tell(server.control), tell(client.control);
    end_both(server, client);
}
