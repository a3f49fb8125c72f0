// Descriptors, their flags, and reads and writes of host files.
#include "files.h"

#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/uio.h>

CASE(numbering) {
    int file = SHOW(make_file("a", "abc"));
    SHOW(dup(file)), SHOW(dup2(file, 9)), SHOW(dup2(9, 9)), SHOW(dup3(9, 9, 0)), SHOW(dup2(20, 21)), SHOW(dup2(file, -1));
    SHOW(dup3(file, 7, O_CLOEXEC)), SHOW(fcntl(7, F_GETFD)), SHOW(fcntl(file, F_DUPFD, 7)), SHOW(fcntl(8, F_GETFD));
    SHOW(fcntl(file, F_DUPFD, -1)), SHOW(ioctl(8, FIOCLEX)), SHOW(fcntl(8, F_GETFD)), SHOW(fcntl(file, 9999));
    SHOW(close_range(4, 4, CLOSE_RANGE_CLOEXEC)), SHOW(fcntl(4, F_GETFD));
    SHOW(close_range(7, ~0u, 0)), SHOW(close(9)), SHOW(close_range(5, 4, 0));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){5, 5}));
    SHOW(open("b", O_CREAT | O_WRONLY, 0644)), SHOW(access("b", F_OK)), SHOW(dup2(file, 5));
}

CASE(status_flags) {
    int file = MUST(open("a", O_WRONLY | O_CREAT | O_EXCL | O_NOCTTY | O_CLOEXEC | O_NOFOLLOW, 0644)), copy = dup(file);
    SHOW(fcntl(file, F_GETFL)), SHOW(write(file, "abc", 3)), SHOW(lseek(copy, 0, SEEK_CUR)), SHOW(lseek(file, 0, SEEK_SET));
    SHOW(fcntl(file, F_SETFL, O_APPEND | O_RDWR | O_SYNC | O_ASYNC)), SHOW(fcntl(copy, F_GETFL));
    SHOW(write(file, "d", 1)), SHOW(ioctl(file, FIONBIO, &(int){1})), SHOW(fcntl(file, F_GETFL));
    puts(text_of("a"));
    show_read(file);
    int path = MUST(open("a", O_PATH | O_RDWR));
    SHOW(fcntl(path, F_GETFL)), SHOW(fcntl(path, F_SETFL, 0)), SHOW(fstat(path, &(struct stat){0})), SHOW(fchmod(path, 0));
    show_read(path);
}

CASE(offsets_and_vectors) {
    int file = make_file("a", "0123456789"), ends[2], waiting = 0;
    char first[3] = "", second[5] = "";
    struct iovec parts[] = {{first, 2}, {NULL, 0}, {second, 4}};
    SHOW(readv(file, parts, 3)), SHOW(pwritev(file, parts, 3, 8)), SHOW(preadv2(file, parts, 3, -1, 0));
    printf("%s %s %s\n", first, second, text_of("a"));
    SHOW(pwritev2(file, parts, 1, 0, RWF_APPEND)), SHOW(pwritev2(file, parts, 1, 0, 1 << 30)), SHOW(lseek(file, 0, SEEK_END));
    SHOW(pread(file, first, 1, -1)), SHOW(pread(file, BAD_POINTER, 1, 0)), SHOW(write(file, BAD_POINTER, 1));
    SHOW(syscall(SYS_readv, file, parts, 1025)), SHOW(readv(file, BAD_POINTER, 1)), SHOW(lseek(file, -1, SEEK_SET));
    SHOW(lseek(file, 4, SEEK_SET)), SHOW(ioctl(file, FIONREAD, &waiting)), SHOW(waiting), SHOW(isatty(file)), SHOW(lseek(file, 0, 9));
    MUST(pipe(ends));
    SHOW(pread(ends[0], first, 1, 0)), SHOW(lseek(ends[0], 0, SEEK_CUR)), SHOW(write(ends[0], "x", 1)), SHOW(fsync(ends[0]));
    show_read(MUST(open(".", O_RDONLY)));
}

static void *spin(void *stop) {
    while (!*(volatile bool *)stop) {}
    return NULL;
}

CASE(preemption_shortens_nothing) {
    enum { SIZE = 8 << 20 };
    static bool stop;
    pthread_t spinner = start_thread(spin, &stop);
    char *buffer = malloc(SIZE);
    SHOW(read(MUST(open("/dev/zero", O_RDONLY)), buffer, SIZE)), SHOW(read(MUST(open("/dev/urandom", O_RDONLY)), buffer, SIZE));
    int from = make_file("a", ""), to = make_file("b", "");
    SHOW(pwrite(from, buffer, SIZE, 0)), SHOW(copy_file_range(from, NULL, to, NULL, SIZE, 0));
    MUST(mkfifo("fifo", 0600));
    pid_t reader = CHILD(int fifo = MUST(open("fifo", O_RDONLY)); while (MUST(read(fifo, buffer, 1 << 16))) {});
    int fifo = MUST(open("fifo", O_WRONLY));
    SHOW(write(fifo, buffer, SIZE / 8));
    close(fifo), show_end(reader);
    *(volatile bool *)&stop = true;
    join_thread(spinner);
}

static void count_signal(int signal) {
    dprintf(1, "signal %d\n", signal);
}

CASE(size_limit) {
    int file = make_file("a", "");
    pid_t child = CHILD({
        signal(SIGXFSZ, count_signal);
        MUST(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100000, 100000}));
        SHOW(pwrite(file, "0123456789", 10, 99996)), SHOW(pwrite(file, "x", 1, 100000)), SHOW(pwrite(file, "", 0, 200000));
        SHOW(ftruncate(file, 100001)), SHOW(truncate("a", 100001)), SHOW(ftruncate(file, 5));
    });
    show_end(child);
    SHOW(pwrite(file, "x", 1, 200000));
}

static void ignore(int signal) {
    (void)signal;
}

CASE(fifos) {
    MUST(mkfifo("fifo", 0600));
    SHOW(open("fifo", O_WRONLY | O_NONBLOCK));
    MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    pid_t nagger = CHILD(for (;;) sleep_ms(10), kill(getppid(), SIGUSR1));
    SHOW(open("fifo", O_RDONLY));
    int reader = MUST(open("fifo", O_RDONLY | O_NONBLOCK));
    MUST(fcntl(reader, F_SETFL, 0));
    show_read(reader);
    int writer = MUST(open("fifo", O_WRONLY));
    show_read(reader);
    kill(nagger, SIGKILL), reap(nagger);
    MUST(fcntl(reader, F_SETFL, O_NONBLOCK));
    show_read(reader);
    SHOW(write(writer, "x", 1)), SHOW(fcntl(reader, F_GETPIPE_SZ)), SHOW(pwrite(writer, "x", 1, 0));
    show_read(reader);
    close(reader);
    show_end(CHILD(SHOW(write(writer, "x", 1))));
}

CASE(signal_driven) {
    int ends[2];
    sigset_t set;
    siginfo_t info;
    sigemptyset(&set), sigaddset(&set, SIGIO), sigaddset(&set, SIGRTMIN), sigprocmask(SIG_BLOCK, &set, NULL);
    MUST(pipe(ends));
    SHOW(fcntl(ends[0], F_GETOWN)), SHOW(fcntl(ends[0], F_SETOWN, getpid())), SHOW(fcntl(ends[0], F_GETOWN) == getpid());
    SHOW(fcntl(ends[0], F_SETFL, O_ASYNC)), SHOW(fcntl(ends[0], F_GETFL)), SHOW(write(ends[1], "a", 1));
    SHOW(sigwaitinfo(&set, &info)), SHOW(info.si_code);
    SHOW(fcntl(ends[0], F_SETSIG, SIGRTMIN)), SHOW(fcntl(ends[0], F_GETSIG)), SHOW(write(ends[1], "b", 1));
    SHOW(sigwaitinfo(&set, &info)), SHOW(info.si_code), SHOW(info.si_fd), SHOW(info.si_band);
    SHOW(fcntl(ends[0], F_SETFL, 0)), SHOW(write(ends[1], "c", 1)), SHOW(sigtimedwait(&set, &info, &(struct timespec){0}));
}
