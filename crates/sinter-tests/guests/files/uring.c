// io_uring, by its syscalls.
#include "case.h"

#include <arpa/inet.h>
#include <linux/io_uring.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

enum { PAGE = 4096, MORE = IORING_CQE_F_MORE };

static struct io_uring_params parameters;
static struct io_uring_sqe *sqes;
static char *queues;
static int ring, unsubmitted;

#define WORD(offset) (*(volatile unsigned *)(queues + parameters.offset))
#define PUT(operation, ...) put((struct io_uring_sqe){.opcode = IORING_OP_##operation, __VA_ARGS__})
#define RUN(...) ({ PUT(__VA_ARGS__); next().res; })
#define AT(pointer) .addr = (long)(pointer)
#define MILLISECONDS(count) AT((&(struct timespec){(count) / 1000, (count) % 1000 * 1000000})), .len = 1

static void set_up(int size) {
    needs_linux(6, 1);
    ring = syscall(SYS_io_uring_setup, size, &parameters);
    if (ring < 0) skip("no io_uring");
    queues = MUST(mmap(NULL, parameters.sq_off.array + 4 * size, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_CQ_RING));
    sqes = MUST(mmap(NULL, size * sizeof *sqes, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES));
}

static void put(struct io_uring_sqe entry) {
    unsigned index = WORD(sq_off.tail) & WORD(sq_off.ring_mask);
    sqes[index] = entry, WORD(sq_off.array + 4 * index) = index;
    __sync_synchronize(), WORD(sq_off.tail)++, unsubmitted++;
}

static long enter(int wanted, long milliseconds) {
    struct io_uring_getevents_arg options = {.ts = (long)&(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000}};
    int count = unsubmitted, flags = IORING_ENTER_GETEVENTS | IORING_ENTER_EXT_ARG | IORING_ENTER_SQ_WAKEUP;
    unsubmitted = 0;
    return syscall(SYS_io_uring_enter, ring, count, wanted, flags, &options, sizeof options);
}

static bool is_empty(void) { return WORD(cq_off.head) == WORD(cq_off.tail); }

static struct io_uring_cqe next(void) {
    while (unsubmitted || is_empty()) MUST(enter(1, 20000));
    __sync_synchronize();
    struct io_uring_cqe taken = ((struct io_uring_cqe *)(queues + parameters.cq_off.cqes))[WORD(cq_off.head) & WORD(cq_off.ring_mask)];
    __sync_synchronize(), WORD(cq_off.head)++;
    return taken;
}

// Prints the results of so many requests, whose data count from 0.
static void show_all(int count) {
    int results[count];
    for (int left = count; left--;) {
        struct io_uring_cqe taken = next();
        results[taken.user_data] = taken.res;
    }
    for (int index = 0; index < count; index++)
        results[index] < 0 ? printf("%s ", errno_name(-results[index])) : printf("%d ", results[index]);
    puts("");
}

static long enrol(int what, void *argument, int count) { return syscall(SYS_io_uring_register, ring, what, argument, count); }

static struct sockaddr_in address;

static int listening(void) {
    int listener = MUST(socket(AF_INET, SOCK_STREAM, 0));
    address = (struct sockaddr_in){AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}, {0}};
    MUST(bind(listener, (void *)&address, sizeof address)), MUST(listen(listener, 8));
    return listener;
}

CASE(files) {
    set_up(8);
    char text[16] = "", *block = aligned_alloc(PAGE, PAGE);
    struct statx status;
    int file = RUN(OPENAT, .fd = AT_FDCWD, AT("file"), .open_flags = O_RDWR | O_CREAT, .len = 0600);
    SHOW(RUN(WRITE, .fd = file, AT("hello"), .len = 5, .off = -1)), SHOW(lseek(file, 0, SEEK_CUR)), SHOW(RUN(FSYNC, .fd = file));
    SHOW(RUN(READV, .fd = file, AT(((struct iovec[]){{text + 3, 2}, {text, 8}})), .len = 2)), puts(text);
    SHOW(RUN(READ, .fd = file, AT(BAD_POINTER), .len = 1)), SHOW(RUN(READ, .fd = 99, AT(text), .len = 1));
    SHOW(RUN(MKDIRAT, .fd = AT_FDCWD, AT("folder"), .len = 0700));
    SHOW(RUN(RENAMEAT, .fd = AT_FDCWD, AT("file"), .len = AT_FDCWD, .addr2 = (long)"folder/file"));
    SHOW(RUN(STATX, .fd = AT_FDCWD, AT("folder/file"), .len = STATX_SIZE, .addr2 = (long)&status)), SHOW(status.stx_size);
    SHOW(enrol(IORING_REGISTER_BUFFERS, &(struct iovec){block, PAGE}, 1)), SHOW(enrol(IORING_REGISTER_FILES, (int[]){-1, file}, 2));
    // Without this flag the same requests are made on the spot.
    fcntl(file, F_SETFL, O_DIRECT), memset(block, 'x', PAGE);
    SHOW(RUN(CLOSE, .fd = file)), SHOW(RUN(WRITE_FIXED, .fd = 1, .flags = IOSQE_FIXED_FILE, AT(block), .len = PAGE, .off = PAGE));
    SHOW(RUN(READ_FIXED, .fd = 1, .flags = IOSQE_FIXED_FILE, AT(block), .len = PAGE)), puts(block);
    SHOW(RUN(READ_FIXED, .fd = 1, .flags = IOSQE_FIXED_FILE, AT(block + 1), .len = PAGE)), SHOW(RUN(FSYNC, .flags = IOSQE_FIXED_FILE));
    SHOW(RUN(UNLINKAT, .fd = AT_FDCWD, AT("folder/file"))), SHOW(access("folder/file", F_OK));
}

static void talk(void) {
    set_up(8);
    enum { BYTES = 8 << 20 };
    int listener = listening(), client = RUN(SOCKET, .fd = AF_INET, .off = SOCK_STREAM);
    PUT(ACCEPT, .fd = listener), SHOW(enter(1, 5));
    PUT(CONNECT, .fd = client, AT(&address), .off = sizeof address, .user_data = 1), show_all(2);
    int server = client + 1;
    char *sent = malloc(BYTES), *received = malloc(BYTES);
    for (int index = 0; index < BYTES; index++) sent[index] = index % 251;
    PUT(RECV, .fd = server, AT(received), .len = BYTES, .msg_flags = MSG_WAITALL);
    PUT(SEND, .fd = client, AT(sent), .len = BYTES, .msg_flags = MSG_WAITALL, .user_data = 1), show_all(2);
    SHOW(memcmp(sent, received, BYTES)), SHOW(RUN(RECV, .fd = server, AT(received), .len = 1, .msg_flags = MSG_DONTWAIT));
    struct iovec part = {received, 8};
    PUT(RECVMSG, .fd = client, AT((&(struct msghdr){.msg_iov = &part, .msg_iovlen = 1}))), MUST(enter(0, 0));
    part = (struct iovec){"reply", 6};
    PUT(SENDMSG, .fd = server, AT((&(struct msghdr){.msg_iov = &part, .msg_iovlen = 1})), .user_data = 1), show_all(2), puts(received);
    PUT(READ, .fd = server, AT(received), .len = 1), PUT(SHUTDOWN, .fd = client, .len = SHUT_WR, .user_data = 1), show_all(2);
    close(listener);
    SHOW(RUN(CONNECT, .fd = MUST(socket(AF_INET, SOCK_STREAM, 0)), AT(&address), .off = sizeof address));
}

CASE(connections, bypass) { talk(); }

CASE(connections_of_the_kernel, option=--local=off) { talk(); }

CASE(a_server_with_multishot_requests) {
    set_up(8);
    static char buffers[2][8];
    struct io_uring_buf_ring *provided = aligned_alloc(PAGE, PAGE);
    memset(provided, 0, PAGE);
    MUST(enrol(IORING_REGISTER_PBUF_RING, &(struct io_uring_buf_reg){.ring_addr = (long)provided, .ring_entries = 2, .bgid = 7}, 1));
    for (int index = 0; index < 2; index++) provided->bufs[index] = (struct io_uring_buf){(long)buffers[index], 8, index + 10, 0};
    provided->tail = 2;
    MUST(enrol(IORING_REGISTER_FILES, (int[]){-1, -1}, 2));
    PUT(ACCEPT, .fd = listening(), .ioprio = IORING_ACCEPT_MULTISHOT, .file_index = IORING_FILE_INDEX_ALLOC, .user_data = 9), MUST(enter(0, 0));
    int client;
    for (int round = 0; round < 2; round++) {
        MUST(connect(client = socket(AF_INET, SOCK_STREAM, 0), (void *)&address, sizeof address));
        struct io_uring_cqe taken = next();
        SHOW(taken.res), SHOW(taken.flags & MORE);
    }
    PUT(RECV, .fd = 1, .flags = IOSQE_FIXED_FILE | IOSQE_BUFFER_SELECT, .ioprio = IORING_RECV_MULTISHOT, .buf_group = 7), MUST(enter(0, 0));
    for (int round = 0; round < 3; round++) {
        MUST(write(client, "word", 4 - round));
        struct io_uring_cqe taken = next();
        printf("%d %d %d\n", taken.res, taken.flags >> 16, taken.flags & MORE);
    }
    SHOW(RUN(PROVIDE_BUFFERS, .fd = 2, AT(buffers), .len = 8, .off = 20, .buf_group = 8));
    PUT(RECV, .fd = 1, .flags = IOSQE_FIXED_FILE | IOSQE_BUFFER_SELECT, .buf_group = 8), SHOW(next().flags >> 16);
    SHOW(RUN(REMOVE_BUFFERS, .fd = 5, .buf_group = 8)), puts(buffers[1]);
    SHOW(RUN(CLOSE, .file_index = 2)), SHOW(read(client, buffers, 1));
}

CASE(datagrams_with_their_senders) {
    set_up(8);
    static char buffers[2][64];
    int receiver = MUST(socket(AF_INET, SOCK_DGRAM, 0)), sender = MUST(socket(AF_INET, SOCK_DGRAM, 0));
    close(listening()), MUST(bind(receiver, (void *)&address, sizeof address));
    CHECK(RUN(PROVIDE_BUFFERS, .fd = 2, AT(buffers), .len = 64) == 0);
    PUT(RECVMSG, .fd = receiver, AT(&(struct msghdr){.msg_namelen = 20}), .flags = IOSQE_BUFFER_SELECT, .ioprio = IORING_RECV_MULTISHOT);
    MUST(enter(0, 0));
    for (int round = 0; round < 2; round++) {
        MUST(sendto(sender, "a datagram that is longer than the rest of its buffer", round ? 40 : 3, 0, (void *)&address, sizeof address));
        struct io_uring_cqe taken = next();
        struct io_uring_recvmsg_out head;
        memcpy(&head, buffers[round], sizeof head);
        printf("%d %d %d %d %d %.28s\n", taken.res, taken.flags & MORE, head.namelen, head.payloadlen, head.flags, buffers[round] + 36);
    }
}

CASE(links_timeouts_and_cancellation) {
    set_up(8);
    int ends[2];
    char byte;
    MUST(pipe(ends));
#define WAITING READ, .fd = ends[0], AT(&byte), .len = 1
#define PUT_THIS(...) PUT(__VA_ARGS__)
    PUT_THIS(WAITING, .flags = IOSQE_IO_LINK), PUT(LINK_TIMEOUT, MILLISECONDS(5), .user_data = 1), show_all(2);
    PUT_THIS(WAITING, .flags = IOSQE_IO_LINK), PUT(LINK_TIMEOUT, MILLISECONDS(60000), .flags = IOSQE_IO_LINK, .user_data = 1);
    PUT(NOP, .user_data = 2), PUT(WRITE, .fd = ends[1], AT("x"), .len = 1, .user_data = 3), show_all(4);
    PUT(READ, .fd = 99, .flags = IOSQE_IO_LINK), PUT(NOP, .user_data = 1), show_all(2);
    PUT(TIMEOUT, MILLISECONDS(1), .flags = IOSQE_IO_HARDLINK), PUT(NOP, .user_data = 1), show_all(2);
    PUT(TIMEOUT, MILLISECONDS(60000), .off = 1), PUT(NOP, .user_data = 1), show_all(2);
    PUT(TIMEOUT, MILLISECONDS(60000)), PUT(TIMEOUT_REMOVE, .user_data = 1), show_all(2);
    PUT_THIS(WAITING), PUT(ASYNC_CANCEL, .user_data = 1), PUT(ASYNC_CANCEL, .addr = 77, .user_data = 2), show_all(3);
    PUT_THIS(WAITING), PUT(POLL_ADD, .fd = ends[0], .poll32_events = POLLIN, .user_data = 1);
    PUT(ASYNC_CANCEL, .fd = ends[0], .cancel_flags = IORING_ASYNC_CANCEL_FD | IORING_ASYNC_CANCEL_ALL, .user_data = 2), show_all(3);
    PUT(NOP, .flags = IOSQE_IO_LINK | IOSQE_CQE_SKIP_SUCCESS, .user_data = 9), PUT(NOP, .user_data = 0), show_all(1);
    PUT(NOP, .flags = IOSQE_IO_LINK), put((struct io_uring_sqe){.opcode = 250, .user_data = 1}), show_all(2);
    SHOW(is_empty());
}

CASE(a_drain_waits_for_earlier_requests) {
    set_up(8);
    PUT(TIMEOUT, MILLISECONDS(10)), PUT(NOP, .flags = IOSQE_IO_DRAIN, .user_data = 1), PUT(NOP, .user_data = 2);
    SHOW(next().user_data), SHOW(next().user_data + next().user_data);
}

static int gate[2];

static void *write_later(void *unused) { return sleep_ms(10), MUST(write(gate[1], "x", 1)), unused; }

CASE(completions_come_outside_the_call) {
    set_up(8);
    int counter = MUST(eventfd(0, 0)), epoll = MUST(epoll_create1(0));
    struct epoll_event event = {EPOLLIN, {0}};
    eventfd_t count;
    MUST(pipe(gate)), MUST(enrol(IORING_REGISTER_EVENTFD, &counter, 1)), MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, ring, &event));
    for (int way = 0; way < 3; way++) {
        char byte = 0;
        PUT(READ, .fd = gate[0], AT(&byte), .len = 1), MUST(enter(0, 0)), SHOW(epoll_wait(epoll, &event, 1, 0));
        pthread_t writer = start_thread(write_later, NULL);
        if (way == 0) MUST(eventfd_read(counter, &count));
        if (way == 1) while (epoll_wait(epoll, &event, 1, 20000) != 1) CHECK(errno == EINTR);
        if (way == 2) for (long end = now_ms() + 20000; is_empty();) CHECK(now_ms() < end);
        SHOW(is_empty()), SHOW(next().res), SHOW(byte), join_thread(writer);
    }
    PUT(POLL_ADD, .fd = gate[0], .poll32_events = POLLIN, .len = IORING_POLL_ADD_MULTI), MUST(enter(0, 0));
    for (int round = 0; round < 2; round++) write_later(NULL), SHOW(next().flags & MORE), MUST(read(gate[0], &count, 1));
    PUT(POLL_REMOVE, .user_data = 1), show_all(2);
}

CASE(a_full_queue_loses_nothing) {
    set_up(2);
    for (int index = 0; index < 10; index++) PUT(NOP, .user_data = index), MUST(enter(0, 0));
    SHOW(WORD(sq_off.flags) & IORING_SQ_CQ_OVERFLOW);
    for (unsigned index = 0; index < 10; index++) CHECK(next().user_data == index);
    SHOW(WORD(sq_off.flags) & IORING_SQ_CQ_OVERFLOW);
}

CASE(a_polled_queue) {
    parameters.flags = IORING_SETUP_SQPOLL;
    set_up(2);
    SHOW(RUN(WRITE, .fd = MUST(creat("file", 0600)), AT("x"), .len = 1));
}

static void ignore(int signal) { (void)signal; }

CASE(errors) {
    set_up(2);
    SHOW(syscall(SYS_io_uring_setup, 0, &(struct io_uring_params){0})), SHOW(syscall(SYS_io_uring_setup, 1, BAD_POINTER));
    SHOW(syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){.flags = 1u << 31}));
    SHOW(syscall(SYS_io_uring_enter, 1, 0, 0, 0, NULL, 0)), SHOW(enrol(IORING_UNREGISTER_FILES, NULL, 0)), SHOW(fcntl(ring, F_GETFD));
    SHOW(enrol(IORING_REGISTER_FILES, &ring, 1)), SHOW(enrol(IORING_REGISTER_EVENTFD, &ring, 1)), SHOW(read(ring, &ring, 1));
    PUT(NOP, .user_data = 0), WORD(sq_off.array) = 99, SHOW(enter(0, 0)), SHOW(WORD(sq_off.dropped));
    signal(SIGALRM, ignore), ualarm(5000, 5000), SHOW(enter(1, 20000)), ualarm(0, 0);
}

CASE(the_probe_is_true, sinter-only) {
    set_up(2);
    struct io_uring_probe *probe = calloc(1, sizeof *probe + 256 * sizeof *probe->ops);
    MUST(enrol(IORING_REGISTER_PROBE, probe, 256));
    CHECK(probe->ops[IORING_OP_RECV].flags && !probe->ops[IORING_OP_SPLICE].flags);
    for (int number = 0; number < 256; number++)
        if (!probe->ops[number].flags) put((struct io_uring_sqe){.opcode = number}), CHECK(next().res == -EINVAL);
}

// Each field is small, or leads into the ring's own memory.
CASE(random_entries_do_no_harm, sinter-only) {
    MUST(mkdir("jail", 0777)), MUST(chroot("jail")), MUST(chdir("/")), signal(SIGPIPE, SIG_IGN);
    set_up(8);
    CHECK(reap(CHILD({
        int ends[2];
        char *room = MUST(mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        MUST(pipe(ends)), MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends)), MUST(enrol(IORING_REGISTER_FILES, ends, 2));
        for (int round = 0; round < 4000; round++) {
            struct io_uring_sqe entry = {.opcode = rand() % 60, .flags = rand() & rand() & 0x7d, .ioprio = rand() & rand() & 3};
            entry.fd = entry.flags & IOSQE_FIXED_FILE ? rand() % 3 : ring + rand() % 6, entry.user_data = rand() % 4;
            entry.addr = rand() % 4 ? (long)room + rand() % 64 : rand() % 4, entry.len = rand() % 4, entry.off = rand() % 3 - 1;
            entry.rw_flags = rand() % 2 * (1u << rand() % 32), entry.buf_group = rand() % 2, entry.file_index = rand() % 4 - 1;
            if (entry.opcode != IORING_OP_SOCKET) put(entry);
            if (unsubmitted == 4) enter(0, 0), WORD(cq_off.head) = WORD(cq_off.tail) + rand() % 3 - 1, WORD(sq_off.tail) = WORD(sq_off.head);
        }
    })) == 0);
}

static void *submit_and_end(void *unused) {
    static char byte;
    return PUT(READ, .fd = gate[0], AT(&byte), .len = 1), MUST(enter(0, 0)), unused;
}

CASE(requests_end_with_their_thread, sinter-only) {
    set_up(2), MUST(pipe(gate)), join_thread(start_thread(submit_and_end, NULL));
    CHECK(next().res == -ECANCELED);
}

CASE(a_ring_outlasts_root, root) {
    static char block[8];
    int counter = MUST(eventfd(0, 0));
    eventfd_t count;
    set_up(2), MUST(pipe(gate)), SHOW(RUN(NOP, .user_data = 0));
    MUST(enrol(IORING_REGISTER_FILES, (int[]){-1, gate[0]}, 2)), close(gate[0]);
    MUST(enrol(IORING_REGISTER_EVENTFD, &counter, 1)), SHOW(RUN(PROVIDE_BUFFERS, .fd = 1, AT(block), .len = 7, .buf_group = 3));
    MUST(setuid(65534)), MUST(eventfd_read(counter, &count));
    PUT(READ, .fd = 1, .flags = IOSQE_FIXED_FILE | IOSQE_BUFFER_SELECT, .len = 7, .buf_group = 3), MUST(enter(0, 0));
    MUST(write(gate[1], "moved", 5)), SHOW(next().res), puts(block), MUST(eventfd_read(counter, &count));
}

CASE(a_child_gives_up_root_beside_a_ring, root) {
    set_up(2);
    MUST(epoll_ctl(MUST(epoll_create1(0)), EPOLL_CTL_ADD, ring, &(struct epoll_event){EPOLLIN, {0}}));
    show_end(CHILD(SHOW(setuid(65534))));
    SHOW(RUN(NOP, .user_data = 0));
}

static char *pages(void *at, int count) {
    return MUST(mmap(at, count * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0));
}

// Prints five bytes of the registered buffer, and replaces them.
static void exchange_fixed(char *address, const char *new) {
    int ends[2];
    char text[6] = "";
    MUST(pipe(ends)), SHOW(RUN(WRITE_FIXED, .fd = ends[1], AT(address), .len = 5)), MUST(read(ends[0], text, 5)), puts(text);
    MUST(write(ends[1], new, 5)), SHOW(RUN(READ_FIXED, .fd = ends[0], AT(address), .len = 5));
}

CASE(registered_buffers_are_pinned) {
    set_up(8);
    char *first = pages(NULL, 4), *moved = pages(NULL, 1), *edge = first + PAGE - 2;
    MUST(mprotect(first + 3 * PAGE, PAGE, PROT_READ)), SHOW(enrol(IORING_REGISTER_BUFFERS, &(struct iovec){first, 4 * PAGE}, 1));
    MUST(enrol(IORING_REGISTER_BUFFERS, &(struct iovec){first + 8, 3 * PAGE - 8}, 1)), memcpy(edge, "first", 5);
    MUST(mremap(first + PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, moved));
    exchange_fixed(edge, "moved"), printf("%.2s %s\n", edge, moved);
    MUST(munmap(moved, PAGE)), pages(moved, 1), exchange_fixed(edge, "unmap"), SHOW(*moved);
    pages(first, 2), exchange_fixed(edge, "cover"), SHOW(*edge);
    memcpy(first + 2 * PAGE, "third", 5), MUST(madvise(first + 2 * PAGE, PAGE, MADV_DONTNEED));
    exchange_fixed(first + 2 * PAGE, "empty"), SHOW(first[2 * PAGE]), exchange_fixed(edge, "again");
    SHOW(RUN(READ_FIXED, .fd = 0, AT(first), .len = 1)), SHOW(enrol(IORING_UNREGISTER_BUFFERS, NULL, 0));
    SHOW(RUN(WRITE_FIXED, .fd = 1, AT(edge), .len = 1)), SHOW(*edge);
}

CASE(priorities) {
    set_up(8);
    char *block = pages(NULL, 1);
    int file = MUST(open("file", O_RDWR | O_CREAT, 0600)), before = syscall(SYS_ioprio_get, 1, 0);
    fcntl(file, F_SETFL, O_DIRECT);
    for (int class = 0; class < 5; class++) SHOW(RUN(WRITE, .fd = file, AT(block), .len = PAGE, .ioprio = class << 13 | 3));
    SHOW(syscall(SYS_ioprio_get, 1, 0) == before);
    if (setuid(65534) == 0) CHECK(RUN(READ, .fd = file, AT(block), .len = PAGE, .ioprio = 1 << 13) == -EPERM);
}

CASE(a_time_need_not_be_normalised) {
    set_up(8);
    PUT(TIMEOUT, AT((&(struct timespec){0, 1000000000000})), .len = 1, .user_data = 0);
    PUT(TIMEOUT_REMOVE, .user_data = 1), PUT(TIMEOUT, AT((&(struct timespec){-1, 0})), .len = 1, .user_data = 2), show_all(3);
}

CASE(opening_a_fifo_does_not_wait) {
    set_up(8);
    MUST(mkfifo("fifo", 0600));
    SHOW(RUN(OPENAT, .fd = AT_FDCWD, AT("fifo"), .open_flags = O_WRONLY) == -ENXIO);
    SHOW(fcntl(RUN(OPENAT, .fd = AT_FDCWD, AT("fifo")), F_GETFL) & O_NONBLOCK);
}

CASE(a_multishot_poll_follows_a_file_of_the_hosts) {
    set_up(8);
    MUST(mkfifo("fifo", 0600));
    int fifo = MUST(open("fifo", O_RDWR));
    PUT(POLL_ADD, .fd = fifo, .poll32_events = POLLIN, .len = IORING_POLL_ADD_MULTI), MUST(enter(0, 0));
    for (int round = 0; round < 3; round++) MUST(write(fifo, "x", 1)), SHOW(next().flags & MORE), MUST(read(fifo, &(char){0}, 1));
}
