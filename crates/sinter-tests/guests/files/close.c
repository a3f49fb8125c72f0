// case: outside root
// A file system that writes back when a descriptor is closed, as NFS does. The case is its FUSE server.
#include "fuse.h"

// Every name is the same file. A flush after a write fails, and leaves the mark "flushed". While "hold" exists, it waits.
static void *serve(void *unused) {
    static char message[1 << 17];
    struct fuse_in_header *request = (void *)message;
    for (bool is_dirty = false; read(device, message, sizeof message) > 0;) {
        struct fuse_attr file = {.ino = 2, .mode = S_IFREG | 0666, .nlink = 1}, root = {.ino = 1, .mode = S_IFDIR | 0777};
        switch (request->opcode) {
        case FUSE_INIT: ANSWER(fuse_init_out, .major = 7, .minor = 31, .max_write = 4096);
        case FUSE_LOOKUP: ANSWER(fuse_entry_out, .nodeid = 2, .attr = file);
        case FUSE_GETATTR: ANSWER(fuse_attr_out, .attr = request->nodeid == 1 ? root : file);
        case FUSE_OPEN: ANSWER(fuse_open_out, 0);
        case FUSE_WRITE: is_dirty = true; ANSWER(fuse_write_out, .size = ((struct fuse_write_in *)(request + 1))->size);
        case FUSE_FLUSH:
            if (is_dirty) close(MUST(creat("flushed", 0666)));
            while (is_dirty && access("hold", F_OK) == 0) sleep_ms(1);
            answer(request, is_dirty ? EDQUOT : 0, NULL, 0), is_dirty = false;
            break;
        case FUSE_FORGET: case FUSE_BATCH_FORGET: case FUSE_INTERRUPT: break;
        default: answer(request, request->opcode == FUSE_RELEASE ? 0 : ENOSYS, NULL, 0);
        }
    }
    return unused;
}

static void run(const char *helper) { run_beside(serve, helper); }

static int dirty(int file) { return CHECK(write(file, "x", 1) == 1), file; }
static int open_remote(int flags) { return MUST(open("remote/file", O_RDWR | flags)); }
static bool was_flushed(void) { return unlink("flushed") == 0; }

HELPER(errors) {
    int file = open_remote(0);
    SHOW(close(dirty(dup(file)))), SHOW(close(dup(file)));
    show_end(CHILD(SHOW(close(dirty(file)))));
    MUST(lockf(file, F_LOCK, 0));
    SHOW(close(dirty(file))), SHOW(close(file));
    SHOW(close(dirty(open_remote(0)))), SHOW(close(open_remote(0)));
}
CASE(every_close_reports_its_error) { run("errors"); }

HELPER(after_exec) { SHOW(was_flushed()); }
HELPER(silent) {
    int file = open_remote(O_CLOEXEC), other = dirty(dup(file));
    SHOW(dup2(0, other) == other), SHOW(was_flushed());
    other = dirty(dup(file));
    SHOW(syscall(SYS_close_range, other, other, 0)), SHOW(was_flushed());
    show_end(CHILD(dirty(file))), SHOW(was_flushed());
    show_end(CHILD(dirty(file), raise(SIGKILL))), SHOW(was_flushed());
    show_end(CHILD(dirty(file), exec_helper("after_exec")));
}
CASE(silent_closes_flush_too) { run("silent"); }

static void *let_go(void *unused) {
    while (!was_flushed()) sleep_ms(1);
    return MUST(unlink("hold")), unused;
}
HELPER(sleeps) {
    close(make_file("hold", ""));
    pthread_t thread = start_thread(let_go, NULL);
    SHOW(close(dirty(open_remote(0))));
    join_thread(thread);
}
CASE(others_run_while_a_close_sleeps) { run("sleeps"); }
