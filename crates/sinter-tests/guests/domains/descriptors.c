// What a process shares with its former neighbours still joins them after it has given up root.
// case: root option=--isolation=domains
#include <netinet/in.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <sys/un.h>

#include "case.h"

static void drop(void) { MUST(setuid(65534)); }

static void hear(int from) {
    char text[32] = "";
    printf("%zd: %s\n", MUST(read(from, text, sizeof text - 1)), text);
}

static void say(int to, const char *text) { MUST(write(to, text, strlen(text))); }

// The parent waits in a read while its connection is handed over.
static void converse(int parents, int childs) {
    say(parents, "queued");
    pid_t child = CHILD(close(parents); sleep_ms(50); drop(); hear(childs); say(childs, "answer"); hear(childs));
    close(childs);
    hear(parents);
    say(parents, "last");
    show_end(child);
}

CASE(unix_pairs) {
    int styles[] = {SOCK_STREAM, SOCK_SEQPACKET, SOCK_DGRAM}, ends[2];
    for (int i = 0; i < 3; i++) {
        MUST(socketpair(AF_UNIX, styles[i], 0, ends));
        converse(ends[0], ends[1]);
        if (styles[i] != SOCK_DGRAM) hear(ends[0]);
        close(ends[0]);
    }
}

static int listen_at(void *address, socklen_t length, int family) {
    int listener = MUST(socket(family, SOCK_STREAM, 0));
    MUST(bind(listener, address, length));
    MUST(listen(listener, 4));
    return listener;
}

static int connect_to(void *address, socklen_t length, int family) {
    int client = MUST(socket(family, SOCK_STREAM, 0));
    MUST(connect(client, address, length));
    return client;
}

#define LOOPBACK {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}, {0}}

CASE(tcp_connection) {
    struct sockaddr_in address = LOOPBACK, name;
    int listener = listen_at(&address, sizeof address, AF_INET), client = connect_to(&address, sizeof address, AF_INET);
    int server = MUST(accept(listener, NULL, NULL));
    show_end(CHILD(drop(); MUST(getsockname(server, (void *)&name, &(socklen_t){sizeof name})); SHOW(ntohs(name.sin_port))));
    MUST(getpeername(client, (void *)&name, &(socklen_t){sizeof name}));
    SHOW(ntohs(name.sin_port));
    close(client);
    hear(server);
    client = connect_to(&address, sizeof address, AF_INET);
    converse(client, MUST(accept(listener, NULL, NULL)));
    hear(client);
}

static void accept_elsewhere(void *address, socklen_t length, int family) {
    int listener = listen_at(address, length, family), client = connect_to(address, length, family);
    say(client, "early");
    pid_t child = CHILD(close(client); drop(); int server = MUST(accept(listener, NULL, NULL)); hear(server); say(server, "served"));
    hear(client);
    show_end(child);
}

CASE(clients_that_wait_to_be_accepted) {
    accept_elsewhere(&(struct sockaddr_in)LOOPBACK, sizeof(struct sockaddr_in), AF_INET);
    accept_elsewhere(&(struct sockaddr_un){AF_UNIX, "door"}, sizeof(struct sockaddr_un), AF_UNIX);
}

static int pass(int socket, int file) {
    char byte = 0, room[CMSG_SPACE(sizeof file)] __attribute__((aligned(8))) = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1, .msg_control = room, .msg_controllen = sizeof room};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &file, sizeof file);
    MUST(file == -1 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0));
    memcpy(&file, CMSG_DATA(header), sizeof file);
    return file;
}

CASE(files_in_flight) {
    int ends[2], early[2], late[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    MUST(pipe(early));
    pass(ends[0], early[1]);
    close(early[1]);
    pid_t child = CHILD(drop(); say(pass(ends[1], -1), "by the pipe"); say(pass(ends[1], -1), "by the pair"));
    hear(early[0]);
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, late));
    pass(ends[0], late[1]);
    hear(late[0]);
    show_end(child);
    hear(early[0]);
}

static void show_event(int epoll) {
    struct epoll_event event;
    CHECK(epoll_wait(epoll, &event, 1, -1) == 1);
    SHOW(event.data.u32);
}

static int watch(int epoll, int file, uint32_t data) {
    MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, file, &(struct epoll_event){EPOLLIN | EPOLLONESHOT, {.u32 = data}}));
    return file;
}

CASE(events) {
    int epoll = MUST(epoll_create1(0)), counter = watch(epoll, MUST(eventfd(0, 0)), 1), back = MUST(eventfd(5, 0));
    pid_t child = CHILD(
        sigset_t set; sigemptyset(&set); sigaddset(&set, SIGUSR1); sigprocmask(SIG_BLOCK, &set, NULL);
        int own = MUST(epoll_create1(0)), timer = watch(own, MUST(timerfd_create(CLOCK_MONOTONIC, 0)), 2);
        watch(own, MUST(signalfd(-1, &set, 0)), 3);
        MUST(timerfd_settime(timer, 0, &(struct itimerspec){{0, 0}, {0, 100000000}}, NULL));
        drop(); show_event(own); raise(SIGUSR1); show_event(own);
        eventfd_t count; MUST(eventfd_read(back, &count)); SHOW(count); MUST(eventfd_write(counter, 9)));
    show_event(epoll);
    eventfd_t count;
    MUST(eventfd_read(counter, &count));
    SHOW(count);
    show_end(child);
}

static int pidfd_of(pid_t pid) { return MUST(syscall(SYS_pidfd_open, pid, 0)); }

static int is_readable(int file, int timeout) { return poll(&(struct pollfd){file, POLLIN, 0}, 1, timeout); }

CASE(pidfds) {
    int hold[2], epoll = MUST(epoll_create1(0));
    MUST(pipe(hold));
    pid_t reaped = CHILD(), sibling = CHILD(close(hold[1]); hear(hold[0]));
    int of_reaped = pidfd_of(reaped), of_sibling = pidfd_of(sibling), of_parent = pidfd_of(getpid());
    reap(reaped);
    pid_t mover = CHILD(
        int go[2]; MUST(pipe(go));
        int of_child = watch(epoll, pidfd_of(CHILD(hear(go[0]); _exit(7))), 1), own = pidfd_of(getpid());
        drop();
        SHOW(is_readable(of_reaped, 0)); SHOW(is_readable(of_sibling, 0)); SHOW(is_readable(of_child, 0));
        SHOW(syscall(SYS_pidfd_send_signal, of_reaped, 0, NULL, 0));
        SHOW(syscall(SYS_pidfd_send_signal, of_parent, 0, NULL, 0));
        SHOW(syscall(SYS_pidfd_send_signal, own, 0, NULL, 0));
        say(go[1], "child"); show_event(epoll);
        siginfo_t info; MUST(waitid(P_PIDFD, of_child, &info, WEXITED)); SHOW(info.si_status);
        say(hold[1], "sibling"); SHOW(is_readable(of_sibling, -1)));
    int status = reap(sibling);
    show_end(mover);
    SHOW(status);
}

static int open_of(pid_t pid, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return MUST(open(path, O_RDONLY));
}

static void show_start(int file, size_t length) {
    char text[32] = "";
    SHOW(read(file, text, length));
    puts(text);
}

CASE(files_in_proc) {
    pid_t other = CHILD(pause());
    int gone = open_of(other, "status"), parents = open_of(getpid(), "status"), table = MUST(open("/proc/net/unix", O_RDONLY));
    kill(other, SIGKILL);
    reap(other);
    MUST(mkdir("jail", 0755));
    show_end(CHILD(
        int own = open_of(getpid(), "status");
        show_start(own, 3); show_start(parents, 3);
        MUST(chroot("jail")); drop();
        show_start(own, 14); show_start(parents, 14); show_start(table, 3); show_start(gone, 3)));
}

CASE(pipe_that_is_open_both_ways) {
    int ends[2];
    char path[32];
    MUST(pipe(ends));
    snprintf(path, sizeof path, "/proc/self/fd/%d", ends[0]);
    int both = MUST(open(path, O_RDWR));
    close(ends[0]);
    close(ends[1]);
    say(both, "queued");
    show_end(CHILD(drop(); hear(both); say(both, "answer")));
    hear(both);
}

static int datagram_socket(struct sockaddr_un *name) {
    int own = MUST(socket(AF_UNIX, SOCK_DGRAM, 0));
    if (name) MUST(bind(own, (void *)name, sizeof *name));
    return own;
}

CASE(datagrams_that_wait) {
    struct sockaddr_un door = {AF_UNIX, "door"}, home = {AF_UNIX, "home"}, from = {0};
    umask(0);
    int server = datagram_socket(&door), named = datagram_socket(&home), nameless = datagram_socket(NULL);
    MUST(connect(nameless, (void *)&door, sizeof door));
    MUST(sendto(named, "named", 5, 0, (void *)&door, sizeof door));
    say(nameless, "nameless");
    pid_t child = CHILD(
        close(named); close(nameless); drop();
        SHOW(recvfrom(server, (char[8]){0}, 8, 0, (void *)&from, &(socklen_t){sizeof from})); puts(from.sun_path);
        hear(server); MUST(sendto(server, "reply", 5, 0, (void *)&from, sizeof from)); hear(server));
    close(server);
    hear(named);
    say(nameless, "later");
    show_end(child);
}

CASE(names_and_peer_of_a_unix_connection) {
    struct sockaddr_un door = {AF_UNIX, "door"}, name;
    int listener = listen_at(&door, sizeof door, AF_UNIX), client = connect_to(&door, sizeof door, AF_UNIX);
    int server = MUST(accept(listener, NULL, NULL));
    struct ucred peer;
    show_end(CHILD(
        drop();
        MUST(getsockopt(server, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}));
        SHOW(peer.pid == getppid()); SHOW(peer.uid);
        MUST(getsockname(server, (void *)&name, &(socklen_t){sizeof name})); puts(name.sun_path);
        MUST(getpeername(client, (void *)&name, &(socklen_t){sizeof name})); puts(name.sun_path)));
}

CASE(owner_for_signals) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    pid_t child = CHILD(
        sigset_t set; sigemptyset(&set); sigaddset(&set, SIGUSR1); sigprocmask(SIG_BLOCK, &set, NULL);
        MUST(fcntl(ends[1], F_SETOWN, getpid())); MUST(fcntl(ends[1], F_SETSIG, SIGUSR1)); MUST(fcntl(ends[1], F_SETFL, O_ASYNC));
        drop();
        SHOW(fcntl(ends[1], F_GETOWN) == getpid()); say(ends[1], "moved");
        siginfo_t info;
        do MUST(sigwaitinfo(&set, &info)); while (!is_readable(ends[1], 0));
        SHOW(info.si_fd == ends[1]); hear(ends[1]));
    hear(ends[0]);
    say(ends[0], "news");
    show_end(child);
}
