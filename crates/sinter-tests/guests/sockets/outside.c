// A pod and processes outside it. Each case runs outside, and its helper of the same name inside.
// case: outside
#include "sockets.h"

#include <ifaddrs.h>

static pid_t start_inside(const char *helper) {
    return CHILD(execlp("sh", "sh", "-c", "exec $RUN \"$0\" \"$1\"", arguments[0], helper, NULL));
}

static int connect_when_ready(int type, struct name name) {
    for (;; sleep_ms(10)) {
        int fd = MUST(socket(name.any.sa_family, type, 0));
        if (connect_to(fd, name) == 0) return fd;
        close(fd);
    }
}

static void serve_both(struct name name) {
    int listener = listening(SOCK_STREAM, name, 5), outsider = -1;
    // The pod's own clients keep the listener busy until one from outside has come.
    while (outsider < 0) {
        int own = connected(SOCK_STREAM, name);
        put(own, "i");
        for (bytes[0] = 0; bytes[0] != 'i';) {
            int server = MUST(accept(listener, NULL, NULL));
            MUST(read(server, bytes, 1));
            if (bytes[0] == 'o') outsider = server;
            else close(server);
        }
        close(own);
        sleep_ms(1);
    }
    put(outsider, "served");
}

HELPER(shared_listeners) {
    serve_both(inet("127.0.0.1", 2000));
    serve_both(local("socket"));
    int server = bound(SOCK_DGRAM, local("@datagrams"));
    for (struct name from = {0}; from.size <= sizeof(sa_family_t); sleep_ms(1)) {
        MUST(send_to(server, "", local("@datagrams")));
        do MUST(recvfrom(server, bytes, 9, 0, &from.any, (from.size = sizeof from.local, &from.size)));
        while (from.local.sun_path[0] == 0 && ready(server) & POLLIN);
        if (from.local.sun_path[0]) MUST(send_to(server, "served", from));
        else from.size = 0;
    }
}

CASE(clients_inside_and_outside_share_a_socket) {
    pid_t pod = start_inside("shared_listeners");
    for (int i = 0; i < 2; i++) {
        int client = connect_when_ready(SOCK_STREAM, i ? local("socket") : inet("127.0.0.1", 2000));
        put(client, "o");
        show_received(client, 9, 0);
    }
    int client = bound(SOCK_DGRAM, local("client"));
    while (send_to(client, "o", local("@datagrams")) < 0) sleep_ms(10);
    show_received(client, 9, 0);
    show_end(pod);
}

HELPER(passes_files) {
    int link = connected(SOCK_SEQPACKET, local("socket")), file = MUST(open("file", O_RDWR | O_CREAT, 0600)), ends[2];
    int theirs = show_message(link, 9, 100, 0);
    put(theirs, "theirs");
    close(theirs);
    CHECK(pwrite(file, "file", 4, 0) == 4);
    send_fd(link, "x", file);
    MUST(pipe(ends));
    struct pair pairs[] = {unix_pair(SOCK_STREAM), unix_pair(SOCK_SEQPACKET), tcp_pair(), {ends[1], ends[0]}};
    for (int i = 0; i < 4; i++) {
        put(pairs[i].client, "ping");
        send_fd(link, "x", pairs[i].server);
        close(pairs[i].server);
        if (i < 3) CHECK(drain(pairs[i].client) == 4);
        close(pairs[i].client);
    }
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 2000), 1);
    send_fd(link, "x", listener);
    put(connected(SOCK_STREAM, inet("127.0.0.1", 2000)), "accepted");
    drain(link);
}

CASE(descriptors_cross_the_border) {
    int listener = listening(SOCK_SEQPACKET, local("socket"), 1);
    pid_t pod = start_inside("passes_files");
    int link = MUST(accept(listener, NULL, NULL));
    struct pair own = unix_pair(SOCK_STREAM);
    send_fd(link, "x", own.server);
    close(own.server);
    SHOW(drain(own.client));
    for (int i = 0; i < 5; i++) {
        int passed = show_message(link, 9, 100, 0);
        SHOW(read(passed, bytes, 9));
        if (i >= 1 && i <= 3) put(passed, "pong"), MUST(shutdown(passed, SHUT_WR));
        SHOW(drain(passed));
    }
    show_received(MUST(accept(show_message(link, 9, 100, 0), NULL, NULL)), 9, 0);
    close(link);
    show_end(pod);
}

HELPER(inherits_a_listener) {
    SHOW(option(9, SOL_SOCKET, SO_ACCEPTCONN));
    show_name("name", name_of(9, getsockname));
    int server = MUST(accept(9, NULL, NULL));
    show_received(server, 9, 0);
    MUST(fcntl(9, F_SETFL, O_NONBLOCK));
    SHOW(accept(9, NULL, NULL));
}

CASE(an_inherited_listener_serves) {
    MUST(dup2(listening(SOCK_STREAM, inet("127.0.0.1", 2000), 1), 9));
    pid_t pod = start_inside("inherits_a_listener");
    put(connected(SOCK_STREAM, inet("127.0.0.1", 2000)), "hello");
    show_end(pod);
    SHOW(fcntl(9, F_GETFL) & O_NONBLOCK);
}

HELPER(uses_the_host) {
    struct ifaddrs *addresses;
    MUST(getifaddrs(&addresses));
    for (; addresses; addresses = addresses->ifa_next) printf("%s %d\n", addresses->ifa_name, addresses->ifa_addr->sa_family);
    int udp = connected(SOCK_DGRAM, inet("127.0.0.1", 2001));
    put(udp, "lost");
    show_received(udp, 9, 0);
    MUST(set_option(udp, IPPROTO_IP, IP_PKTINFO, 1) | connect_to(udp, inet("127.0.0.1", 2000)));
    put(udp, "question");
    show_message(udp, 3, 100, 0);
    int tcp = connected(SOCK_STREAM, inet("127.0.0.1", 2000));
    for (int i = 0; i < 16; i++) CHECK(write(tcp, bytes, sizeof bytes) == sizeof bytes);
}

CASE(udp_netlink_and_tcp_reach_the_kernel) {
    int udp = bound(SOCK_DGRAM, inet("127.0.0.1", 2000)), listener = listening(SOCK_STREAM, inet("127.0.0.1", 2000), 1);
    pid_t pod = start_inside("uses_the_host");
    struct name from = {.size = sizeof from.v4};
    MUST(recvfrom(udp, bytes, 9, 0, &from.any, &from.size));
    MUST(send_to(udp, "answer", from));
    SHOW(drain(MUST(accept(listener, NULL, NULL))));
    show_end(pod);
}

HELPER(says_who_it_is) {
    // Root could name any sender, so give that up where possible. The groups stay.
    if (setresgid(1000, 1000, 1000) == 0) MUST(setresuid(1000, 1000, 1000));
    int listener = listening(SOCK_STREAM, local("@inside"), 1), link = connected(SOCK_STREAM, local("socket"));
    MUST(send_to(socket(AF_UNIX, SOCK_DGRAM, 0), "READY=1", local("@notify")));
    drain(link);
    close(listener);
}

static pid_t peer_pid(int fd) {
    struct ucred peer;
    MUST(getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}));
    return peer.pid;
}

CASE(outsiders_see_the_guests_pid) {
    umask(0);
    MUST(chmod(".", 0777));
    int listener = listening(SOCK_STREAM, local("socket"), 1), notify = bound(SOCK_DGRAM, local("@notify"));
    MUST(set_option(notify, SOL_SOCKET, SO_PASSCRED, 1));
    pid_t pod = start_inside("says_who_it_is");
    int link = MUST(accept(listener, NULL, NULL));
    SHOW(peer_pid(link) == pod);
    SHOW(peer_pid(connected(SOCK_STREAM, local("@inside"))) == pod);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))];
    struct msghdr message = {NULL, 0, &(struct iovec){bytes, 9}, 1, control, sizeof control, 0};
    SHOW(recvmsg(notify, &message, 0));
    SHOW(memcmp(CMSG_DATA(CMSG_FIRSTHDR(&message)), &pod, sizeof pod));
    close(link);
    show_end(pod);
}
