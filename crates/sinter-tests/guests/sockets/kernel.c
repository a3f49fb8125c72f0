// Sockets that stay the kernel's, where the monitor waits or counts in its place.
#include "sockets.h"

#include <linux/netlink.h>
#include <linux/rtnetlink.h>

static void *receive(void *socket) {
    show_received(*(int *)socket, 10, 0);
    return socket;
}

CASE(shutdown_ends_a_wait_for_a_datagram) {
    for (int has_peer = 0; has_peer < 2; has_peer++) {
        int udp = bound(SOCK_DGRAM, inet("127.0.0.1", 0));
        if (has_peer) MUST(connect_to(udp, name_of(udp, getsockname)));
        pthread_t reader = start_thread(receive, &udp);
        sleep_ms(20);
        long outcome = shutdown(udp, SHUT_RD);
        join_thread(reader);
        SHOW(outcome);
        show_received(udp, 10, 0), show_received(udp, 10, MSG_DONTWAIT);
    }
}

static int netlink_number(int socket) {
    return ((struct sockaddr_nl *)(struct name[]){name_of(socket, getsockname)})->nl_pid;
}

CASE(netlink_takes_the_pid_while_it_is_free) {
    struct sockaddr_nl any = {.nl_family = AF_NETLINK};
    int sockets[3];
    for (int i = 0; i < 3; i++) sockets[i] = MUST(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE));
    for (int i = 0; i < 2; i++) MUST(bind(sockets[i], (void *)&any, sizeof any));
    CHECK(netlink_number(sockets[0]) == getpid() && netlink_number(sockets[1]) != getpid());
    SHOW(bind(sockets[0], (void *)&any, sizeof any));
    close(sockets[0]), close(sockets[1]);
    struct { struct nlmsghdr header; struct ifinfomsg link; } request = {
        {sizeof request, RTM_GETLINK, NLM_F_REQUEST, 1, 0}, {.ifi_index = 1}};
    MUST(send(sockets[2], &request, sizeof request, 0)), MUST(recv(sockets[2], bytes, 8192, 0));
    CHECK(((struct nlmsghdr *)bytes)->nlmsg_pid == (unsigned)getpid());
}

CASE(a_listener_counts_its_waiting_clients, bypass) {
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 0), 7);
    for (int i = 0; i < 3; i++) connected(SOCK_STREAM, name_of(listener, getsockname));
    for (int i = 0; i < 2; i++) {
        struct tcp_info info;
        MUST(getsockopt(listener, SOL_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
        printf("state %d, %d of %d\n", info.tcpi_state, info.tcpi_unacked, info.tcpi_sacked);
        MUST(accept(listener, NULL, NULL));
    }
}

CASE(the_table_counts_waiting_clients, bypass) {
    listening(SOCK_STREAM, inet("127.0.0.1", 0x7d0), 7);
    for (int i = 0; i < 3; i++) connected(SOCK_STREAM, inet("127.0.0.1", 0x7d0));
    MUST(read(MUST(open("/proc/net/tcp", O_RDONLY)), bytes, 4096));
    printf("%.45s\n", strstr(bytes, ":07D0 00000000:0000 0A"));
}

static void *refuse(void *socket) {
    sleep_ms(100), close(*(int *)socket);
    return socket;
}

CASE(an_error_after_the_first_message_is_kept) {
    struct pair pair = tcp_pair();
    put(pair.server, "x"), put(pair.client, "unread");
    pthread_t closer = start_thread(refuse, &pair.server);
    struct iovec room = {bytes, 1};
    struct mmsghdr messages[2] = {{.msg_hdr = {.msg_iov = &room, .msg_iovlen = 1}}, {.msg_hdr = {.msg_iov = &room, .msg_iovlen = 1}}};
    int count = recvmmsg(pair.client, messages, 2, 0, NULL);
    join_thread(closer);
    SHOW(count);
    SHOW(ready(pair.client));
    show_received(pair.client, 1, 0), show_received(pair.client, 1, 0);
}

CASE(timestamps_come_with_tcp) {
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 0), 1);
    MUST(set_option(listener, SOL_SOCKET, SO_TIMESTAMP, 1));
    int client = connected(SOCK_STREAM, name_of(listener, getsockname)), server = MUST(accept(listener, NULL, NULL));
    // The kernel starts to stamp packets a little after it is first asked to.
    for (struct msghdr message = {0}; message.msg_controllen == 0; sleep_ms(1)) {
        message = (struct msghdr){NULL, 0, &(struct iovec){bytes, 1}, 1, bytes + 8, 64, 0};
        put(client, "x"), MUST(recvmsg(server, &message, 0));
    }
    SHOW(((struct cmsghdr *)(bytes + 8))->cmsg_type);
}
