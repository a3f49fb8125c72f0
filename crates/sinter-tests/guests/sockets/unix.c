// Unix sockets: names, permissions, datagrams and credentials.
#include "sockets.h"

CASE(names) {
    const char *paths[] = {"socket", "@abstract", "/tmp/work/absolute"};
    for (int i = 0; i < 3; i++) {
        int listener = listening(SOCK_STREAM, local(paths[i]), 1), client = connected(SOCK_STREAM, local(paths[i]));
        struct name peer = {.size = sizeof peer.local};
        int server = MUST(accept(listener, &peer.any, &peer.size));
        show_name("accepted", peer);
        show_name("client", name_of(client, getsockname));
        show_name("client's peer", name_of(client, getpeername));
        show_name("server", name_of(server, getsockname));
        SHOW(bind_to(socket(AF_UNIX, SOCK_STREAM, 0), local(paths[i])));
        SHOW(connect_to(socket(AF_UNIX, SOCK_SEQPACKET, 0), local(paths[i])));
        SHOW(connect_to(client, local(paths[i])));
        close(listener);
        SHOW(connect_to(socket(AF_UNIX, SOCK_STREAM, 0), local(paths[i])));
    }
    SHOW(name_of(bound(SOCK_DGRAM, local("")), getsockname).size);
    int nameless = MUST(socket(AF_UNIX, SOCK_DGRAM, 0));
    MUST(set_option(nameless, SOL_SOCKET, SO_PASSCRED, 1));
    MUST(connect_to(nameless, name_of(bound(SOCK_DGRAM, local("")), getsockname)));
    SHOW(name_of(nameless, getsockname).size);
}

CASE(a_name_follows_its_file) {
    int listener = listening(SOCK_STREAM, local("old"), 5);
    MUST(mkdir("folder", 0700) | rename("old", "folder/new") | symlink("folder/new", "link"));
    SHOW(connect_to(socket(AF_UNIX, SOCK_STREAM, 0), local("old")));
    connected(SOCK_STREAM, local("link"));
    char path[64];
    sprintf(path, "/proc/self/fd/%d/new", MUST(open("folder", O_PATH)));
    put(connected(SOCK_STREAM, local(path)), "by descriptor");
    MUST(accept(listener, NULL, NULL));
    show_received(MUST(accept(listener, NULL, NULL)), 20, 0);
    bound(SOCK_STREAM, local(strcat(path, "er")));
    SHOW(access("folder/newer", F_OK));
}

CASE(permissions_apply, root) {
    MUST(chmod(".", 0777));
    umask(022);
    int listener = listening(SOCK_STREAM, local("closed"), 5);
    umask(0);
    int open = listening(SOCK_STREAM, local("open"), 5);
    reap(CHILD(MUST(setgid(1000) | setuid(1000)); SHOW(connect_to(socket(AF_UNIX, SOCK_STREAM, 0), local("closed")));
               int client = connected(SOCK_STREAM, local("open"));
               SHOW(send_control(client, "x", SCM_CREDENTIALS, &(struct ucred){getpid(), 0, 0}, sizeof(struct ucred)));
               put(client, "y")));
    struct ucred peer;
    int server = MUST(accept(open, NULL, NULL));
    SHOW(getsockopt(server, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) ?: (int)(peer.uid + peer.gid));
    MUST(set_option(server, SOL_SOCKET, SO_PASSCRED, 1));
    show_message(server, 9, 100, 0);
    SHOW(ready(listener));
}

CASE(backlog) {
    int listener = listening(SOCK_STREAM, local("socket"), 1), clients[3];
    for (int i = 0; i < 3; i++) SHOW(connect_to(clients[i] = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), local("socket")));
    pid_t child = CHILD(connected(SOCK_STREAM, local("socket")));
    sleep_ms(20);
    MUST(accept(listener, NULL, NULL));
    show_end(child);
    close(listener);
    SHOW(ready(clients[1]));
    show_received(clients[1], 1, 0);
    SHOW(ready(clients[2]));
    SHOW(write(clients[2], "x", 1));
    show_received(clients[2], 1, 0);
}

CASE(messages_keep_their_bounds) {
    for (int *type = (int[]){SOCK_DGRAM, SOCK_SEQPACKET, 0}; *type; type++) {
        struct pair pair = unix_pair(*type);
        put(pair.client, "first"), put(pair.client, ""), put(pair.client, "third"), put(pair.client, "fourth");
        SHOW(count_of(pair.server, FIONREAD));
        show_received(pair.server, 2, MSG_PEEK | MSG_TRUNC);
        show_message(pair.server, 2, 0, 0);
        show_received(pair.server, 9, 0);
        SHOW(read(pair.server, BAD_POINTER, 9));
        struct iovec half_bad[] = {{bytes, 100000}, {BAD_POINTER, 1}};
        SHOW(sendmsg(pair.client, &(struct msghdr){.msg_iov = half_bad, .msg_iovlen = 2}, 0));
        SHOW(write(pair.client, bytes, sizeof bytes));
        SHOW(send(pair.client, "x", 1, MSG_OOB));
        show_received(pair.server, 9, 0);
        SHOW(fill(pair.client, 1) / 100);
        SHOW(ready(pair.client));
        while (recv(pair.server, bytes, 1, MSG_DONTWAIT) > 0) continue;
        SHOW(ready(pair.client));
    }
}

CASE(named_datagrams) {
    int server = bound(SOCK_DGRAM, local("server")), client = bound(SOCK_DGRAM | SOCK_NONBLOCK, local("@client"));
    int stranger = MUST(socket(AF_UNIX, SOCK_DGRAM, 0));
    SHOW(write(client, "x", 1));
    MUST(send_to(client, "named", local("server")) | send_to(stranger, "nameless", local("server")));
    for (int i = 0; i < 2; i++) {
        struct name from = {.size = sizeof from.local};
        SHOW(recvfrom(server, bytes, 99, 0, &from.any, &from.size));
        show_name("from", from);
    }
    MUST(connect_to(client, local("server")));
    SHOW(send_to(stranger, "x", local("@client")));
    SHOW(send_to(server, "reply", local("@client")));
    SHOW(fill(client, 1));
    SHOW(ready(client));
    pid_t child = CHILD(sleep_ms(20); MUST(read(server, bytes, 1)));
    await(client, POLLOUT);
    reap(child);
    close(server);
    SHOW(write(client, "x", 1));
    SHOW(write(client, "x", 1));
    SHOW(send_to(client, "x", local("server")));
    SHOW(send_to(client, "x", local("missing")));
}

CASE(credentials) {
    struct pair pair = unix_pair(SOCK_STREAM);
    put(pair.client, "before");
    MUST(set_option(pair.server, SOL_SOCKET, SO_PASSCRED, 1));
    put(pair.client, "a"), put(pair.client, "b");
    reap(CHILD(put(pair.client, "child")));
    MUST(send_control(pair.client, "own", SCM_CREDENTIALS, &(struct ucred){getpid(), getuid(), getgid()}, 12));
    SHOW(send_control(pair.client, "short", SCM_CREDENTIALS, bytes, 8));
    SHOW(send_control(pair.client, "unknown", 99, bytes, 8));
    for (int i = 0; i < 3; i++) show_message(pair.server, 99, 100, 0);
    show_message(pair.server, 99, 20, 0);
}

CASE(many_messages_a_call) {
    int udp = bound(SOCK_DGRAM, inet("127.0.0.1", 2000));
    for (struct pair *pair = (struct pair[]){unix_pair(SOCK_DGRAM), {connected(SOCK_DGRAM, inet("127.0.0.1", 2000)), udp}, {0, 0}};
         pair->client; pair++) {
        struct iovec parts[4] = {{bytes, 1}, {bytes, 2}, {bytes, 3}, {BAD_POINTER, 4}};
        struct mmsghdr messages[4];
        for (int i = 0; i < 4; i++) messages[i] = (struct mmsghdr){{.msg_iov = &parts[i], .msg_iovlen = 1}, 0};
        MUST(set_option(pair->server, SOL_SOCKET, SO_TIMESTAMP, 1));
        SHOW(sendmmsg(pair->client, messages, 4, 0));
        show_message(pair->server, 0, 100, 0);
        parts[0].iov_len = 9;
        SHOW(recvmmsg(pair->server, messages, 4, MSG_WAITFORONE, NULL));
        printf("%u, then %u with flags %#x\n", messages[0].msg_len, messages[1].msg_len, messages[1].msg_hdr.msg_flags);
        SHOW(recvmmsg(pair->server, messages, 4, MSG_DONTWAIT, NULL));
    }
}

// Prints the lines of /proc/net/unix that have this inode, from their flags on, and gives how many lines it has.
static int show_listed(unsigned long wanted) {
    FILE *table = fopen("/proc/net/unix", "r");
    int count = 0;
    for (char line[256], flags[9], type[5], state[3]; fgets(line, sizeof line, table);) {
        unsigned long inode;
        int end;
        if (sscanf(line, "%*s %*s %*s %8s %4s %2s %lu%n", flags, type, state, &inode, &end) != 4) continue;
        if (inode == wanted) printf("%s %s %s%s", flags, type, state, line + end);
        count += strstr(line, "listed") != NULL;
    }
    fclose(table);
    return count;
}

static unsigned long inode_of(int fd) {
    struct stat status;
    MUST(fstat(fd, &status));
    return status.st_ino;
}

CASE(listed_in_proc) {
    int listener = listening(SOCK_STREAM, local("listed"), 2), client = connected(SOCK_STREAM, local("listed"));
    int fds[] = {listener, client, MUST(accept(listener, NULL, NULL)), MUST(socket(AF_UNIX, SOCK_STREAM, 0)),
                 unix_pair(SOCK_SEQPACKET).client, unix_pair(SOCK_DGRAM).client, bound(SOCK_DGRAM, local("@listed")),
                 bound(SOCK_DGRAM, local("listed too")), connected(SOCK_DGRAM, local("listed too")), 0};
    pid_t sharer = CHILD(pause());
    for (int *fd = fds; *fd; fd++) SHOW(show_listed(inode_of(*fd)));
    kill(sharer, SIGKILL), reap(sharer);
    unsigned long closed = inode_of(fds[2]);
    close(fds[2]), close(client);
    SHOW(show_listed(closed));
    connected(SOCK_STREAM, local("listed"));
    SHOW(show_listed(0));
}

CASE(a_second_connect_checks_the_name_first) {
    for (int i = 0; i < 2; i++) {
        int type = i ? SOCK_SEQPACKET : SOCK_STREAM, listener = listening(type, local("server"), 5);
        int client = connected(type, local("server"));
        MUST(accept(listener, NULL, NULL));
        bound(type, local("deaf")), bound(SOCK_DGRAM, local("datagrams"));
        SHOW(connect_to(client, local("missing"))), SHOW(connect_to(client, local("@missing")));
        SHOW(connect_to(client, local("."))), SHOW(connect_to(client, local("deaf")));
        SHOW(connect_to(client, local("datagrams"))), SHOW(connect_to(client, inet("127.0.0.1", 1)));
        SHOW(connect_to(client, local("server"))), SHOW(ready(listener));
        MUST(unlink("server") | unlink("deaf") | unlink("datagrams"));
    }
}

static void show_metadata(int fd) {
    struct stat status;
    MUST(fstat(fd, &status));
    printf("mode %o, owner %d:%d, modified %ld\n", status.st_mode, status.st_uid, status.st_gid, status.st_mtime);
}

CASE(a_name_takes_the_mode_of_its_socket) {
    int server = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
    struct stat status;
    umask(0);
    SHOW(fchmod(server, 0660));
    MUST(bind_to(server, local("server")) | listen(server, 1) | stat("server", &status));
    printf("%o\n", status.st_mode);
    put(connected(SOCK_STREAM, local("server")), "hello");
    show_received(MUST(accept(server, NULL, NULL)), 20, 0);
}

CASE(metadata_of_connections_changes, root) {
    struct pair pairs[] = {unix_pair(SOCK_STREAM), unix_pair(SOCK_DGRAM), tcp_pair()};
    for (int i = 0; i < 3; i++) {
        int ends[] = {pairs[i].client, pairs[i].server};
        ino_t inode = inode_of(ends[0]);
        SHOW(fchmod(ends[0], 0640)), SHOW(fchown(ends[0], 1000, 1001));
        SHOW(futimens(ends[0], (struct timespec[]){{1, 0}, {2, 0}}));
        show_metadata(ends[0]), SHOW(inode_of(ends[0]) == inode);
        put(ends[0], "there"), show_received(ends[1], 20, 0);
        put(ends[1], "back"), show_received(ends[0], 20, 0);
    }
}

CASE(an_urgent_byte_counts_without_room) {
    struct pair pair = unix_pair(SOCK_STREAM);
    MUST(send(pair.client, "x", 1, MSG_OOB));
    show_message(pair.server, 0, 0, MSG_OOB);
}
