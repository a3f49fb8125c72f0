// Files of the kernel's that tell poll of changes, and others that have no positions.
#include "files.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/inotify.h>

CASE(epoll_takes_what_the_kernel_can_watch) {
    int epoll = MUST(epoll_create1(0));
    const char *paths[] = {"/proc/self/mounts", "/proc/self/mountinfo", "/proc/sys/kernel/hostname", "/proc/self/stat",
                           "/sys/kernel/uevent_seqnum", "/dev/random", "/dev/null", "/dev/shm/empty"};
    close(MUST(creat("/dev/shm/empty", 0600)));
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
        struct pollfd entry = {open(paths[i], O_RDONLY), POLLIN | POLLOUT | POLLPRI, 0};
        puts(paths[i]);
        SHOW(epoll_ctl(epoll, EPOLL_CTL_ADD, entry.fd, &(struct epoll_event){EPOLLPRI, {0}}));
        SHOW(poll(&entry, 1, 0)), SHOW(entry.revents);
        if (strncmp(paths[i], "/dev/", 5) != 0) SHOW(fcntl(entry.fd, F_SETFL, O_ASYNC)), SHOW(fcntl(entry.fd, F_GETFL));
    }
}

HELPER(watch_mounts) {
    struct pollfd entry = {MUST(open("/proc/self/mountinfo", O_RDONLY)), POLLPRI, 0};
    SHOW(poll(&entry, 1, 0));
    MUST(creat("watching", 0600));
    SHOW(poll(&entry, 1, -1)), SHOW(entry.revents), SHOW(poll(&entry, 1, 0));
}

CASE(a_mount_ends_a_wait, outside, root) {
    pid_t pod = CHILD(execlp("sh", "sh", "-c", "exec $RUN \"$0\" watch_mounts", arguments[0], NULL));
    while (access("watching", F_OK) != 0) sleep_ms(5);
    CHECK(system("mkdir point && mount -t tmpfs none point") == 0);
    show_end(pod);
}

CASE(no_positions) {
    char room[64];
    int files[] = {MUST(inotify_init()), MUST(open("/dev/ptmx", O_RDWR | O_NOCTTY))};
    for (int i = 0; i < 2; i++) SHOW(pread(files[i], room, sizeof room, 0));
}

static _Atomic bool has_fired;
static void *spin(void *unused) {
    while (!has_fired) {}
    return unused;
}
// Under Sinter, guests of one space never wait for a CPU in the kernel's eyes. So the load comes from outside.
HELPER(await_pressure) {
    const char trigger[] = "some 1000 2000000";
    struct pollfd entry = {MUST(open("/proc/pressure/cpu", O_RDWR | O_NONBLOCK)), POLLPRI, 0};
    SHOW(poll(&entry, 1, 0)), SHOW(entry.revents);
    MUST(write(entry.fd, trigger, sizeof trigger));
    SHOW(poll(&entry, 1, 20000)), SHOW(entry.revents), SHOW(poll(&entry, 1, 0));
}
CASE(a_pressure_trigger_ends_a_wait, outside, root) {
    if (opens("/proc/pressure/cpu", O_RDWR) == -1) skip("the kernel does not measure pressure");
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    for (int count = 0; count < 2; count++) CHECK(!pthread_setaffinity_np(start_thread(spin, NULL), sizeof one, &one));
    SHOW(system(format("$RUN %s await_pressure", arguments[0])));
    has_fired = true;
}
