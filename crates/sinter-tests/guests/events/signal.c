// Queueing, masks, restarts and signalfd.
#include "case.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>

static sigset_t all, none;
static int ends[2];

static void block_all(void) {
    sigfillset(&all);
    MUST(sigprocmask(SIG_BLOCK, &all, NULL));
}

static void ignore(int number) { (void)number; }
static void feed(int number) { MUST(write(ends[1], &number, 1)); }

CASE(only_real_time_signals_queue) {
    block_all();
    int numbers[] = {SIGRTMIN + 1, SIGUSR2, SIGRTMIN, SIGUSR2, SIGRTMIN + 1, SIGHUP};
    for (int i = 0; i < 6; i++) MUST(sigqueue(getpid(), numbers[i], (union sigval){i}));
    for (siginfo_t info; SHOW(sigtimedwait(&all, &info, &(struct timespec){0, 0})) > 0;) SHOW(info.si_int);
}

CASE(a_mask_holds_for_one_call) {
    sigset_t after;
    block_all();
    signal(SIGUSR1, ignore);
    raise(SIGUSR1), SHOW(ppoll(NULL, 0, NULL, &none));
    raise(SIGUSR1), SHOW(pselect(0, NULL, NULL, NULL, NULL, &none));
    raise(SIGUSR1), SHOW(epoll_pwait(epoll_create1(0), &(struct epoll_event){0}, 1, -1, &none));
    raise(SIGUSR1), SHOW(sigsuspend(&none));
    MUST(sigprocmask(SIG_BLOCK, NULL, &after));
    SHOW(sigismember(&after, SIGUSR1));
}

CASE(a_read_restarts_if_asked) {
    MUST(pipe(ends));
    MUST(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    ualarm(5000, 5000), SHOW(read(ends[0], &(char){0}, 1));
    MUST(sigaction(SIGALRM, &(struct sigaction){.sa_handler = feed, .sa_flags = SA_RESTART}, NULL));
    SHOW(read(ends[0], &(char){0}, 1));
}

CASE(a_stop_does_not_end_a_sleep) {
    pid_t child = CHILD(MUST(nanosleep(&(struct timespec){0, 50000000}, NULL)); MUST(poll(NULL, 0, 50)));
    int status;
    do {
        sleep_ms(5);
        kill(child, SIGSTOP);
        MUST(waitpid(child, &status, WUNTRACED));
    } while (WIFSTOPPED(status) && kill(child, SIGCONT) == 0);
    SHOW(status);
}

CASE(signalfd_records) {
    struct signalfd_siginfo records[3];
    block_all();
    int fd = MUST(signalfd(-1, &all, 0)), epoll = MUST(epoll_create1(0));
    MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
    pid_t child = CHILD(sleep_ms(10); _exit(7));
    SHOW(epoll_wait(epoll, &(struct epoll_event){0}, 1, -1));
    MUST(sigqueue(getpid(), SIGRTMIN, (union sigval){42}));
    SHOW(read(fd, records, 100)), SHOW(read(fd, records, sizeof records));
    SHOW(records[0].ssi_signo), SHOW(records[0].ssi_status), SHOW((pid_t)records[0].ssi_pid == child);
    SHOW(records[1].ssi_code == SI_QUEUE), SHOW(records[1].ssi_int);
    reap(child);
    // A child reads its own signals from its parent's file.
    child = CHILD(SHOW(poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1)); MUST(read(fd, records, 128));
                  SHOW(records[0].ssi_signo));
    sleep_ms(10);
    kill(child, SIGUSR1);
    show_end(child);
}

CASE(a_proc_directory_names_a_process) {
    char path[32];
    pid_t child = CHILD(pause());
    snprintf(path, sizeof path, "/proc/%d", child);
    int directory = MUST(open(path, O_DIRECTORY));
    SHOW(syscall(SYS_pidfd_send_signal, directory, SIGTERM, NULL, 0));
    show_end(child);
    SHOW(syscall(SYS_pidfd_send_signal, directory, SIGTERM, NULL, 0));
}
