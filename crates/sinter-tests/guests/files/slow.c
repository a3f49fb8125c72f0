// case: outside root
// A file system that takes its time. The case is its FUSE server.
#include "fuse.h"

#include <poll.h>
#include <sched.h>

// A look-up of "slow" takes 60 ms, and fails if it is interrupted. A read leaves the mark "reading", and waits for "go".
static void *serve(void *unused) {
    static char message[1 << 17], page[4096] = "x";
    struct fuse_in_header *request = (void *)message;
    while (read(device, message, sizeof message) > 0) {
        struct fuse_attr file = {.ino = 2, .size = sizeof page, .mode = S_IFREG | 0666, .nlink = 1};
        struct fuse_attr root = {.ino = 1, .mode = S_IFDIR | 0777};
        switch (request->opcode) {
        case FUSE_INIT: ANSWER(fuse_init_out, .major = 7, .minor = 31, .max_write = 4096);
        case FUSE_LOOKUP:
            if (strcmp((char *)(request + 1), "slow") == 0 && poll(&(struct pollfd){device, POLLIN, 0}, 1, 60)) {
                puts("interrupted"), answer(request, EINTR, NULL, 0);
                break;
            }
            ANSWER(fuse_entry_out, .nodeid = 2, .attr = file, .attr_valid = 99);
        case FUSE_GETATTR: ANSWER(fuse_attr_out, .attr = request->nodeid == 1 ? root : file, .attr_valid = 99);
        case FUSE_OPEN: ANSWER(fuse_open_out, 0);
        case FUSE_READ:
            close(MUST(creat("reading", 0666)));
            while (access("go", F_OK)) sleep_ms(1);
            answer(request, 0, page, sizeof page);
            break;
        case FUSE_FORGET: case FUSE_BATCH_FORGET: case FUSE_INTERRUPT: break;
        default: answer(request, request->opcode == FUSE_RELEASE ? 0 : ENOSYS, NULL, 0);
        }
    }
    return unused;
}

static void *keeps_waking(void *unused) {
    for (;;) usleep(500);
    return unused;
}

// The caller computes first, and gives way to a thread that has timers. So it has both a tick and an alarm.
HELPER(looks_up) {
    start_thread(keeps_waking, NULL);
    MUST(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}));
    for (int round = 0; round < 3; round++) {
        for (long end = now_ms() + 10; now_ms() < end;) {}
        SHOW(stat("remote/slow", &(struct stat){0}));
    }
}
CASE(a_slow_call_is_not_interrupted, option=--workers=1) { run_beside(serve, "looks_up"); }

static void *lets_go(void *unused) {
    while (access("reading", F_OK)) sleep_ms(1);
    return close(MUST(creat("go", 0666))), unused;
}

static char *map_remote(void) {
    return MUST(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, MUST(open("remote/file", O_RDONLY)), 0));
}

HELPER(faults) {
    volatile char *page = map_remote();
    pthread_t thread = start_thread(lets_go, NULL);
    SHOW(*page), join_thread(thread);
}
CASE(others_run_during_a_page_fault, option=--workers=1) { run_beside(serve, "faults"); }

HELPER(faults_in_a_call) {
    char *page = map_remote();
    int ends[2];
    MUST(pipe(ends));
    pthread_t thread = start_thread(lets_go, NULL);
    SHOW(write(ends[1], page, 1)), join_thread(thread);
}
CASE(others_run_during_a_page_fault_in_a_call, option=--workers=1) { run_beside(serve, "faults_in_a_call"); }
