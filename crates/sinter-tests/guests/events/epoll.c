// epoll over pipes, eventfds and the host's files.
#include "case.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

static int control(int epoll, int operation, int fd, uint32_t events, int tag) {
    return epoll_ctl(epoll, operation, fd, &(struct epoll_event){events, {.u64 = tag}});
}

static void report(int epoll, int room, int timeout_ms) {
    struct epoll_event events[8];
    int count = MUST(epoll_wait(epoll, events, room, timeout_ms));
    printf("%d ready:", count);
    for (int i = 0; i < count; i++) printf(" %d=%#x", (int)events[i].data.u64, events[i].events);
    puts("");
}

CASE(triggers) {
    uint32_t modes[] = {0, EPOLLET, EPOLLONESHOT};
    for (int i = 0; i < 3; i++) {
        int epoll = MUST(epoll_create1(0)), ends[2];
        MUST(pipe(ends));
        MUST(control(epoll, EPOLL_CTL_ADD, ends[0], EPOLLIN | modes[i], 1));
        for (int round = 0; round < 2; round++) {
            MUST(write(ends[1], "x", 1));
            report(epoll, 8, 0), report(epoll, 8, 0);
        }
        MUST(control(epoll, EPOLL_CTL_MOD, ends[0], EPOLLIN | modes[i], 2));
        report(epoll, 8, 0);
        close(ends[1]);
        report(epoll, 8, 0);
    }
}

CASE(order_and_rotation) {
    int epoll = MUST(epoll_create1(0)), fds[4];
    for (int i = 0; i < 4; i++) MUST(control(epoll, EPOLL_CTL_ADD, fds[i] = eventfd(0, 0), EPOLLIN, i));
    for (int i = 4; i--;) MUST(eventfd_write(fds[i], 1));
    for (int i = 0; i < 3; i++) report(epoll, 3, 0);
    MUST(control(epoll, EPOLL_CTL_DEL, fds[2], 0, 0));
    SHOW(control(epoll, EPOLL_CTL_MOD, fds[2], EPOLLIN, 0));
    report(epoll, 8, 0);
    MUST(control(epoll, EPOLL_CTL_ADD, fds[2], EPOLLOUT, 7));
    SHOW(epoll_wait(epoll, BAD_POINTER, 8, 0));
    report(epoll, 8, 0);
}

CASE(entries_follow_the_description) {
    int epoll = MUST(epoll_create1(0)), first = eventfd(1, 0), second = dup(first);
    MUST(control(epoll, EPOLL_CTL_ADD, first, EPOLLIN, 1));
    MUST(control(epoll, EPOLL_CTL_ADD, second, EPOLLIN, 2));
    close(first);
    CHECK(eventfd(1, 0) == first);
    SHOW(control(epoll, EPOLL_CTL_DEL, first, 0, 0));
    report(epoll, 8, 0);
    close(second);
    report(epoll, 8, 0);
}

CASE(refusals) {
    int epoll = MUST(epoll_create1(0)), fd = eventfd(0, 0), file = MUST(open("file", O_CREAT | O_RDWR, 0600));
    SHOW(epoll_create(0));
    SHOW(epoll_create1(O_NONBLOCK));
    SHOW(control(epoll, EPOLL_CTL_ADD, file, EPOLLIN, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, epoll, EPOLLIN, 0));
    SHOW(control(fd, EPOLL_CTL_ADD, epoll, EPOLLIN, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLEXCLUSIVE, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, fd, EPOLLIN, 0));
    SHOW(control(epoll, EPOLL_CTL_MOD, fd, EPOLLIN, 0));
    SHOW(control(epoll, 9, fd, EPOLLIN, 0));
    SHOW(syscall(SYS_epoll_wait, epoll, NULL, 0, 0));
}

CASE(nested) {
    int chain[6], fd = eventfd(0, 0);
    for (int i = 0; i < 6; i++) chain[i] = MUST(epoll_create1(0));
    MUST(control(chain[0], EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLET, 9));
    for (int i = 1; i < 5; i++) SHOW(control(chain[i], EPOLL_CTL_ADD, chain[i - 1], EPOLLIN, i));
    CHECK(control(chain[5], EPOLL_CTL_ADD, chain[4], EPOLLIN, 5) == -1);
    SHOW(control(chain[0], EPOLL_CTL_ADD, chain[2], EPOLLIN, 0));
    pid_t child = CHILD(sleep_ms(10); eventfd_write(fd, 1));
    report(chain[4], 8, -1);
    SHOW(poll(&(struct pollfd){chain[0], POLLIN, 0}, 1, 0));
    report(chain[0], 8, 0), report(chain[4], 8, 0);
    reap(child);
}

CASE(host_and_local_together) {
    MUST(mkfifo("fifo", 0600));
    int epoll = MUST(epoll_create1(0)), fifo = MUST(open("fifo", O_RDWR)), fd = eventfd(0, 0);
    MUST(control(epoll, EPOLL_CTL_ADD, fifo, EPOLLIN, 1));
    MUST(control(epoll, EPOLL_CTL_ADD, fd, EPOLLIN, 2));
    report(epoll, 8, 5);
    MUST(eventfd_write(fd, 1));
    MUST(write(fifo, "x", 1));
    report(epoll, 8, -1);
    MUST(read(fifo, &(char){0}, 1));
    MUST(eventfd_read(fd, &(eventfd_t){0}));
    pid_t child = CHILD(report(epoll, 8, -1));
    sleep_ms(10);
    MUST(write(fifo, "x", 1));
    reap(child);
}

enum { ROUNDS = 5000 };
static int shared_epoll, token, handled, holders;

static void *pass_token(void *unused) {
    for (struct epoll_event event; MUST(epoll_wait(shared_epoll, &event, 1, -1)) && event.data.u64 == 0;) {
        CHECK(__atomic_add_fetch(&holders, 1, __ATOMIC_SEQ_CST) == 1);
        bool last = ++handled == ROUNDS;
        __atomic_sub_fetch(&holders, 1, __ATOMIC_SEQ_CST);
        MUST(control(shared_epoll, EPOLL_CTL_MOD, token, last ? EPOLLIN : EPOLLIN | EPOLLONESHOT, last));
    }
    return unused;
}

CASE(one_shot_goes_to_one_thread) {
    pthread_t threads[4];
    shared_epoll = MUST(epoll_create1(0));
    for (int i = 0; i < 4; i++) threads[i] = start_thread(pass_token, NULL);
    MUST(control(shared_epoll, EPOLL_CTL_ADD, token = eventfd(1, 0), EPOLLIN | EPOLLONESHOT, 0));
    for (int i = 0; i < 4; i++) join_thread(threads[i]);
    SHOW(handled);
}

// The waits in between lead a worker to stop asking the kernel.
CASE(host_events_are_seen_after_a_busy_spell) {
    int set = MUST(epoll_create1(0)), local[2], missed = 0;
    MUST(mkfifo("fifo", 0600)), MUST(pipe(local));
    int fifo = MUST(open("fifo", O_RDWR));
    struct epoll_event events[2] = {{EPOLLIN, {0}}};
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, fifo, events)), MUST(epoll_ctl(set, EPOLL_CTL_ADD, local[0], events));
    CHECK(write(local[1], "x", 1) == 1);
    for (int round = 0; round < 100; round++) {
        for (int wait = 0; wait < 3 * round; wait++) CHECK(epoll_wait(set, events, 2, round % 2 - 1) == 1);
        CHECK(write(fifo, "x", 1) == 1);
        missed += epoll_wait(set, events, 2, round % 2 - 1) != 2;
        CHECK(read(fifo, events, 1) == 1);
    }
    SHOW(missed);
}

static int late_fifo, late_notice[2];

static void *writes_both(void *notice) {
    for (char byte; read(late_notice[0], &byte, 1) == 1;) CHECK(write(late_fifo, "x", 1) == 1 && write(*(int *)notice, "x", 1) == 1);
    return NULL;
}

CASE(a_sleeper_never_sees_a_notice_without_the_host_event_before_it) {
    int set = MUST(epoll_create1(0)), local[2], alone = 0;
    MUST(mkfifo("fifo", 0600)), MUST(pipe(local)), MUST(pipe(late_notice));
    late_fifo = MUST(open("fifo", O_RDWR));
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, late_fifo, &(struct epoll_event){EPOLLIN, {.u32 = 0}}));
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, local[0], &(struct epoll_event){EPOLLIN, {.u32 = 1}}));
    start_thread(writes_both, &local[1]);
    for (int round = 0; round < 500; round++) {
        struct epoll_event events[2];
        CHECK(write(late_notice[1], "x", 1) == 1);
        alone += MUST(epoll_wait(set, events, 2, -1)) == 1 && events[0].data.u32 == 1;
        CHECK(read(late_fifo, events, 1) == 1 && read(local[0], events, 1) == 1);
    }
    SHOW(alone);
}
