// TCP between a pod that bypasses the kernel and Linux.
// case: outside root needs=ip needs=ethtool needs=nft option=--nic=near0
#include "link.h"
#include "sockets/stamps.h"

#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>

enum { BULK = 3 << 20, MANY = 300 };

HELPER(both_ways) {
    int listener = listening("::", PORT);
    meet();
    for (int i = 0; i < 4; i++) {
        int peer = i < 2 ? MUST(accept(listener, NULL, NULL)) : dial(i == 2 ? FAR : FAR6, PORT);
        show_ends(peer);
        trade(peer, BULK);
    }
}

static void far_both_ways(void) {
    int listener = listening("::", PORT);
    meet();
    for (int i = 0; i < 4; i++) trade(i < 2 ? dial(i ? NEAR6 : NEAR, PORT) : MUST(accept(listener, NULL, NULL)), BULK);
}

CASE(accept_and_connect_in_both_families, bypass) { across("true", "both_ways", far_both_ways); }
CASE(with_loss, bypass) { across(SPOIL("lose 2"), "both_ways", far_both_ways); }

HELPER(through_router) {
    meet();
    trade(dial("198.51.100.2", PORT), BULK);
}

static void far_beyond(void) {
    MUST(setns(MUST(open("/run/netns/beyond", O_RDONLY)), CLONE_NEWNET));
    int listener = listening("0.0.0.0", PORT);
    meet();
    trade(MUST(accept(listener, NULL, NULL)), BULK);
}

CASE(through_a_router_with_a_smaller_mtu, bypass) { across(SPOIL("route_beyond"), "through_router", far_beyond); }

// Echoes a byte on each of many connections, half of which it opens itself, with one edge-triggered epoll set.
HELPER(many) {
    int listener = listening("0.0.0.0", PORT), set = MUST(epoll_create1(0)), ended = 0;
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN, {.fd = listener}}));
    meet();
    for (int i = 0; i < MANY; i++) {
        int peer = dial(FAR, PORT);
        MUST(epoll_ctl(set, EPOLL_CTL_ADD, peer, &(struct epoll_event){EPOLLIN | EPOLLET, {.fd = peer}}));
    }
    for (struct epoll_event event; ended < 2 * MANY;) {
        char byte;
        CHECK(epoll_wait(set, &event, 1, -1) == 1);
        if (event.data.fd == listener) {
            int peer = MUST(accept(listener, NULL, NULL));
            MUST(epoll_ctl(set, EPOLL_CTL_ADD, peer, &(struct epoll_event){EPOLLIN | EPOLLET, {.fd = peer}}));
        } else {
            CHECK(read(event.data.fd, &byte, 1) == 1 && write(event.data.fd, &byte, 1) == 1);
            ended += close(event.data.fd) == 0;
        }
    }
    SHOW(ended);
}

static void far_many(void) {
    int listener = listening("0.0.0.0", PORT), peers[2 * MANY];
    meet();
    for (int i = 0; i < 2 * MANY; i++) peers[i] = i < MANY ? MUST(accept(listener, NULL, NULL)) : dial(NEAR, PORT);
    for (int i = 0; i < 2 * MANY; i++) send_pattern(peers[i], 1);
    for (int i = 0; i < 2 * MANY; i++) CHECK(check_pattern(peers[i]) == 1 && close(peers[i]) == 0);
}

CASE(many_connections_on_four_queues, bypass) { across(SPOIL("four_queues"), "many", far_many); }

HELPER(calls) {
    int listener = listening(NEAR, PORT), count;
    char bytes[16];
    meet();
    int peer = MUST(accept(listener, NULL, NULL));
    SHOW(recv(peer, bytes, 1, MSG_DONTWAIT));
    MUST(setsockopt(peer, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 10000}, sizeof(struct timeval)));
    SHOW(recv(peer, bytes, 1, 0));
    MUST(setsockopt(peer, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0}, sizeof(struct timeval)));
    SHOW(write(peer, BAD_POINTER, 4));
    meet();
    SHOW(recv(peer, bytes, 6, MSG_PEEK | MSG_WAITALL));
    SHOW((ioctl(peer, FIONREAD, &count), count));
    SHOW(read(peer, BAD_POINTER, 4));
    SHOW(recv(peer, bytes, 2, MSG_TRUNC));
    printf("%.*s\n", (int)MUST(read(peer, bytes, sizeof bytes)), bytes);
    struct tcp_info info;
    MUST(getsockopt(peer, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    SHOW(info.tcpi_state);
    SHOW(info.tcpi_snd_mss);

    int file = MUST(open("file", O_RDWR | O_CREAT, 0600));
    send_pattern(file, BULK);
    for (off_t offset = 0; offset < BULK;) MUST(sendfile(peer, file, &offset, BULK));
    SHOW(shutdown(peer, SHUT_WR));
    SHOW(send(peer, "x", 1, MSG_NOSIGNAL));
    SHOW(wait_for(peer, POLLIN));
    SHOW(read(peer, bytes, 1));
}

static void far_calls(void) {
    meet();
    int peer = dial(NEAR, PORT);
    meet();
    CHECK(write(peer, "abc", 3) == 3 && write(peer, "def", 3) == 3 && check_pattern(peer) == BULK);
    close(peer);
}

CASE(calls_on_a_connection, bypass) { across("true", "calls", far_calls); }

// What a level-triggered entry reports now, or at least `awaited` in the end. It is renewed, as event loops do.
static int reported(int set, int peer, unsigned awaited) {
    for (struct epoll_event event;; sleep_ms(1)) {
        MUST(epoll_ctl(set, EPOLL_CTL_MOD, peer, &(struct epoll_event){.events = EPOLLIN | EPOLLOUT | EPOLLRDHUP}));
        unsigned events = MUST(epoll_wait(set, &event, 1, 0)) ? event.events : 0;
        if ((events & awaited) == awaited) return events;
    }
}

HELPER(readiness) {
    static char bytes[1 << 16];
    int listener = listening(NEAR, PORT), set = MUST(epoll_create1(0));
    meet();
    for (int ending = 0; ending < 3; ending++) {
        int peer = MUST(accept4(listener, NULL, NULL, SOCK_NONBLOCK));
        MUST(epoll_ctl(set, EPOLL_CTL_ADD, peer, &(struct epoll_event){0}));
        SHOW(reported(set, peer, 0));
        meet();
        SHOW(reported(set, peer, EPOLLIN));
        for (int least = 4; least > 0; least -= 3) {
            MUST(setsockopt(peer, SOL_SOCKET, SO_RCVLOWAT, &least, sizeof least));
            SHOW(reported(set, peer, 0));
        }
        for (int part = 0; part < 2; part++) SHOW(read(peer, bytes, 2)), SHOW(reported(set, peer, 0));
        if (ending == 0) SHOW(shutdown(peer, SHUT_RD)), SHOW(reported(set, peer, 0));
        // A late acknowledgement may make more room.
        while (ending == 1 && reported(set, peer, 0)) {
            while (write(peer, bytes, sizeof bytes) > 0) {}
            sleep_ms(5);
        }
        meet();
        SHOW(reported(set, peer, ending == 1 ? EPOLLERR : EPOLLRDHUP));
        SHOW(read(peer, bytes, 1)), SHOW(reported(set, peer, 0));
        close(peer);
    }
}

static void far_readiness(void) {
    meet();
    for (int ending = 0; ending < 3; ending++) {
        int peer = dial(NEAR, PORT);
        meet();
        CHECK(write(peer, "abc", 3) == 3);
        meet();
        close(peer);
    }
}

CASE(epoll_follows_each_change, bypass) { across("true", "readiness", far_readiness); }

// Prints the addresses, the state and the queues that a table in /proc has for a socket.
static void show_listed(const char *path, int socket) {
    struct stat status;
    MUST(fstat(socket, &status));
    FILE *table = fopen(path, "r");
    for (char line[256], own[48], peer[48], state[3], queues[18]; fgets(line, sizeof line, table);) {
        unsigned long inode;
        if (sscanf(line, "%*s %47s %47[^:]:%*s %2s %17s %*s %*s %*s %*s %lu", own, peer, state, queues, &inode) != 5) continue;
        if (inode == status.st_ino) printf("%s: %s %s %s %s\n", path, own, peer, state, queues);
    }
    fclose(table);
}

HELPER(watched) {
    int listener = listening("::", PORT);
    meet();
    for (int family = 0; family < 2; family++) {
        int peer = MUST(accept(listener, NULL, NULL));
        ask_for_stamps(peer, SO_TIMESTAMPNS, 1);
        long before = time_of_day_us(), time = 0;
        meet(), wait_for(peer, POLLIN);
        long after = time_of_day_us();
        show_listed("/proc/net/tcp", peer), show_listed("/proc/net/tcp6", peer), sleep_ms(100);
        SHOW(receive_stamp(peer, 2, MSG_PEEK, &time)), SHOW(receive_stamp(peer, 9, 0, &time));
        SHOW(before <= time && time <= after + 50000);
        meet(), SHOW(check_pattern(peer)), close(peer);
    }
}

static void far_watched(void) {
    meet();
    for (int family = 0; family < 2; family++) {
        int peer = dial(family ? NEAR6 : NEAR, PORT);
        meet();
        CHECK(write(peer, "abc", 3) == 3);
        meet(), close(peer);
    }
}

CASE(listed_in_proc_and_stamped, bypass) { across("true", "watched", far_watched); }

HELPER(deferring) {
    int listener = listening(NEAR, PORT);
    MUST(setsockopt(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){1}, sizeof(int)));
    MUST(setsockopt(listener, IPPROTO_TCP, TCP_CONGESTION, "cubic", 5));
    // Only root may choose any congestion control.
    if (getenv("MOVES")) MUST(setuid(NOBODY));
    meet(), meet();
    SHOW(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0));
    meet();
    // The client that spoke comes first, though it connected later.
    for (int turn = 0; turn < 2; turn++) {
        char name[16] = "";
        int peer = MUST(accept(listener, NULL, NULL));
        SHOW(recv(peer, name, 1, MSG_DONTWAIT));
        FAILS(setsockopt(peer, IPPROTO_TCP, TCP_CONGESTION, "unheard-of", 10), ENOENT);
        MUST(getsockopt(peer, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name}));
        puts(name);
    }
    meet();
}

static void far_deferring(void) {
    meet();
    int mute = dial(NEAR, PORT), speaker = dial(NEAR, PORT);
    meet(), meet();
    CHECK(write(speaker, "x", 1) == 1);
    meet();
    CHECK(check_pattern(mute) == 0 && check_pattern(speaker) == 0);
    close(mute), close(speaker);
}

CASE(deferred_accept, bypass) { across("true", "deferring", far_deferring); }

// Reno is in every kernel and not in Sinter's TCP, so these listeners' clients must come through the kernel.
HELPER(reno) {
    int before = bound(SOCK_STREAM, NEAR, PORT), after = listening(NEAR, PORT + 1);
    MUST(setsockopt(before, IPPROTO_TCP, TCP_CONGESTION, "reno", 4)), MUST(listen(before, 1));
    MUST(setsockopt(after, IPPROTO_TCP, TCP_CONGESTION, "reno", 4));
    meet();
    for (int turn = 0; turn < 2; turn++) {
        char name[16] = "";
        int peer = MUST(accept(turn ? after : before, NULL, NULL));
        MUST(getsockopt(peer, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name}));
        puts(name);
    }
    meet();
}

static void far_reno(void) { meet(), dial(NEAR, PORT), dial(NEAR, PORT + 1), meet(); }

CASE(another_congestion_control, notices) { across("true", "reno", far_reno); }

HELPER(endings) {
    int listener = listening(NEAR, PORT), error, refused = MUST(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
    address closed = at(FAR, 9);
    char byte;
    SHOW(connect(MUST(socket(AF_INET, SOCK_STREAM, 0)), &closed.any, sizeof closed));
    SHOW(connect(refused, &closed.any, sizeof closed));
    SHOW(wait_for(refused, POLLOUT));
    SHOW((getsockopt(refused, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}), error));
    meet();

    int reset = MUST(accept(listener, NULL, NULL));
    SHOW(wait_for(reset, POLLIN));
    SHOW(read(reset, &byte, 1));
    SHOW(send(reset, "x", 1, MSG_NOSIGNAL));

    int aborted = MUST(accept(listener, NULL, NULL));
    MUST(setsockopt(aborted, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    CHECK(read(aborted, &byte, 1) == 1);
    close(aborted);

    // The connection outlives its listener, and its last data outlives the program.
    int last = MUST(accept(listener, NULL, NULL));
    close(listener);
    meet();
    meet();
    send_pattern(last, BULK);
}

static void far_endings(void) {
    meet();
    int reset = dial(NEAR, PORT);
    MUST(setsockopt(reset, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    close(reset);
    int aborted = dial(NEAR, PORT), last = dial(NEAR, PORT);
    FAILS((send_pattern(aborted, 1), read(aborted, &(char){0}, 1)), ECONNRESET);
    meet();
    address gone = at(NEAR, PORT);
    FAILS(connect(MUST(socket(AF_INET, SOCK_STREAM, 0)), &gone.any, sizeof gone), ECONNREFUSED);
    meet();
    CHECK(check_pattern(last) == BULK);
}

CASE(refusals_resets_and_exit) { across("true", "endings", far_endings); }

HELPER(three_kinds) {
    int listener = listening("0.0.0.0", PORT);
    meet();
    close(dial("127.0.0.1", PORT));
    meet();
    for (int i = 0; i < 3; i++) CHECK(check_pattern(MUST(accept(listener, NULL, NULL))) == 0);
    puts("accepted three");
}

static void far_three_kinds(void) {
    meet();
    close(dial(NEAR, PORT));
    MUST(setns(MUST(open("/proc/1/ns/net", O_RDONLY)), CLONE_NEWNET));
    close(dial(NEAR, PORT));
    meet();
}

CASE(one_listener_takes_local_host_and_remote_clients) { across("true", "three_kinds", far_three_kinds); }

HELPER(datagrams) {
    int server = bound(SOCK_DGRAM, "::", PORT), client = MUST(socket(AF_INET, SOCK_DGRAM, 0));
    static char bytes[9000];
    meet();
    for (int i = 0; i < 4; i++) {
        address from;
        ssize_t size = SHOW(recvfrom(server, bytes, sizeof bytes, 0, &from.any, &(socklen_t){sizeof from}));
        show_ip("from", &from);
        SHOW(sendto(server, bytes, size, 0, &from.any, sizeof from));
    }
    address closed = at(FAR, 9);
    MUST(connect(client, &closed.any, sizeof closed));
    SHOW(write(client, "x", 1));
    SHOW(read(client, bytes, 1));
}

static void far_datagrams(void) {
    static char sent[8000], received[9000];
    meet();
    for (int i = 0; i < 4; i++) {
        address to = at(i % 2 ? NEAR6 : NEAR, PORT);
        ssize_t size = i < 2 ? 100 : (ssize_t)sizeof sent;
        int client = MUST(socket(to.any.sa_family, SOCK_DGRAM, 0));
        memset(sent, i, sizeof sent);
        MUST(connect(client, &to.any, sizeof to));
        CHECK(write(client, sent, size) == size && read(client, received, sizeof received) == size);
        CHECK(memcmp(sent, received, size) == 0);
    }
}

CASE(udp) { across("true", "datagrams", far_datagrams); }

// The same in a domain that does not have the link itself.
CASE(proxied_accept_and_connect_in_both_families, bypass, option=--isolation=domains) { as_nobody(case_accept_and_connect_in_both_families); }
CASE(proxied_with_loss, bypass, option=--isolation=domains) { as_nobody(case_with_loss); }
CASE(proxied_through_a_router_with_a_smaller_mtu, bypass, option=--isolation=domains) { as_nobody(case_through_a_router_with_a_smaller_mtu); }
CASE(proxied_many_connections_on_four_queues, bypass, option=--isolation=domains) { as_nobody(case_many_connections_on_four_queues); }
CASE(proxied_calls_on_a_connection, bypass, option=--isolation=domains) { as_nobody(case_calls_on_a_connection); }
CASE(proxied_epoll_follows_each_change, bypass, option=--isolation=domains) { as_nobody(case_epoll_follows_each_change); }
CASE(proxied_listed_in_proc_and_stamped, bypass, option=--isolation=domains) { as_nobody(case_listed_in_proc_and_stamped); }
CASE(proxied_deferred_accept, bypass, option=--isolation=domains) { setenv("MOVES", "", 1), case_deferred_accept(); }
CASE(proxied_another_congestion_control, notices, option=--isolation=domains) { as_nobody(case_another_congestion_control); }
CASE(proxied_refusals_resets_and_exit, option=--isolation=domains) { as_nobody(case_refusals_resets_and_exit); }
CASE(proxied_one_listener_takes_local_host_and_remote_clients, option=--isolation=domains) { as_nobody(case_one_listener_takes_local_host_and_remote_clients); }
CASE(proxied_udp, option=--isolation=domains) { as_nobody(case_udp); }
