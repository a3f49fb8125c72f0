// Sockets on the link that several domains hold, and domains that come and go.
// case: outside root needs=ip needs=ethtool option=--nic=near0 option=--isolation=domains
#include "link.h"

#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

// With so many workers, the first domain stops polling the idle ones.
enum { WORKERS = 12, CLIENTS = 200, BULK = 1 << 20 };

static void expect_byte(int socket, char wanted) {
    char byte;
    CHECK(read(socket, &byte, 1) == 1 && byte == wanted);
}

static void put(int socket, char byte) { CHECK(write(socket, &byte, 1) == 1); }

// Echoes one byte for each client, until that is a full stop.
static void work(int listener) {
    MUST(setuid(NOBODY));
    for (char byte = 0; byte != '.';) {
        int peer = MUST(accept(listener, NULL, NULL));
        CHECK(read(peer, &byte, 1) == 1);
        put(peer, byte), close(peer);
    }
}

// The master never accepts. Its first workers end while clients wait, and the next get those.
HELPER(generations) {
    int listener = listening("::", PORT);
    meet();
    for (int generation = 0; generation < 2; generation++) {
        pid_t workers[WORKERS];
        for (int i = 0; i < WORKERS; i++) workers[i] = CHILD(work(listener));
        for (int i = 0; i < WORKERS; i++) CHECK(reap(workers[i]) == 0);
    }
    SHOW(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0));
    check_bypassed();
    // The port is free as soon as its last holder has closed it.
    close(listener), close(listening("::", PORT));
}

static void far_generations(void) {
    meet();
    int peers[CLIENTS];
    char bytes[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        bytes[i] = i % (CLIENTS / 2) < CLIENTS / 2 - WORKERS ? 'x' : '.';
        put(peers[i] = dial(i % 2 ? NEAR6 : NEAR, PORT), bytes[i]);
        // Clients of the two families may pass each other, but not the last ones.
        for (int j = 0; j <= i && (i % (CLIENTS / 2) == CLIENTS / 2 - WORKERS - 1 || i == CLIENTS - 1); j++) {
            if (peers[j] != -1) expect_byte(peers[j], bytes[j]), close(peers[j]), peers[j] = -1;
        }
    }
}

CASE(workers_share_a_listener_through_a_reload) { across("true", "generations", far_generations); }

HELPER(killed) {
    int listener = listening(NEAR, PORT);
    meet();
    show_end(CHILD(MUST(setuid(NOBODY)); send_pattern(MUST(accept(listener, NULL, NULL)), BULK); raise(SIGKILL)));
    CHECK(reap(CHILD(work(listener))) == 0);
    check_bypassed();
}

static void far_killed(void) {
    meet();
    int first = dial(NEAR, PORT), second = dial(NEAR, PORT);
    CHECK(check_pattern(first) == BULK);
    put(second, '.'), expect_byte(second, '.');
}

CASE(a_killed_workers_bytes_arrive) { across("true", "killed", far_killed); }

static void take_turn(int peer) {
    char text[4] = "";
    int count;
    SHOW(wait_for(peer, POLLIN)), SHOW(recv(peer, text, 1, MSG_PEEK));
    SHOW(read(peer, text, 2)), puts(text);
    SHOW((ioctl(peer, FIONREAD, &count), count));
    CHECK(write(peer, text, 2) == 2);
}

// Three domains read and write one connection by turns. The second has it alone before it makes the third.
HELPER(turns) {
    int listener = listening(NEAR, PORT), alone[2];
    MUST(pipe(alone));
    meet();
    int peer = MUST(accept(listener, NULL, NULL));
    take_turn(peer);
    CHECK(reap(CHILD(MUST(setuid(NOBODY)); take_turn(peer))) == 0);
    take_turn(peer);
    pid_t second = CHILD(
        MUST(setuid(NOBODY)); MUST(prctl(PR_SET_DUMPABLE, 1)); expect_byte(alone[0], 'x'); take_turn(peer);
        CHECK(reap(CHILD(MUST(prctl(PR_SET_DUMPABLE, 0)); take_turn(peer))) == 0);
        take_turn(peer); meet(); trade(peer, BULK));
    close(peer), put(alone[1], 'x');
    CHECK(reap(second) == 0);
}

static void far_turns(void) {
    char text[12];
    meet();
    int peer = dial(NEAR, PORT);
    CHECK(write(peer, "aabbccddeeff", 12) == 12 && recv(peer, text, 12, MSG_WAITALL) == 12);
    CHECK(memcmp(text, "aabbccddeeff", 12) == 0);
    meet(), trade(peer, BULK);
}

CASE(a_connection_by_turns, bypass) { across("true", "turns", far_turns); }

static void echo_datagram(int server) {
    char text[8] = "";
    address from;
    int count;
    SHOW(wait_for(server, POLLIN)), SHOW((ioctl(server, FIONREAD, &count), count));
    ssize_t size = MUST(recvfrom(server, text, sizeof text, 0, &from.any, &(socklen_t){sizeof from}));
    puts(text);
    MUST(sendto(server, text, size, 0, &from.any, sizeof from));
}

// Datagrams that wait are for whichever holder reads next. The last holder gets more than are sent ahead at once.
HELPER(datagrams) {
    int server = bound(SOCK_DGRAM, "0.0.0.0", 53);
    char byte;
    meet(), meet();
    echo_datagram(server);
    CHECK(reap(CHILD(MUST(setuid(NOBODY)); echo_datagram(server))) == 0);
    echo_datagram(server);
    MUST(setuid(NOBODY));
    echo_datagram(server);
    meet(), meet();
    for (int i = 0; i < 150; i++) expect_byte(server, i);
    SHOW(recv(server, &byte, 1, MSG_DONTWAIT));
    check_bypassed();
}

static void far_datagrams(void) {
    address to = at(NEAR, 53);
    int client = MUST(socket(AF_INET, SOCK_DGRAM, 0));
    MUST(connect(client, &to.any, sizeof to));
    meet();
    put(client, 'a'), meet(), expect_byte(client, 'a');
    for (char byte = 'b'; byte <= 'd'; byte++) put(client, byte);
    for (char byte = 'b'; byte <= 'd'; byte++) expect_byte(client, byte);
    meet();
    for (int i = 0; i < 150; i++) put(client, i);
    meet();
}

CASE(a_udp_socket_by_turns) { across("true", "datagrams", far_datagrams); }

HELPER(ports) {
    MUST(setuid(NOBODY));
    address low = at(NEAR, 80), own = at(NEAR, PORT);
    SHOW(bind(MUST(socket(AF_INET, SOCK_STREAM, 0)), &low.any, sizeof low));
    for (int i = 0; i < 100; i++) {
        int socket_ = MUST(socket(AF_INET, i % 2 ? SOCK_DGRAM : SOCK_STREAM, 0));
        MUST(bind(socket_, &own.any, sizeof own));
        CHECK(i % 2 || listen(socket_, 1) == 0);
        MUST(i % 4 < 2 ? close(socket_) : close_range(socket_, socket_, 0));
    }
    int listener = listening(NEAR, PORT);
    SHOW(shutdown(listener, SHUT_RD)), SHOW(accept(listener, NULL, NULL));
    meet(), meet();
}

static void far_ports(void) {
    address closed = at(NEAR, PORT);
    meet();
    FAILS(connect(MUST(socket(AF_INET, SOCK_STREAM, 0)), &closed.any, sizeof closed), ECONNREFUSED);
    meet();
}

CASE(ports_are_free_once_closed) { across("true", "ports", far_ports); }

// An edge-triggered writer that fills its buffer again and again, with writes far larger than that.
HELPER(edges) {
    static unsigned char bytes[8 * BULK];
    MUST(setuid(NOBODY));
    meet();
    int peer = dial(FAR, PORT), set = MUST(epoll_create1(0));
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = pattern(i);
    MUST(fcntl(peer, F_SETFL, O_NONBLOCK));
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, peer, &(struct epoll_event){.events = EPOLLOUT | EPOLLET}));
    for (size_t done = 0; done < sizeof bytes;) {
        CHECK(epoll_wait(set, &(struct epoll_event){0}, 1, -1) == 1);
        ssize_t count = write(peer, bytes + done, sizeof bytes - done);
        CHECK(count > 0 || errno == EAGAIN);
        done += count > 0 ? count : 0;
    }
    check_bypassed();
}

static void far_edges(void) {
    int listener = listening(FAR, PORT);
    meet();
    CHECK(check_pattern(MUST(accept(listener, NULL, NULL))) == 8 * BULK);
}

CASE(a_short_write_is_followed_by_an_edge) { across("true", "edges", far_edges); }
