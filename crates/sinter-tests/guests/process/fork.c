// fork and vfork.
#include "case.h"
#include <sched.h>
#include <spawn.h>

CASE(ids_and_memory) {
    static volatile int value = 1;
    pid_t parent = getpid();
    int ends[2];
    MUST(pipe(ends));
    pid_t told, child = CHILD({
        CHECK(getppid() == parent && gettid() == getpid() && value++ == 1);
        MUST(write(ends[1], &(pid_t){getpid()}, sizeof(pid_t)));
    });
    CHECK(read(ends[0], &told, sizeof told) == sizeof told && told == child);
    show_end(child);
    SHOW(value);
}

CASE(descriptors_are_copied_and_offsets_shared) {
    int file = MUST(open("file", O_RDWR | O_CREAT, 0600));
    show_end(CHILD(MUST(write(file, "abc", 3)); close(file); MUST(chdir("/")); umask(077)));
    SHOW(lseek(file, 0, SEEK_CUR));
    SHOW(access("file", F_OK));
    SHOW(umask(0));
}

static int descend(int depth) { return depth ? WEXITSTATUS(reap(CHILD(_exit(descend(depth - 1))))) + 1 : 0; }
CASE(nested) { SHOW(descend(12)); }

CASE(many) {
    int ends[2], status, sum = 0;
    MUST(pipe(ends));
    for (int i = 0; i < 50; i++) CHILD(close(ends[1]); _exit(i + read(ends[0], &status, 1)));
    close(ends[1]);
    while (wait(&status) > 0) sum += WEXITSTATUS(status);
    SHOW(sum);
}

static void *fork_often(void *unused) {
    for (int round = 0; round < 20; round++) CHECK(reap(CHILD(CHECK(gettid() == getpid()); free(malloc(1 << 20)))) == 0);
    return unused;
}

CASE(from_several_threads) {
    pthread_t other = start_thread(fork_often, NULL);
    fork_often(NULL);
    join_thread(other);
}

CASE(child_starts_threads) { show_end(CHILD(join_thread(start_thread(fork_often, NULL)))); }

CASE(vfork_shares_memory_and_waits) {
    static volatile int value;
    pid_t child = vfork();
    if (child == 0) {
        sleep_ms(10);
        value = 1;
        close(1);
        _exit(3);
    }
    SHOW(value);
    show_end(child);
}

CASE(vfork_child_is_killed) {
    pid_t child = vfork();
    if (child == 0) kill(getpid(), SIGKILL), _exit(1);
    show_end(child);
}

CASE(spawn) {
    pid_t child;
    SHOW(posix_spawn(&child, "/missing", NULL, NULL, (char *[]){"missing", NULL}, environ));
    for (int round = 0; round < 40; round++)
        CHECK(posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, environ) == 0 && reap(child) == 0);
    SHOW(system("echo from a shell; exit 2"));
}

CASE(clone_stores_ids) {
    pid_t in_parent = 0, in_child = 0;
    pid_t child = MUST(syscall(SYS_clone, CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | SIGCHLD, 0, &in_parent, &in_child, 0));
    if (child == 0) _exit(in_child != getpid());
    CHECK(in_parent == child && in_child == 0);
    show_end(child);
}
