// An option of a TCP socket takes effect inside the pod too, and the figures of a connection are true.
#include "sockets.h"

#include <linux/filter.h>
#include <sys/epoll.h>

static struct tcp_info info_of(int fd) {
    struct tcp_info info;
    MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    return info;
}

static int connecting(int fd, int port) {
    MUST(fcntl(fd, F_SETFL, O_NONBLOCK));
    FAILS(connect_to(fd, inet("127.0.0.1", port)), EINPROGRESS);
    return fd;
}

CASE(a_stalled_writer_times_out, bypass) {
    struct pair pair = tcp_pair();
    MUST(set_option(pair.client, IPPROTO_TCP, TCP_USER_TIMEOUT, 100));
    ssize_t count;
    while ((count = send(pair.client, bytes, sizeof bytes, MSG_NOSIGNAL)) > 0) {}
    SHOW(errno == ETIMEDOUT);
    while ((count = read(pair.server, bytes, sizeof bytes)) > 0) {}
    printf("the reader: %s\n", count ? errno_name(errno) : "end");
}

CASE(a_client_of_a_full_backlog_times_out, bypass) {
    listening(SOCK_STREAM, inet("127.0.0.1", 2000), 0), connected(SOCK_STREAM, inet("127.0.0.1", 2000));
    int client = MUST(socket(AF_INET, SOCK_STREAM, 0));
    MUST(set_option(client, IPPROTO_TCP, TCP_USER_TIMEOUT, 100));
    SHOW(connect_to(client, inet("127.0.0.1", 2000)));
}

static void *read_all(void *fd) { return (void *)drain(*(int *)fd); }

CASE(pacing_slows_a_writer, bypass) {
    struct pair pair = tcp_pair();
    MUST(set_option(pair.client, SOL_SOCKET, SO_MAX_PACING_RATE, 10 << 20));
    long start = now_ms();
    pthread_t reader = start_thread(read_all, &pair.server);
    for (int i = 0; i < 4; i++) CHECK(write(pair.client, bytes, sizeof bytes) == sizeof bytes);
    close(pair.client);
    SHOW(join_thread(reader));
    CHECK(now_ms() - start > 200);
}

CASE(a_listener_checks_the_hop_count) {
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 2000), 5);
    connected(SOCK_STREAM, inet("127.0.0.1", 2000)), MUST(accept(listener, NULL, NULL));
    MUST(set_option(listener, IPPROTO_IP, IP_MINTTL, 200));
    for (int hops = 199; hops <= 200; hops++) {
        int client = MUST(socket(AF_INET, SOCK_STREAM, 0));
        MUST(set_option(client, IPPROTO_IP, IP_TTL, hops));
        SHOW(ready(connecting(client, 2000)));
        SHOW(ready(listener));
    }
}

CASE(a_program_steers_a_group_after_its_socket_has_left) {
    int group[4];
    for (int i = 0; i < 4; i++) {
        MUST(set_option(group[i] = MUST(socket(AF_INET, SOCK_STREAM, 0)), SOL_SOCKET, SO_REUSEPORT, 1));
        MUST(bind_to(group[i], inet("127.0.0.1", 2000)) | listen(group[i], 50));
    }
    struct sock_fprog second = {1, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 1)};
    MUST(setsockopt(group[3], SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &second, sizeof second));
    close(group[3]);
    for (int i = 0; i < 20; i++) connected(SOCK_STREAM, inet("127.0.0.1", 2000));
    for (int i = 0; i < 3; i++) SHOW(info_of(group[i]).tcpi_unacked);
}

static void show_inheritance(void) {
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 2000), 5);
    for (int i = 1; i <= 3; i++) {
        MUST(set_option(listener, IPPROTO_TCP, TCP_KEEPIDLE, i) | set_option(listener, IPPROTO_IP, IP_TTL, 10 * i));
        MUST(setsockopt(listener, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){i, 0}, sizeof(struct timeval)));
        MUST(set_option(listener, SOL_SOCKET, SO_PRIORITY, i));
        if (i < 3) connected(SOCK_STREAM, inet("127.0.0.1", 2000));
    }
    for (int i = 0; i < 2; i++) {
        int server = MUST(accept(listener, NULL, NULL));
        printf("%d %d %d\n", option(server, IPPROTO_TCP, TCP_KEEPIDLE), option(server, IPPROTO_IP, IP_TTL),
               option(server, SOL_SOCKET, SO_SNDTIMEO));
        SHOW(option(server, SOL_SOCKET, SO_PRIORITY));
    }
}

CASE(options_are_inherited_at_the_handshake, bypass) { show_inheritance(); }
CASE(options_are_inherited_at_the_handshake_on_the_host, option=--local=off) { show_inheritance(); }

CASE(the_segment_size_is_agreed, bypass) {
    int listener = listening(SOCK_STREAM, inet("127.0.0.1", 2000), 5), client = MUST(socket(AF_INET, SOCK_STREAM, 0));
    MUST(set_option(client, IPPROTO_TCP, TCP_MAXSEG, 1000) | connect_to(client, inet("127.0.0.1", 2000)));
    SHOW(option(client, IPPROTO_TCP, TCP_MAXSEG));
    SHOW(info_of(MUST(accept(listener, NULL, NULL))).tcpi_snd_mss);
}

CASE(a_close_need_not_wait_for_the_peers, bypass) {
    struct pair pair = tcp_pair();
    MUST(set_option(pair.client, IPPROTO_TCP, TCP_LINGER2, -1));
    put(pair.client, "last"), close(pair.client);
    await(pair.server, 0);
    SHOW(ready(pair.server));
    show_received(pair.server, 9, 0), show_received(pair.server, 9, 0);
}

CASE(what_cannot_take_effect_is_refused, sinter-only) {
    int fd = tcp_pair().client;
    FAILS(set_option(fd, IPPROTO_IP, IP_MINTTL, 255), EOPNOTSUPP);
    FAILS(set_option(fd, IPPROTO_IP, IP_MINTTL, 256), EINVAL);
    FAILS(set_option(fd, IPPROTO_TCP, 200, 1), ENOPROTOOPT);
    CHECK(option(fd, IPPROTO_IP, IP_MINTTL) == 0);
    MUST(set_option(fd, IPPROTO_IP, IP_MINTTL, 0) | setsockopt(fd, IPPROTO_IP, IP_OPTIONS, NULL, 0));
}

CASE(each_byte_is_in_one_queue, bypass) {
    struct pair pair = tcp_pair();
    long total = fill(pair.client, 1 << 16);
    for (int i = 0; count_of(pair.client, SIOCOUTQ) + count_of(pair.server, FIONREAD) != total; i++) CHECK(i < 2000), sleep_ms(5);
    SHOW(count_of(pair.client, SIOCOUTQNSD) > 0);
    MUST(shutdown(pair.client, SHUT_WR));
    SHOW(info_of(pair.client).tcpi_state);
    SHOW(info_of(pair.server).tcpi_state);
    SHOW(ready(pair.server));
    // As nginx does: each edge is answered by reading what FIONREAD counts.
    int set = MUST(epoll_create1(0));
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &(struct epoll_event){EPOLLIN | EPOLLET, {0}}));
    while (total > 0) {
        CHECK(epoll_wait(set, &(struct epoll_event){0}, 1, 20000) == 1);
        for (long left = count_of(pair.server, FIONREAD), count; left > 0; left -= count, total -= count)
            count = MUST(read(pair.server, bytes, left < (long)sizeof bytes ? left : (long)sizeof bytes));
    }
}

CASE(idle_times_are_kept, bypass) {
    struct pair pair = tcp_pair();
    sleep_ms(100), put(pair.client, "x"), sleep_ms(100);
    struct tcp_info client = info_of(pair.client), server = info_of(pair.server);
    CHECK(client.tcpi_last_data_sent >= 80 && client.tcpi_last_data_recv >= 180);
    CHECK(server.tcpi_last_data_recv >= 80 && server.tcpi_last_data_recv + 50 < server.tcpi_last_data_sent);
}
