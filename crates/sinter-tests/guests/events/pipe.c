// Pipes and eventfds, and poll and select over them.
#include "case.h"
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/select.h>

static char bytes[1 << 17];

static int holds(int fd) {
    struct pollfd entry = {fd, POLLIN | POLLOUT, 0};
    MUST(poll(&entry, 1, 0));
    return entry.revents;
}

CASE(room_is_counted_in_pages) {
    int sizes[] = {1000, 3000, 4096, 5000, 100000}, ends[2], held;
    for (int i = 0; i < 5; i++) {
        MUST(pipe2(ends, O_NONBLOCK));
        while (write(ends[1], bytes, sizes[i]) > 0) continue;
        MUST(ioctl(ends[0], FIONREAD, &held));
        SHOW(held);
        MUST(read(ends[0], bytes, 1));
        SHOW(holds(ends[1]));
        MUST(read(ends[0], bytes, 4095));
        SHOW(holds(ends[1]));
    }
    SHOW(fcntl(ends[0], F_SETPIPE_SZ, 4096));
    SHOW(fcntl(ends[0], F_SETPIPE_SZ, 70000));
    SHOW(write(ends[1], bytes, sizeof bytes));
}

CASE(packets) {
    int ends[2];
    MUST(pipe2(ends, O_DIRECT | O_NONBLOCK));
    SHOW(fcntl(ends[0], F_GETFL)), SHOW(fcntl(ends[1], F_GETFL));
    MUST(write(ends[1], bytes, 10)), MUST(write(ends[1], bytes, 20)), MUST(write(ends[1], bytes, 5000));
    SHOW(read(ends[0], bytes, 4));
    for (int i = 0; i < 4; i++) SHOW(read(ends[0], bytes, sizeof bytes));
}

CASE(ends_close) {
    int ends[2];
    MUST(pipe(ends));
    SHOW(write(ends[1], BAD_POINTER, 1)), SHOW(holds(ends[0]));
    pid_t child = CHILD(close(ends[0]); SHOW(write(ends[1], bytes, sizeof bytes)));
    close(ends[1]);
    long total = 0;
    for (long count; (count = MUST(read(ends[0], bytes, 777))); total += count) continue;
    reap(child);
    SHOW(total), SHOW(holds(ends[0]));
    MUST(pipe(ends));
    close(ends[0]);
    SHOW(holds(ends[1])), SHOW(write(ends[1], bytes, 0));
    show_end(CHILD(MUST(write(ends[1], bytes, 1))));
    SHOW(pipe(BAD_POINTER)), SHOW(pipe2(ends, O_APPEND)), SHOW(dup(0));
}

CASE(counters) {
    eventfd_t value = 0;
    int fd = MUST(eventfd(2, EFD_SEMAPHORE | EFD_NONBLOCK));
    for (int i = 0; i < 3; i++) SHOW(eventfd_read(fd, &value)), SHOW(value);
    SHOW(eventfd_write(fd, -1)), SHOW(eventfd_write(fd, -2)), SHOW(eventfd_write(fd, 1)), SHOW(holds(fd));
    SHOW(read(fd, bytes, 7)), SHOW(write(fd, bytes, 7));
}

CASE(select_sets) {
    int ends[2];
    fd_set reading, writing;
    struct timeval timeout = {0, 5000};
    MUST(pipe(ends));
    FD_ZERO(&reading);
    FD_SET(ends[0], &reading);
    writing = reading;
    SHOW(select(ends[0] + 1, &reading, NULL, NULL, &timeout)), SHOW(timeout.tv_usec), SHOW(FD_ISSET(ends[0], &reading));
    FD_SET(ends[1], &writing);
    reading = writing;
    MUST(write(ends[1], "x", 1));
    SHOW(select(FD_SETSIZE, &reading, &writing, NULL, NULL)), SHOW(FD_ISSET(ends[0], &writing));
    FD_SET(40, &reading);
    SHOW(select(41, &reading, NULL, NULL, NULL)), SHOW(select(-1, NULL, NULL, NULL, NULL));
    struct pollfd entries[] = {{-1, POLLIN, 7}, {40, POLLIN, 0}, {ends[0], POLLIN, 0}};
    SHOW(poll(entries, 3, -1));
    for (int i = 0; i < 3; i++) SHOW(entries[i].revents);
}
