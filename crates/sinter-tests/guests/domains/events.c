// Epoll instances, timerfds, signalfds and pidfds are one file for all their holders, whichever domains those are in.
// case: root option=--isolation=domains
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include "case.h"

// The two ends of a socket on which a parent and its child take turns.
static int turns[2], own_end;

static void hand_on(void) { MUST(write(turns[own_end], "", 1)); }

static void await_turn(void) { CHECK(read(turns[own_end], &(char){0}, 1) == 1); }

static void take_turns(void) { hand_on(), await_turn(); }

// Starts a child that has given up root, and has the first turn.
#define APART(...) (MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, turns)), CHILD(own_end = 1; MUST(setuid(65534)); __VA_ARGS__))

static int change(int epoll, int operation, int file, uint32_t bits, uint32_t data) {
    return epoll_ctl(epoll, operation, file, &(struct epoll_event){bits, {.u32 = data}});
}

static int watch(int epoll, int file, uint32_t bits, uint32_t data) {
    MUST(change(epoll, EPOLL_CTL_ADD, file, bits, data));
    return file;
}

// Prints the sum of the data of all that is ready.
static void show_events(int epoll, int timeout) {
    struct epoll_event events[8];
    int count = MUST(epoll_wait(epoll, events, 8, timeout)), sum = 0;
    while (count) sum += events[--count].data.u32;
    printf("%s: %d\n", own_end ? "child" : "parent", sum);
}

static int ready_counter(void) { return MUST(eventfd(1, 0)); }

static sigset_t only(int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    MUST(sigprocmask(SIG_BLOCK, &set, NULL));
    return set;
}

static int signal_file(int signal) {
    sigset_t set = only(signal);
    return MUST(signalfd(-1, &set, SFD_NONBLOCK));
}

static void show_signal(int file) {
    struct signalfd_siginfo info = {0};
    SHOW(read(file, &info, sizeof info)), SHOW(info.ssi_signo);
}

CASE(each_sees_the_others_entries) {
    int epoll = MUST(epoll_create1(0)), early = watch(epoll, ready_counter(), EPOLLIN, 1);
    pid_t child = APART(
        SHOW(change(epoll, EPOLL_CTL_ADD, early, EPOLLIN, 0));
        watch(epoll, ready_counter(), EPOLLIN, 10);
        watch(epoll, MUST(dup(early)), EPOLLIN, 100);
        take_turns();
        show_events(epoll, 0);
        SHOW(change(epoll, EPOLL_CTL_DEL, early, 0, 0));
        take_turns());
    await_turn();
    show_events(epoll, 0);
    MUST(change(epoll, EPOLL_CTL_MOD, early, EPOLLIN, 2));
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    watch(epoll, ends[0], EPOLLOUT, 1000);
    take_turns();
    SHOW(change(epoll, EPOLL_CTL_DEL, early, 0, 0));
    hand_on();
    show_end(child);
}

CASE(one_shot_is_one_for_all) {
    int epoll = MUST(epoll_create1(0)), counter = watch(epoll, MUST(eventfd(0, 0)), EPOLLIN | EPOLLONESHOT, 1);
    pid_t child = APART(hand_on(); show_events(epoll, -1));
    await_turn();
    sleep_ms(20);
    MUST(eventfd_write(counter, 1));
    show_end(child);
    watch(epoll, MUST(eventfd(0, 0)), EPOLLIN, 10);
    show_events(epoll, 0);
    MUST(change(epoll, EPOLL_CTL_MOD, counter, EPOLLIN, 2));
    show_events(epoll, 0);
}

CASE(a_bad_pointer_loses_no_event) {
    int epoll = MUST(epoll_create1(0));
    pid_t child = APART(take_turns());
    await_turn();
    watch(epoll, ready_counter(), EPOLLIN | EPOLLET, 1), watch(epoll, ready_counter(), EPOLLIN | EPOLLONESHOT, 10);
    char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(mprotect(pages + 4096, 4096, PROT_NONE));
    struct epoll_event *end = (struct epoll_event *)(pages + 4096);
    SHOW(epoll_wait(epoll, end, 8, 0));
    SHOW(epoll_wait(epoll, end - 1, 8, 0));
    show_events(epoll, 0);
    hand_on();
    show_end(child);
}

CASE(every_number_can_be_watched) {
    int epoll = MUST(epoll_create1(0));
    pid_t child = APART(await_turn());
    int counter = ready_counter(), found = 0;
    for (int number = counter + 1; number < 40; number++) watch(epoll, MUST(dup2(counter, number)), EPOLLIN | EPOLLET, number);
    for (struct epoll_event event; epoll_wait(epoll, &event, 1, 0) == 1;) found++;
    SHOW(found);
    hand_on();
    show_end(child);
}

CASE(a_wait_goes_on_through_the_move) {
    int epoll = MUST(epoll_create1(0)), signals = watch(epoll, signal_file(SIGUSR1), EPOLLIN, 1), inner = MUST(epoll_create1(0));
    watch(epoll, inner, EPOLLIN, 100);
    pid_t child = CHILD(sleep_ms(50); MUST(setuid(65534)); watch(inner, ready_counter(), EPOLLIN, 0); pause());
    show_events(epoll, -1);
    raise(SIGUSR1);
    show_events(epoll, 0);
    show_signal(signals);
    MUST(kill(child, SIGKILL));
    show_end(child);
}

CASE(entries_outlast_a_child_that_lets_go) {
    int epoll = MUST(epoll_create1(0)), kept = watch(epoll, ready_counter(), EPOLLIN, 1);
    int closed = watch(epoll, ready_counter(), EPOLLIN, 10);
    for (int round = 0; round < 2; round++) {
        show_end(APART(close(epoll)));
        watch(epoll, ready_counter(), EPOLLIN, 100);
        show_events(epoll, 0);
    }
    SHOW(change(epoll, EPOLL_CTL_ADD, kept, EPOLLIN, 0));
    SHOW(change(epoll, EPOLL_CTL_DEL, closed, 0, 0));
    show_events(epoll, 0);
}

CASE(timers) {
    int due = MUST(timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK)), later = MUST(timerfd_create(CLOCK_MONOTONIC, 0));
    uint64_t count = 0;
    struct itimerspec setting;
    MUST(timerfd_settime(due, TFD_TIMER_ABSTIME, &(struct itimerspec){{0, 0}, {1, 0}}, NULL));
    MUST(timerfd_settime(later, 0, &(struct itimerspec){{700, 0}, {500, 0}}, NULL));
    pid_t child = CHILD(
        sleep_ms(50); MUST(setuid(65534));
        SHOW(read(due, &count, 8)), SHOW(count);
        MUST(timerfd_settime(later, 0, &(struct itimerspec){{0, 0}, {0, 1000}}, &setting));
        SHOW(setting.it_interval.tv_sec), SHOW(setting.it_value.tv_sec / 100));
    MUST(read(later, &count, 8));
    show_end(child);
    SHOW(count), SHOW(read(due, &count, 8));
    MUST(timerfd_gettime(later, &setting));
    SHOW(setting.it_interval.tv_sec);
}

CASE(the_mask_of_a_signalfd) {
    int signals = signal_file(SIGUSR1);
    sigset_t second = only(SIGUSR2);
    raise(SIGUSR1), raise(SIGUSR2);
    show_end(APART(MUST(signalfd(signals, &second, 0))));
    show_signal(signals), show_signal(signals);
}

static void pass(int file) {
    char room[CMSG_SPACE(sizeof file)] __attribute__((aligned(8))) = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){room, 1}, .msg_iovlen = 1, .msg_control = room, .msg_controllen = sizeof room};
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &file, sizeof file);
    MUST(sendmsg(turns[own_end], &message, 0));
}

static int take(void) {
    char room[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8)));
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1, .msg_control = room, .msg_controllen = sizeof room};
    MUST(recvmsg(turns[own_end], &message, 0));
    return *(int *)CMSG_DATA(CMSG_FIRSTHDR(&message));
}

CASE(passed_in_messages) {
    only(SIGUSR1);
    pid_t child = APART(
        hand_on();
        int epoll = take(), timer = take(), signals = take(), own = take();
        watch(epoll, timer, EPOLLIN, 10);
        MUST(timerfd_settime(timer, 0, &(struct itimerspec){{0, 0}, {0, 1}}, NULL));
        MUST(poll(&(struct pollfd){timer, POLLIN, 0}, 1, -1));
        MUST(syscall(SYS_pidfd_send_signal, own, SIGUSR1, NULL, 0));
        show_signal(signals);
        show_events(epoll, 0));
    await_turn();
    int epoll = MUST(epoll_create1(0));
    watch(epoll, ready_counter(), EPOLLIN, 1);
    pass(epoll), pass(MUST(timerfd_create(CLOCK_MONOTONIC, 0))), pass(signal_file(SIGUSR1));
    pass(MUST(syscall(SYS_pidfd_open, child, 0)));
    show_end(child);
    show_events(epoll, 0);
}

static void *hear_signals(void *unused) {
    pid_t own = gettid();
    sigset_t set = only(SIGUSR1);
    siginfo_t info;
    MUST(write(turns[1], &own, sizeof own));
    // The C library's function would turn SI_TKILL into SI_USER.
    MUST(syscall(SYS_rt_sigtimedwait, &set, &info, NULL, 8));
    bool is_right = info.si_pid == getppid() && info.si_uid == 0;
    return is_right ? (void *)(long)(info.si_code - (info.si_code == SI_QUEUE ? info.si_int : 0)) : unused;
}

CASE(signals_for_one_thread) {
    enum { THREADS = 4 };
    only(SIGUSR1);
    pid_t parent = getpid(), ids[THREADS], child = APART(
        pthread_t threads[THREADS - 1];
        for (int i = 0; i < THREADS - 1; i++) pthread_create(&threads[i], NULL, hear_signals, NULL);
        long sum = (long)hear_signals(NULL);
        void *code;
        for (int i = 0; i < THREADS - 1; i++) pthread_join(threads[i], &code), sum += (long)code;
        SHOW(sum), SHOW(syscall(SYS_tgkill, parent, parent, SIGUSR1)));
    for (int i = 0; i < THREADS; i++) CHECK(read(turns[0], &ids[i], sizeof *ids) == sizeof *ids);
    SHOW(syscall(SYS_tgkill, parent, ids[0], 0)), SHOW(syscall(SYS_tgkill, child, ids[0], 0));
    MUST(syscall(SYS_tkill, ids[0], SIGUSR1));
    MUST(syscall(SYS_tgkill, child, ids[1], SIGUSR1)), MUST(syscall(SYS_tgkill, child, ids[2], SIGUSR1));
    siginfo_t info = {.si_code = SI_QUEUE};
    info.si_pid = parent, info.si_int = 100;
    MUST(syscall(SYS_rt_tgsigqueueinfo, child, ids[3], SIGUSR1, &info));
    show_end(child);
}
