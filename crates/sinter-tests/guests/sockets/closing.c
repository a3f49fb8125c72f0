// Shutdown, close and reset: what each end then sees.
#include "sockets.h"

#include <sys/uio.h>

static int pipe_signals;
static void count_signal(int signal) { pipe_signals += signal == SIGPIPE; }

static int tcp_state(int fd) {
    struct tcp_info info;
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) ?: info.tcpi_state;
}

// Prints what each kind of call gives, in an order that shows which of them takes a pending error.
static void probe(int fd, bool writes_first) {
    struct name name = {.size = sizeof name.local};
    pipe_signals = 0;
    printf("ready %#x, state %d, named %d\n", ready(fd), tcp_state(fd), getpeername(fd, &name.any, &name.size));
    for (int i = !writes_first; i < 5; i++) {
        if (i % 2) show_received(fd, 9, MSG_DONTWAIT);
        else SHOW(send(fd, "x", 1, 0));
    }
    printf("ready %#x, error %d, %d signals\n", ready(fd), option(fd, SOL_SOCKET, SO_ERROR), pipe_signals);
    SHOW(shutdown(fd, SHUT_RDWR));
}

static void abort_connection(int fd) {
    MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    close(fd);
}

static void show_endings(struct pair (*make)(void)) {
    signal(SIGPIPE, count_signal);
    for (int ending = 0; ending < 18; ending++) {
        struct pair pair = make();
        printf("ending %d\n", ending);
        put(pair.server, "left");
        switch (ending / 2) {
        case 0: close(pair.server); break;
        case 1: put(pair.client, "unread"), close(pair.server); break;
        case 2: abort_connection(pair.server); break;
        case 3: shutdown(pair.server, SHUT_WR); break;
        case 4: shutdown(pair.server, SHUT_RD); break;
        case 5: shutdown(pair.server, SHUT_RDWR); break;
        case 6: shutdown(pair.client, SHUT_WR), shutdown(pair.server, SHUT_WR); break;
        case 7: shutdown(pair.client, SHUT_RD); break;
        case 8: shutdown(pair.server, SHUT_WR), abort_connection(pair.server); break;
        }
        probe(pair.client, ending % 2);
    }
}

static struct pair unix_stream(void) { return unix_pair(SOCK_STREAM); }
static struct pair unix_packets(void) { return unix_pair(SOCK_SEQPACKET); }
static struct pair unix_datagrams(void) { return unix_pair(SOCK_DGRAM); }

CASE(local_tcp, bypass) { show_endings(tcp_pair); }
CASE(host_tcp, option=--local=off) { show_endings(tcp_pair); }
CASE(unix_streams) { show_endings(unix_stream); }
CASE(unix_sequenced_packets) { show_endings(unix_packets); }
CASE(unix_datagram_pairs) { show_endings(unix_datagrams); }

CASE(a_killed_peer_ends_the_stream, bypass) {
    struct pair pair = tcp_pair();
    pid_t child = CHILD(put(pair.server, "last"); raise(SIGKILL));
    close(pair.server);
    SHOW(drain(pair.client));
    show_end(child);
}

CASE(a_blocked_writer_meets_the_reset, bypass) {
    struct pair pair = tcp_pair();
    put(pair.client, "unread");
    pid_t child = CHILD(sleep_ms(50));
    close(pair.server);
    for (int i = 0; send(pair.client, bytes, sizeof bytes, MSG_NOSIGNAL) > 0; i++) CHECK(i < 64);
    puts(errno_name(errno));
    reap(child);
}

static void show_lingering(void) {
    struct pair pair = tcp_pair();
    MUST(setsockopt(pair.client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 20}, sizeof(struct linger)));
    long sent = fill(pair.client, sizeof bytes), start = now_ms();
    int go[2];
    MUST(pipe(go));
    pid_t child = CHILD(close(pair.client); put(go[1], "."); sleep_ms(100); CHECK(drain(pair.server) == sent));
    MUST(read(go[0], bytes, 1));
    SHOW(close(pair.client));
    SHOW(now_ms() - start >= 100 && now_ms() - start < 15000);
    show_end(child);
}

CASE(close_lingers, bypass) { show_lingering(); }
CASE(close_lingers_on_the_host, option=--local=off) { show_lingering(); }

CASE(only_streams_raise_sigpipe) {
    signal(SIGPIPE, count_signal);
    const int styles[] = {SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET};
    for (int i = 0; i < 3; i++) {
        int ends[2];
        MUST(socketpair(AF_UNIX, styles[i], 0, ends));
        MUST(shutdown(ends[0], SHUT_WR));
        pipe_signals = 0;
        SHOW(write(ends[0], "x", 1));
        SHOW(writev(ends[0], &(struct iovec){"x", 1}, 1));
        SHOW(send(ends[0], "x", 1, 0));
        printf("%d signals\n", pipe_signals);
    }
}
