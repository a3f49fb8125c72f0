// Peers and strangers that do their worst to a pod's channels. Each case plays that part itself.
// case: outside sinter-only root
#include "channels.h"

#include <linux/userfaultfd.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/ptrace.h>
#include <sys/user.h>

enum { RING_BYTES = 4 << 20, FILE_BYTES = 4096 + 2 * RING_BYTES };
// Words of a channel's first page. The offerer writes the first ring.
enum { STATE = 0, ORIGIN = 1, START = 2, HEAD = 16, WINDOW = 34, SECOND_RING = 64 };
enum { READY = 1, STARTED = 2 };

static void scribble(struct pod server, struct pod client) {
    int files[2];
    hear(client.control);
    CHECK(open_channels(files, 2) == 2);
    FAILS(ftruncate(files[0], 0), EPERM);
    for (int i = 0; i < 4096; i++) bytes[i] = byte_at(i) | 0x40;
    CHECK(pwrite(files[0], bytes, 4096, 0) == 4096);
    close(files[0]), close(files[1]);
    end_callers(server, client);
}

CASE(a_corrupt_ring_harms_only_its_connection) {
    setenv("SERVED", "1", 1);
    each_family("echo_server", "two_callers", scribble);
}

static int receive_files(int fd, void *message, int *files) {
    _Alignas(struct cmsghdr) char control[64];
    struct msghdr header = {NULL, 0, &(struct iovec){message, 32}, 1, control, sizeof control, 0};
    if (MUST(recvmsg(fd, &header, MSG_CMSG_CLOEXEC)) == 0) return 0;
    struct cmsghdr *item = CMSG_FIRSTHDR(&header);
    memcpy(files, CMSG_DATA(item), item->cmsg_len - CMSG_LEN(0));
    return (item->cmsg_len - CMSG_LEN(0)) / sizeof(int);
}

static void send_files(int fd, const void *message, const int *files, int count) {
    _Alignas(struct cmsghdr) char control[64] = {0};
    struct msghdr header = {NULL, 0, &(struct iovec){(void *)message, 32}, 1, control, CMSG_SPACE(count * sizeof(int)), 0};
    *CMSG_FIRSTHDR(&header) = (struct cmsghdr){CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&header)), files, count * sizeof(int));
    // A monitor may take its offer back at any time.
    CHECK(sendmsg(fd, &header, MSG_NOSIGNAL) != -1 || errno == EPIPE);
}

static struct name door(const char *role, int number) {
    sprintf(bytes, "@sinter/%x/%s/%d", PORT, role, number);
    return local(bytes);
}

static int sealed(long size) {
    int file = MUST(memfd_create("forged", MFD_ALLOW_SEALING | MFD_CLOEXEC));
    MUST(ftruncate(file, size));
    MUST(fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL));
    return file;
}

// A proof that the holder of `fd` has made `file`.
static int prove(int fd, int file) {
    struct stat status;
    int set = MUST(epoll_create1(EPOLL_CLOEXEC)), name = MUST(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    MUST(fstat(file, &status));
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, name, &(struct epoll_event){0, {.u64 = 0}}));
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){0, {.u64 = status.st_ino << 2 | 2}}));
    sprintf(bytes, "/proc/self/fdinfo/%d", set);
    return MUST(open(bytes, O_RDONLY | O_CLOEXEC));
}

HELPER(bulk_writer) {
    int fd = MUST(accept(listen_and_tell(), NULL, NULL));
    hear(CONTROL);
    write_run(fd, &(long){0}, 200000);
    hear(fd);
    hear(CONTROL);
}

// Its monitor opens a door only at the first write, after the server's offer.
HELPER(patient_reader) {
    int fd = MUST(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
    FAILS(connect_to(fd, address()), EINPROGRESS);
    pause_here();
    MUST(fcntl(fd, F_SETFL, 0));
    tell(fd);
    pause_here();
    CHECK(read_to_end(fd, 0) == 200000);
}

// A stranger has the first door of the clients, and so gets the server's offer. It answers that itself, and passes it on
// to the real client with a socket of its own for the answer.
CASE(a_stranger_at_the_door_gets_nothing) {
    setenv("FAMILY", "tcp", 1);
    int squatted = bound(SOCK_DGRAM | SOCK_CLOEXEC, door("client", 0)), offered[5], found[5];
    struct pod server = start("bulk_writer");
    hear(server.control);
    struct pod client = start("patient_reader");
    hear(client.control);
    tell(server.control);
    uint64_t offer[4];
    CHECK(receive_files(squatted, offer, offered) == 2);

    int file = sealed(FILE_BYTES), page = sealed(4096);
    int proofs[] = {offered[0], prove(unix_pair(SOCK_STREAM | SOCK_CLOEXEC).client, file)}, doorbell = MUST(eventfd(0, EFD_CLOEXEC));
    for (int i = 0; i < 2; i++)
        send_files(offered[1], (uint64_t[]){offer[0], 1, 0, 0}, (int[]){proofs[i], file, page, doorbell, doorbell}, 5);
    await(offered[1], POLLRDHUP);
    CHECK(bytes_held_by(file) == 0);

    tell(client.control), hear(client.control);
    struct pair reply = unix_pair(SOCK_SEQPACKET | SOCK_CLOEXEC);
    send_files(connected(SOCK_DGRAM | SOCK_CLOEXEC, door("client", 1)), offer, (int[]){offered[0], reply.server}, 2);
    close(reply.server);
    CHECK(receive_files(reply.client, offer, found) == 0);

    tell(client.control), tell(server.control);
    CHECK(reap(server.pid) == 0 && reap(client.pid) == 0);
}

// With a door that never answers, a writer that waits only for edges still gets all its bytes through.
HELPER(edge_writer) {
    int fd = MUST(accept4(listen_and_tell(), NULL, NULL, SOCK_NONBLOCK)), set = MUST(epoll_create1(0));
    struct epoll_event event = {EPOLLOUT | EPOLLET, {0}};
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    for (int i = 0; i < 1 << 20; i++) bytes[i] = byte_at(i);
    for (long offset = 0, count; offset < 1 << 20; offset += count) {
        CHECK(epoll_wait(set, &event, 1, -1) == 1);
        for (count = 0; offset + count < 1 << 20;) {
            long sent = write(fd, bytes + offset + count, (1 << 20) - offset - count);
            if (sent == -1 && errno == EAGAIN) break;
            count += MUST(sent);
        }
    }
}

CASE(a_silent_door_stops_no_writer) {
    setenv("FAMILY", "tcp", 1);
    int squatted = bound(SOCK_DGRAM | SOCK_CLOEXEC, door("client", 0));
    struct pod server = start("edge_writer");
    hear(server.control);
    CHECK(read_to_end(connected(SOCK_STREAM, address()), 0) == 1 << 20);
    CHECK(ready(squatted) & POLLIN && reap(server.pid) == 0);
}

// One thread serves all, so whatever holds it up holds up every connection. It echoes a dot, closes at a q, and
// answers any other byte with so many KiB.
HELPER(event_loop) {
    struct pollfd entries[8] = {{CONTROL, POLLIN, 0}, {listen_and_tell(), POLLIN, 0}};
    for (int count = 2; MUST(poll(entries, count, -1)), !entries[0].revents;) {
        for (int i = 2; i < count; i++) {
            unsigned char asked;
            if (!entries[i].revents) continue;
            if (read(entries[i].fd, &asked, 1) != 1 || asked == 'q') close(entries[i].fd), entries[i].fd = -1;
            else send(entries[i].fd, asked == '.' ? "." : bytes, asked == '.' ? 1 : asked << 10, MSG_NOSIGNAL);
        }
        if (entries[1].revents) entries[count++] = (struct pollfd){MUST(accept(entries[1].fd, NULL, NULL)), POLLIN, 0};
    }
}

// A client on plain Linux that has answered the server's offer as a monitor would.
struct impostor {
    struct pod server;
    int fd, file, page, doorbells[2], bystander;
    // How many bytes it had sent when it answered.
    long sent;
    volatile uint64_t *words;
};

// Its doorbells sleep in a read and in a write, and it asks for one at every post.
static struct impostor impersonate(void) {
    setenv("FAMILY", "tcp", 1);
    int squatted = bound(SOCK_DGRAM | SOCK_CLOEXEC, door("client", 0)), offered[5];
    struct impostor it = {.server = start("event_loop"), .file = sealed(FILE_BYTES), .page = sealed(4096)};
    hear(it.server.control);
    it.fd = connected(SOCK_STREAM, address()), it.bystander = connected(SOCK_STREAM, address());
    it.words = MUST(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, it.file, 0));
    it.words[WINDOW] = 128 << 10;
    CHECK(pwrite(it.page, &(uint64_t){2}, 8, (128 + 96) * 8) == 8);
    for (int i = 0; i < 2; i++) it.doorbells[i] = MUST(eventfd(0, EFD_CLOEXEC));
    // An offer that is not answered within a second is followed by another.
    while (it.words[SECOND_RING + WINDOW] == 0) {
        uint64_t offer[4];
        while (!(ready(squatted) & POLLIN)) tell(it.fd), hear(it.fd), it.sent++;
        CHECK(receive_files(squatted, offer, offered) == 2);
        int files[] = {prove(it.fd, it.file), it.file, it.page, it.doorbells[0], it.doorbells[1]};
        send_files(offered[1], (uint64_t[]){offer[0], 1, 0, 0}, files, 5);
        await(offered[1], POLLRDHUP);
    }
    close(squatted);
    it.words[STATE] = READY;
    return it;
}

// Asks through the kernel, and waits for the reply to be in the ring.
static void ask(struct impostor *it, unsigned char asked) {
    uint32_t tail = (it->words[STATE] >> 32) + (asked == '.' ? 1 : asked << 10);
    CHECK(write(it->fd, &asked, 1) == 1);
    while (it->words[STATE] >> 32 != tail) sleep_ms(1);
}

static void expect_service(struct impostor *it) { tell(it->bystander), hear(it->bystander); }

static void end_server(struct impostor *it) {
    expect_service(it);
    tell(it->server.control);
    CHECK(reap(it->server.pid) == 0);
}

CASE(a_doorbell_holds_up_nobody) {
    struct impostor it = impersonate();
    ask(&it, '.'), expect_service(&it);
    MUST(eventfd_write(it.doorbells[1], UINT64_MAX - 1));
    ask(&it, '.'), expect_service(&it);
    await(it.doorbells[1], POLLOUT);
    end_server(&it);
}

CASE(a_kept_file_keeps_none_of_the_pods_memory) {
    struct impostor it = impersonate();
    ask(&it, 200);
    CHECK(bytes_held_by(it.file) >= 200 << 10 && write(it.fd, "q", 1) == 1);
    while (bytes_held_by(it.file) > 4096) sleep_ms(50);
    end_server(&it);
}

// The peer says that it has written a byte where the file has no page.
CASE(a_reader_makes_no_page_for_its_peer) {
    struct impostor it = impersonate();
    volatile uint64_t *ring = it.words + SECOND_RING;
    ring[ORIGIN] = RING_BYTES / 2, ring[START] = it.sent, ring[STATE] = 1ul << 32 | STARTED;
    CHECK(pwrite(it.page, (uint64_t[]){1, 1}, 16, 0) == 16);
    MUST(eventfd_write(it.doorbells[0], 1)), MUST(eventfd_read(it.doorbells[0], &(eventfd_t){0}));
    while (ring[HEAD] != 1) sleep_ms(1);
    CHECK(bytes_held_by(it.file) == 4096);
    end_server(&it);
}

static int faults;
static char *missing;

static void *write_missing(void *file) { return (void *)pwrite((long)file, missing, 1, FILE_BYTES - 1); }
static void *take_missing(void *set) { return (void *)(long)epoll_wait((long)set, (void *)missing, 1, -1); }

// Has a thread sleep in a page fault in the middle of a call, with the locks that the call holds, until `faults` is closed.
static void sleep_in(void *(*call)(void *), int fd) {
    if (!missing) {
        if ((faults = syscall(SYS_userfaultfd, O_CLOEXEC)) == -1) skip("there is no userfaultfd");
        missing = MUST(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        MUST(ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}));
        MUST(ioctl(faults, UFFDIO_REGISTER, &(struct uffdio_register){{(long)missing, 4096}, UFFDIO_REGISTER_MODE_MISSING, 0}));
    }
    start_thread(call, (void *)(long)fd);
    CHECK(read(faults, &(struct uffd_msg){0}, sizeof(struct uffd_msg)) > 0);
}

static glob_t list_threads(pid_t space) {
    glob_t threads;
    sprintf(bytes, "/proc/%d/task/*/stat", space);
    CHECK(glob(bytes, 0, NULL, &threads) == 0);
    return threads;
}

// How many threads of a space are in one of these states.
static int count_threads(pid_t space, const char *states) {
    glob_t threads = list_threads(space);
    int count = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *stat = fopen(threads.gl_pathv[i], "r");
        char state;
        count += stat && fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && strchr(states, state);
        if (stat) fclose(stat);
    }
    globfree(&threads);
    return count;
}

// Waits until so many threads of the pod sleep where no signal wakes them.
static void await_stuck(int wanted) {
    pid_t space;
    CHECK(list_spaces(&space, 1) == 1);
    while (count_threads(space, "D") < wanted) sleep_ms(20);
}

// The peer holds the lock of the file, which freeing its pages takes, and that of an epoll instance, which the last close
// of a doorbell takes.
CASE(locked_files_hold_up_nobody) {
    struct impostor it = impersonate();
    int set = MUST(epoll_create1(0));
    for (int i = 0; i < 2; i++) MUST(epoll_ctl(set, EPOLL_CTL_ADD, it.doorbells[i], &(struct epoll_event){0})), close(it.doorbells[i]);
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, it.bystander, &(struct epoll_event){EPOLLOUT, {0}}));
    sleep_in(take_missing, set), sleep_in(write_missing, it.file);
    ask(&it, 100);
    it.words[HEAD] = it.words[STATE] >> 32;
    await_stuck(1), expect_service(&it);
    // The ring is being freed, so this reply comes through the kernel.
    CHECK(write(it.fd, "\x64", 1) == 1 && recv(it.fd, bytes, 100 << 10, MSG_WAITALL) == 100 << 10);
    CHECK(write(it.fd, "q", 1) == 1 && read(it.fd, bytes, 1) == 0);
    await_stuck(4), expect_service(&it);
    end_server(&it);
    close(faults);
}

// The last close of this socket waits for an hour.
static int lingering(void) {
    struct pair pair = tcp_pair();
    MUST(set_option(pair.client, SOL_SOCKET, SO_SNDBUF, 4096));
    fill(pair.client, 65536);
    MUST(setsockopt(pair.client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 3600}, sizeof(struct linger)));
    return pair.client;
}

HELPER(late_echo_server) {
    int listener = listen_and_tell();
    for (int i = 0; i < 3; i++) start_thread(echo, (void *)(long)MUST(accept(listener, NULL, NULL)));
    hear(CONTROL);
}

CASE(slow_descriptors_hold_up_no_handshake) {
    setenv("FAMILY", "tcp", 1), setenv("SERVED", "2", 1);
    struct pod server = start("late_echo_server");
    hear(server.control);
    int first = connected(SOCK_STREAM | SOCK_CLOEXEC, address()), files[2];
    tell(first), hear(first);
    int knocker = connected(SOCK_DGRAM | SOCK_CLOEXEC, door("server", 0));
    // The monitor must not get them before this process has closed its own.
    pid_t space;
    CHECK(list_spaces(&space, 1) == 1 && kill(space, SIGSTOP) == 0);
    while (count_threads(space, "RSD") != 0) sleep_ms(1);
    for (int i = 0; i < 4; i++) {
        int fd = lingering();
        send_files(knocker, (uint64_t[4]){0}, &fd, 1);
        close(fd);
    }
    kill(space, SIGCONT);
    struct pod client = start("two_callers");
    hear(client.control);
    CHECK(open_channels(files, 2) == 2);
    end_callers(server, client);
}

// A parent that listens leaves the home space to its child, and so outlives it. That is where a recall is answered.
HELPER(resender) {
    int listener = listen_and_tell();
    pid_t child = CHILD(write_run(warmed(MUST(accept(listener, NULL, NULL)), true), &(long){0}, 50000); pause_here());
    CHECK(reap(child) == SIGKILL);
}

HELPER(recaller) {
    int fd = call();
    long offset = 0, count;
    pause_here();
    MUST(set_option(fd, SOL_SOCKET, SO_TIMESTAMP, 1));
    tell(CONTROL);
    while ((count = read(fd, bytes, sizeof bytes)) > 0)
        for (long i = 0; i < count; i++) CHECK(bytes[i] == byte_at(offset++));
    CHECK(offset == 50000 || count == -1);
}

// Traces a space up to the call that sends the ring's bytes again, or until the client has given up on that, and kills it.
// Its other threads first run into some call, since a kill in the monitor's own instructions ends the pod.
static void kill_in_resend(pid_t space, struct pod client) {
    glob_t threads = list_threads(space);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        pid_t thread = atoi(strstr(threads.gl_pathv[i], "task/") + 5);
        if (ptrace(PTRACE_SEIZE, thread, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE) == 0) ptrace(PTRACE_INTERRUPT, thread, 0, 0);
    }
    tell(client.control);
    for (bool is_due = false, is_still = false; !is_still;) {
        is_due |= ready(client.control) & POLLIN;
        is_still = is_due && count_threads(space, "RD") == 0;
        int status;
        for (pid_t thread; (thread = waitpid(-1, &status, __WALL | WNOHANG)) > 0;) {
            struct user_regs_struct call;
            if (ptrace(PTRACE_GETREGS, thread, 0, &call) == -1) continue;
            bool is_call = status >> 8 == (SIGTRAP | 0x80);
            is_due |= is_call && call.orig_rax == SYS_sendto && call.rdx == 50000;
            if (is_due && is_call && (long)call.orig_rax != -1 && call.orig_rax != SYS_rt_sigreturn && call.orig_rax != SYS_arch_prctl) continue;
            ptrace(PTRACE_SYSCALL, thread, 0, is_call || status >> 16 ? 0 : WSTOPSIG(status));
            is_still = false;
        }
        sched_yield();
    }
    kill(space, SIGKILL);
}

CASE(a_kill_in_a_resend_harms_only_that_connection, notices) {
    setenv("FAMILY", "tcp", 1);
    struct pod server = start("resender");
    hear(server.control);
    pid_t home;
    CHECK(list_spaces(&home, 1) == 1);
    struct pod client = start("recaller");
    hear(server.control), hear(client.control);
    expect_channel();
    CHECK(reap(CHILD(kill_in_resend(home, client))) == 0);
    CHECK(reap(server.pid) == 0 && reap(client.pid) == 0);
}
