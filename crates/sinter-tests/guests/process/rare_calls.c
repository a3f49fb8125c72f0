// Calls that few programs make, and corners of common ones.
#include "case.h"

#include <dirent.h>
#include <linux/futex.h>
#include <sys/file.h>
#include <sys/personality.h>
#include <sys/resource.h>
#include <sys/uio.h>

enum { FUTEX_WAKE_2 = 454, FUTEX_WAIT_2, FUTEX_REQUEUE_2, SETXATTRAT = 463, GETXATTRAT, LISTXATTRAT, REMOVEXATTRAT };
enum { PRIVATE_WORD = 2 | FUTEX_PRIVATE_FLAG };

static unsigned words[2];

static void *wait_on_first(void *unused) {
    (void)unused;
    return (void *)syscall(FUTEX_WAIT_2, words, 0UL, 1UL, PRIVATE_WORD, NULL, 0);
}

CASE(newer_futex_calls) {
    if (syscall(FUTEX_WAKE_2, words, 1UL, 1, PRIVATE_WORD) < 0 && errno == ENOSYS) skip("needs Linux 6.7");
    SHOW(syscall(FUTEX_WAKE_2, words, 1UL, 1, 0));
    SHOW(syscall(FUTEX_WAIT_2, words, 1UL, 1UL, PRIVATE_WORD, NULL, 0));
    SHOW(syscall(FUTEX_WAIT_2, words, 1UL << 32, 1UL, PRIVATE_WORD, NULL, 0));
    SHOW(syscall(FUTEX_WAIT_2, words, 0UL, 1UL, PRIVATE_WORD, &(struct timespec){0, 1}, CLOCK_MONOTONIC));
    pthread_t thread = start_thread(wait_on_first, NULL);
    unsigned long pair[2][3] = {{0, (unsigned long)words, PRIVATE_WORD}, {0, (unsigned long)(words + 1), PRIVATE_WORD}};
    while (MUST(syscall(FUTEX_REQUEUE_2, pair, 0, 0, 1)) == 0) sleep_ms(1);
    SHOW(syscall(FUTEX_WAKE_2, words + 1, 1UL, 0, PRIVATE_WORD));
    SHOW(syscall(FUTEX_WAKE_2, words + 1, 1UL, 1, PRIVATE_WORD));
    SHOW(join_thread(thread));
}

CASE(attributes_by_directory) {
    char text[32] = "value";
    unsigned long arguments[3] = {(unsigned long)text, 5, 0};
    MUST(creat("file", 0600));
    if (syscall(LISTXATTRAT, AT_FDCWD, "file", 0, NULL, 0) < 0 && errno == ENOSYS) skip("needs Linux 6.13");
    SHOW(syscall(SETXATTRAT, AT_FDCWD, "file", 0, "user.key", arguments, 24UL));
    SHOW(syscall(GETXATTRAT, AT_FDCWD, "file", 0, "user.key", arguments, 16UL));
    SHOW(syscall(GETXATTRAT, AT_FDCWD, "file", 0, "user.key", arguments, 8UL));
    SHOW(syscall(LISTXATTRAT, AT_FDCWD, "file", AT_SYMLINK_NOFOLLOW, text, sizeof text));
    SHOW(syscall(REMOVEXATTRAT, AT_FDCWD, "file", 1, "user.key"));
    SHOW(syscall(REMOVEXATTRAT, AT_FDCWD, "file", 0, "user.key"));
}

CASE(comparing_processes) {
    pid_t self = getpid(), child = CHILD(pause());
    if (syscall(SYS_kcmp, self, self, 1, 0, 0) < 0 && errno == ENOSYS) skip("the kernel has no kcmp");
    for (int kind = 0; kind < 5; kind++) SHOW(syscall(SYS_kcmp, self, child, kind, 1, 1) == 0);
    SHOW(syscall(SYS_kcmp, self, self, 0, 1, 99));
    kill(child, SIGKILL);
    show_end(child);
}

CASE(advice_by_pidfd) {
    struct iovec range = {MUST(mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), 8192};
    SHOW(syscall(SYS_process_madvise, MUST(syscall(SYS_pidfd_open, getpid(), 0)), &range, 1, MADV_COLD, 0));
    SHOW(syscall(SYS_restart_syscall));
}

CASE(fixed_addresses_pass_to_children) {
    SHOW(personality(ADDR_NO_RANDOMIZE));
    show_end(CHILD(_exit(personality(0xffffffff) == ADDR_NO_RANDOMIZE)));
}

CASE(a_large_stack_limit_takes_no_address_space) {
    struct rlimit stack, space = {512 << 20, 512 << 20};
    MUST(getrlimit(RLIMIT_STACK, &stack));
    stack.rlim_cur = stack.rlim_max;
    MUST(setrlimit(RLIMIT_STACK, &stack));
    MUST(setrlimit(RLIMIT_AS, &space));
    show_end(CHILD(execl("/bin/true", "true", NULL)));
}

CASE(a_reaped_child_leaves_proc_at_once) {
    for (int round = 0; round < 20; round++) {
        char path[32];
        snprintf(path, sizeof path, "/proc/%d", MUST(waitpid(CHILD(), NULL, 0)));
        CHECK(access(path, F_OK) < 0);
        DIR *listing = opendir("/proc");
        for (struct dirent *entry; (entry = readdir(listing));) CHECK(strcmp(entry->d_name, path + strlen("/proc/")));
        closedir(listing);
    }
}

CASE(work_before_a_sleep_in_the_host_is_counted) {
    struct timespec before, after;
    MUST(mkfifo("fifo", 0600));
    pid_t writer = CHILD(sleep_ms(300); open("fifo", O_WRONLY));
    do MUST(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before));
    while (before.tv_sec == 0 && before.tv_nsec < 50000000);
    MUST(open("fifo", O_RDONLY));
    MUST(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after));
    CHECK(after.tv_sec > before.tv_sec || after.tv_nsec >= before.tv_nsec);
    show_end(writer);
}

CASE(an_exit_does_not_hang_up_a_group_that_was_orphaned_before) {
    show_end(CHILD({
        MUST(setsid());
        pid_t stopped = CHILD(raise(SIGSTOP));
        MUST(waitpid(stopped, NULL, WUNTRACED));
        MUST(waitpid(CHILD(), NULL, 0));
        sleep_ms(50);
        kill(stopped, SIGKILL);
        MUST(waitpid(stopped, NULL, 0));
    }));
}

CASE(a_child_that_sleeps_in_the_host_can_be_looked_at) {
    char path[32], text[8];
    MUST(flock(MUST(creat("lock", 0600)), LOCK_EX));
    pid_t child = CHILD(flock(MUST(open("lock", O_RDONLY)), LOCK_EX));
    sleep_ms(50);
    snprintf(path, sizeof path, "/proc/%d/cmdline", child);
    SHOW(read(MUST(open(path, O_RDONLY)), text, sizeof text));
    kill(child, SIGKILL);
    show_end(child);
}

CASE(pages_in_the_cache) {
    enum { CACHESTAT = 451 };
    unsigned long range[2] = {0, 0}, counts[5];
    int file = MUST(memfd_create("file", 0));
    MUST(pwrite(file, "x", 1, 8192));
    if (syscall(CACHESTAT, file, range, counts, 0) < 0 && errno == ENOSYS) skip("needs Linux 6.5");
    SHOW(counts[0]);
    SHOW(syscall(CACHESTAT, file, range, counts, 1));
    SHOW(syscall(CACHESTAT, 99, range, counts, 0));
}
