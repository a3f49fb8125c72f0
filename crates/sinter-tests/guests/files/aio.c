// libaio's syscalls.
#include "case.h"

#include <grp.h>
#include <linux/aio_abi.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

enum { BLOCK = 4096, BLOCKS = 32 };

static aio_context_t context;

static void set_up(void) { MUST(syscall(SYS_io_setup, BLOCKS, &context)); }

static long submit(struct iocb *request) { return syscall(SYS_io_submit, context, 1, &request); }

static long collect(int least, int most, struct io_event *events, long milliseconds) {
    return syscall(SYS_io_getevents, context, least, most, events, &(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000});
}

static long result(void) {
    struct io_event event;
    CHECK(collect(1, 1, &event, 20000) == 1);
    return event.res;
}

static long run(int operation, int fd, void *buffer, size_t length, long offset) {
    struct iocb request = {.aio_lio_opcode = operation, .aio_fildes = fd, .aio_buf = (long)buffer, .aio_nbytes = length, .aio_offset = offset};
    return submit(&request) == 1 ? result() : -1;
}

CASE(reads_and_writes) {
    set_up();
    int file = MUST(open("file", O_RDWR | O_CREAT, 0600)), ends[2];
    char text[16] = "";
    SHOW(run(IOCB_CMD_PWRITE, file, "hello", 5, 2)), SHOW(run(IOCB_CMD_FSYNC, file, NULL, 0, 0));
    SHOW(run(IOCB_CMD_PREADV, file, (struct iovec[]){{text + 3, 2}, {text, 8}}, 2, 2)), puts(text);
    SHOW(run(IOCB_CMD_PREAD, file, BAD_POINTER, 1, 2)), SHOW(lseek(file, 0, SEEK_CUR));
    MUST(pipe(ends));
    SHOW(run(IOCB_CMD_PWRITE, ends[1], "pipe", 4, 0)), SHOW(run(IOCB_CMD_PREAD, ends[0], text, 16, 0));
    SHOW(run(IOCB_CMD_PREAD, ends[1], text, 1, 0)), SHOW(run(IOCB_CMD_FDSYNC, ends[1], NULL, 0, 0));
    SHOW(run(IOCB_CMD_PREAD, file, text, 1, -1)), SHOW(run(99, file, text, 1, 0)), SHOW(run(IOCB_CMD_PREAD, 99, text, 1, 0));
}

CASE(direct_transfers_signal_an_eventfd) {
    set_up();
    int file = MUST(open("file", O_RDWR | O_CREAT, 0600)), counter = MUST(eventfd(0, 0));
    // Without this flag the same requests are made on the spot.
    fcntl(file, F_SETFL, O_DIRECT);
    char *blocks = aligned_alloc(BLOCK, BLOCKS * BLOCK);
    for (int operation = IOCB_CMD_PWRITE; operation >= IOCB_CMD_PREAD; operation--) {
        struct iocb requests[BLOCKS];
        struct io_event events[BLOCKS];
        for (int index = 0; index < BLOCKS; index++) {
            memset(blocks + index * BLOCK, operation * index, BLOCK);
            requests[index] = (struct iocb){index, .aio_lio_opcode = operation, .aio_fildes = file, (long)blocks + index * BLOCK,
                                            BLOCK, index * BLOCK, .aio_flags = IOCB_FLAG_RESFD, counter};
            MUST(submit(&requests[index]));
        }
        for (eventfd_t count, total = 0; total < BLOCKS; total += count) MUST(eventfd_read(counter, &count));
        SHOW(collect(0, BLOCKS, events, 0));
        for (int index = 0; index < BLOCKS; index++)
            CHECK(events[index].res == BLOCK && events[index].obj == (uintptr_t)&requests[events[index].data]);
    }
    for (int index = 0; index < BLOCKS * BLOCK; index++) CHECK(blocks[index] == index / BLOCK);
}

CASE(polls_and_cancellation) {
    set_up();
    int ends[2];
    struct io_event event;
    MUST(pipe(ends));
    struct iocb request = {.aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = ends[0], .aio_buf = POLLIN};
    SHOW(submit(&request)), SHOW(collect(1, 1, &event, 10));
    SHOW(syscall(SYS_io_cancel, context, &request, &event)), SHOW(result());
    SHOW(submit(&request)), MUST(write(ends[1], "", 1)), SHOW(result() & POLLIN);
    MUST(read(ends[0], &event, 1)), SHOW(submit(&request));
    SHOW(syscall(SYS_io_destroy, context)), SHOW(syscall(SYS_io_destroy, context)), SHOW(submit(&request));
    context = 0, set_up(), SHOW(submit(&request));
}

CASE(a_bad_pointer_loses_no_event) {
    set_up();
    struct iocb request = {.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = MUST(open("file", O_RDWR | O_CREAT, 0600)),
                           .aio_buf = (long)"hello", .aio_nbytes = 5};
    MUST(submit(&request));
    SHOW(collect(1, 1, BAD_POINTER, 20000));
    CHECK(result() == 5);
}

CASE(contexts) {
    struct io_event event;
    SHOW(syscall(SYS_io_setup, 0, &context)), SHOW(syscall(SYS_io_setup, 1, BAD_POINTER));
    set_up();
    SHOW(syscall(SYS_io_setup, 1, &context)), SHOW(collect(2, 1, &event, 0)), SHOW(syscall(SYS_io_submit, context, -1l, NULL));
    show_end(CHILD(SHOW(collect(0, 1, &event, 0))));
}

CASE(a_context_outlasts_a_change_of_user, root) {
    set_up();
    int file = MUST(open("file", O_RDWR | O_CREAT, 0600));
    MUST(setgroups(0, NULL)), MUST(setgid(65534)), MUST(setuid(65534));
    SHOW(run(IOCB_CMD_PWRITE, file, "hello", 5, 0)), SHOW(run(IOCB_CMD_FDSYNC, file, NULL, 0, 0));
}

CASE(priorities) {
    set_up();
    int file = MUST(open("file", O_RDWR | O_CREAT, 0600));
    fcntl(file, F_SETFL, O_DIRECT);
    struct iocb request = {.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = file, (long)aligned_alloc(BLOCK, BLOCK), BLOCK};
    for (int round = 0; round < 10; round++) {
        request.aio_reqprio = round / 2 << 13 | 3, request.aio_flags = round % 2 * IOCB_FLAG_IOPRIO;
        SHOW(submit(&request) == 1 ? result() : -1);
    }
}
