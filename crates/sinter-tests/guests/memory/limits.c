// The resource limits on memory hold for each process by itself.
#include "files/files.h"

#include <linux/capability.h>
#include <mqueue.h>
#include <sys/resource.h>
#include <sys/shm.h>

enum { KIB = 1024, PAGE = 4 * KIB, MIB = 1024 * KIB, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static void set_soft(int resource, rlim_t soft) {
    struct rlimit limit;
    MUST(getrlimit(resource, &limit));
    if (soft > limit.rlim_max) skip("a hard limit is too low");
    MUST(setrlimit(resource, &(struct rlimit){soft, limit.rlim_max}));
}

static void drop_capabilities(void) {
    MUST(syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, (uint32_t[6]){0}));
}

static char *pages(long count, int flags) { return mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, ANONYMOUS | flags, -1, 0); }

__attribute__((noinline)) static int use_stack(long bytes) {
    volatile char frame[2 * KIB];
    frame[0] = 0;
    return (bytes > (long)sizeof frame ? use_stack(bytes - sizeof frame) : 0) + frame[0];
}

static void try_stack(long bytes) { show_end(CHILD(use_stack(bytes))); }

CASE(stack_follows_its_limit, notices) {
    set_soft(RLIMIT_STACK, MIB);
    try_stack(MIB / 2), try_stack(2 * MIB);
    set_soft(RLIMIT_STACK, 32 * MIB);
    try_stack(24 * MIB), try_stack(40 * MIB);
}

CASE(stack_keeps_what_it_has_used, notices) {
    use_stack(3 * MIB);
    set_soft(RLIMIT_STACK, MIB);
    try_stack(2 * MIB), try_stack(4 * MIB);
}

HELPER(uses_some_stack) { use_stack(100 * KIB); }

CASE(small_stack_of_a_new_program, notices) {
    show_end(CHILD(set_soft(RLIMIT_STACK, 64 * KIB); exec_helper("uses_some_stack")));
    show_end(CHILD(set_soft(RLIMIT_STACK, 256 * KIB); exec_helper("uses_some_stack")));
}

static void show_locked(void) { show_line("/proc/self/status", "VmLck"); }

CASE(locked_pages) {
    set_soft(RLIMIT_MEMLOCK, 16 * PAGE), drop_capabilities();
    char *area = MUST(pages(32, 0));
    SHOW(mlock(area, 12 * PAGE)), SHOW(mlock(area + 8 * PAGE, 8 * PAGE)), SHOW(mlock(area + 16 * PAGE, 1)), show_locked();
    CHECK(reap(CHILD(show_locked(); SHOW(mlock(area + 16 * PAGE, 16 * PAGE)))) == 0);
    MUST(munlock(area, 4 * PAGE)), MUST(munmap(area + 4 * PAGE, 4 * PAGE)), show_locked();
    FAILS(pages(9, MAP_LOCKED), EAGAIN);
    char *locked = MUST(pages(4, MAP_LOCKED));
    FAILS(mremap(locked, 4 * PAGE, 9 * PAGE, MREMAP_MAYMOVE), EAGAIN);
    MUST(mremap(locked, 4 * PAGE, 8 * PAGE, MREMAP_MAYMOVE)), show_locked();
    SHOW(mlockall(MCL_CURRENT)), SHOW(munlockall()), show_locked();
    SHOW(mlockall(MCL_FUTURE));
    FAILS(pages(17, 0), EAGAIN);
    MUST(pages(2, 0)), show_locked();
    // The end of this mapping is beyond the end of its file.
    MUST(mmap(NULL, 4 * PAGE, PROT_READ, MAP_PRIVATE, make_file("short", "x"), 0)), show_locked();
    MUST(munlockall()), set_soft(RLIMIT_MEMLOCK, 0);
    SHOW(mlock(area, 1)), SHOW(mlockall(MCL_FUTURE));
    FAILS(pages(1, MAP_LOCKED), EPERM);
}

CASE(a_small_program_locks_itself) {
    set_soft(RLIMIT_MEMLOCK, 6 * MIB), drop_capabilities();
    SHOW(mlockall(MCL_CURRENT | MCL_FUTURE));
}

CASE(locked_segment) {
    int segment = MUST(shmget(IPC_PRIVATE, 64 * PAGE, 0600));
    set_soft(RLIMIT_MEMLOCK, 16 * PAGE), drop_capabilities();
    SHOW(shmctl(segment, SHM_LOCK, NULL));
    set_soft(RLIMIT_MEMLOCK, 4 * MIB);
    SHOW(shmctl(segment, SHM_LOCK, NULL));
}

static int make_queue(const char *name) {
    return mq_open(name, O_CREAT | O_RDWR, 0600, &(struct mq_attr){.mq_maxmsg = 4, .mq_msgsize = KIB}) < 0 ? -1 : 0;
}

CASE(message_queues) {
    CHECK(reap(CHILD(set_soft(RLIMIT_MSGQUEUE, KIB); SHOW(make_queue("/refused")))) == 0);
    SHOW(make_queue("/made"));
    set_soft(RLIMIT_MSGQUEUE, 0);
    SHOW(make_queue("/made")), SHOW(make_queue("/another"));
}

HELPER(does_nothing) {}

CASE(program_larger_than_its_limit, notices) {
    SHOW(reap(CHILD(close(2); set_soft(RLIMIT_AS, 64 * KIB); exec_helper("does_nothing"))) == SIGSEGV);
}

HELPER(raises_soft_limits) {
    set_soft(RLIMIT_FSIZE, 64 * MIB), set_soft(RLIMIT_MEMLOCK, 64 * PAGE), drop_capabilities();
    SHOW(pwrite(make_file("large", ""), "x", 1, 48 * MIB)), SHOW(mlock(MUST(pages(64, 0)), 64 * PAGE));
}

CASE(soft_limits_from_outside_can_be_raised, outside) {
    set_soft(RLIMIT_FSIZE, 32 * MIB), set_soft(RLIMIT_MEMLOCK, PAGE);
    execlp("sh", "sh", "-c", "exec $RUN \"$0\" raises_soft_limits", arguments[0], NULL);
}
