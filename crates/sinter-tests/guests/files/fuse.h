// For a case that is a FUSE server, on plain Linux, and runs one of its helpers under $RUN.
#pragma once

#include "files.h"

#include <linux/fuse.h>
#include <sys/mount.h>
#include <sys/uio.h>

static int device;

static void answer(const struct fuse_in_header *request, int error, const void *body, size_t size) {
    struct fuse_out_header header = {sizeof header + size, -error, request->unique};
    MUST(writev(device, (struct iovec[]){{&header, sizeof header}, {(void *)body, size}}, 2));
}

// Ends a `case` of a switch on `request`.
#define ANSWER(type, ...) answer(request, 0, &(struct type){__VA_ARGS__}, sizeof(struct type)); break

// Mounts the file system on "remote".
static void run_beside(void *(*serve)(void *), const char *helper) {
    if ((device = open("/dev/fuse", O_RDWR | O_CLOEXEC)) == -1) skip("there is no FUSE");
    MUST(mkdir("remote", 0777));
    MUST(mount("test", "remote", "fuse", 0, format("fd=%d,rootmode=40000,user_id=0,group_id=0", device)));
    start_thread(serve, NULL);
    SHOW(system(format("$RUN %s %s", arguments[0], helper)));
}
