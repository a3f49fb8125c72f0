// The ports of local connections are the kernel's to hand out.
// case: root
#include "sockets.h"

enum { FIRST = 40000 };

static void set_setting(const char *name, const char *value) {
    char path[128];
    snprintf(path, sizeof path, "/proc/sys/net/%s", name);
    int fd = MUST(open(path, O_WRONLY));
    put(fd, value), close(fd);
}

static int port_of(int fd) { return ntohs(name_of(fd, getsockname).v4.sin_port); }

static int client_of(int port) { return connected(SOCK_STREAM, inet("127.0.0.1", port)); }

static void reset(int fd) {
    MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    close(fd);
}

CASE(no_port_is_given_twice, bypass) {
    set_setting("ipv4/ip_local_port_range", "40000 40099");
    listening(SOCK_STREAM, inet("127.0.0.1", 2000), 100);
    bool is_taken[100] = {0};
    for (int i = 0; i < 100; i++) {
        int port = port_of(i % 2 ? bound(SOCK_STREAM, inet("127.0.0.1", 0)) : client_of(2000));
        CHECK(port >= FIRST && port < FIRST + 100 && !is_taken[port - FIRST]);
        is_taken[port - FIRST] = true;
    }
    SHOW(bind_to(socket(AF_INET, SOCK_STREAM, 0), inet("127.0.0.1", 0)));
}

CASE(reserved_ports_are_left_alone, bypass) {
    set_setting("ipv4/ip_local_reserved_ports", "32768-50000,50100-60999");
    listening(SOCK_STREAM, inet("127.0.0.1", 2000), 100);
    for (int i = 0; i < 30; i++) CHECK(port_of(client_of(2000)) / 100 == 500);
}

CASE(each_destination_has_the_whole_range) {
    set_setting("ipv4/ip_local_port_range", "40000 40039");
    for (int port = 2000; port < 2003; port++) {
        listening(SOCK_STREAM, inet("127.0.0.1", port), 100);
        int count = 0;
        while (connect_to(MUST(socket(AF_INET, SOCK_STREAM, 0)), inet("127.0.0.1", port)) == 0) count++;
        printf("%d, then %s\n", count, errno_name(errno));
    }
}

CASE(a_closed_connection_frees_its_port, bypass) {
    set_setting("ipv4/ip_local_port_range", "40000 40007");
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 2000), 1);
    for (int i = 0; i < 100; i++) reset(client_of(2000)), close(MUST(accept(listener, NULL, NULL)));
    for (int port = FIRST; port < FIRST + 8; port++) listening(SOCK_STREAM, inet("127.0.0.1", port), 1);
}

CASE(the_next_connection_has_another_port, bypass) {
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 2000), 1), last = 0, repeats = 0;
    for (int i = 0; i < 600; i++) {
        int client = client_of(2000), server = MUST(accept(listener, NULL, NULL));
        repeats += port_of(client) == last, last = port_of(client);
        close(client), close(server);
    }
    CHECK(repeats < 5);
}

CASE(a_connection_keeps_its_listeners_port, bypass) {
    struct pair pair = tcp_pair();
    struct name name = name_of(pair.server, getsockname);
    SHOW(bind_to(socket(AF_INET, SOCK_STREAM, 0), name));
    SHOW(connect_to(socket(AF_INET, SOCK_STREAM, 0), name));
    reset(pair.server);
    SHOW(bind_to(socket(AF_INET, SOCK_STREAM, 0), name));
}

CASE(a_bound_client_keeps_the_port_that_it_was_given, bypass) {
    listening(SOCK_STREAM, inet("127.0.0.1", 2000), 1);
    int client = bound(SOCK_STREAM, inet("127.0.0.1", 0)), port = port_of(client);
    MUST(connect_to(client, inet("127.0.0.1", 2000)));
    SHOW(port_of(client) == port);
    SHOW(bind_to(socket(AF_INET, SOCK_STREAM, 0), inet("127.0.0.1", port)));
}

CASE(a_socket_can_have_its_own_range) {
    enum { LOCAL_PORT_RANGE = 51 };
    listening(SOCK_STREAM, inet("127.0.0.1", 2000), 5), client_of(2000);
    int client = MUST(socket(AF_INET, SOCK_STREAM, 0));
    MUST(set_option(client, IPPROTO_IP, LOCAL_PORT_RANGE, 45001u << 16 | 45001));
    MUST(connect_to(client, inet("127.0.0.1", 2000)));
    SHOW(port_of(client));
}

CASE(settings_can_change) {
    tcp_pair(), unix_pair(SOCK_DGRAM);
    set_setting("core/somaxconn", "1"), set_setting("unix/max_dgram_qlen", "3"), set_setting("ipv4/tcp_keepalive_time", "77");
    listening(SOCK_STREAM, inet("127.0.0.1", 2000), 100);
    for (int i = 0; i < 3; i++) {
        int client = MUST(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
        connect_to(client, inet("127.0.0.1", 2000));
        SHOW(ready(client));
        SHOW(option(client, IPPROTO_TCP, TCP_KEEPIDLE));
    }
    bound(SOCK_DGRAM, local("@short"));
    SHOW(fill(connected(SOCK_DGRAM, local("@short")), 1));
}
