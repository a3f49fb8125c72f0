// Threads that sleep in the host: how they show, what they cost, and how many there can be.
#include "case.h"

#include <stdatomic.h>
#include <sys/file.h>
#include <sys/resource.h>

static char *read_proc(const char *path) {
    static char text[4096];
    int file = MUST(open(path, O_RDONLY));
    text[MUST(read(file, text, sizeof text - 1))] = 0;
    return close(file), text;
}

static char *entry(pid_t pid, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return read_proc(path);
}

static void await_sleep(pid_t pid) {
    while (strrchr(entry(pid, "stat"), ')')[2] != 'S') sleep_ms(1);
}

static long cpu_ms(pid_t pid) {
    clockid_t clock;
    struct timespec time;
    CHECK(clock_getcpuclockid(pid, &clock) == 0), MUST(clock_gettime(clock, &time));
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

CASE(a_child_that_waits_to_open_a_fifo_sleeps_and_can_be_read) {
    MUST(mkfifo("fifo", 0600));
    pid_t child = CHILD(MUST(open("fifo", O_RDONLY)));
    await_sleep(child), sleep_ms(200);
    CHECK(strcmp(entry(child, "cmdline"), arguments[0]) == 0);
    await_sleep(child), CHECK(cpu_ms(child) < 100);
    MUST(open("fifo", O_WRONLY)), show_end(child);
}

CASE(ps_lists_such_a_child, sinter-only) {
    MUST(mkfifo("fifo", 0600));
    pid_t child = CHILD(MUST(open("fifo", O_RDONLY)));
    await_sleep(child);
    char command[64];
    snprintf(command, sizeof command, "sinter ps --json | grep -qw %d", child);
    CHECK(system(command) == 0);
}

static atomic_int started, refused;

static int open_lock(long number) {
    char name[32];
    snprintf(name, sizeof name, "lock%ld", number);
    return MUST(open(name, O_CREAT | O_RDONLY, 0600));
}

static void *locks(void *number) {
    int file = open_lock((long)number);
    started++;
    if (flock(file, LOCK_SH)) CHECK(errno == ENOMEM), refused++;
    return close(file), NULL;
}

// Has `count` threads wait for the locks of so many `files`, and calls `meanwhile` before they get them.
static void crowd_locks(int count, int files, void (*meanwhile)(void)) {
    int held[files];
    pthread_t threads[count];
    for (int index = 0; index < files; index++) MUST(flock(held[index] = open_lock(index), LOCK_EX));
    for (long index = 0; index < count; index++) threads[index] = start_thread(locks, (void *)(index % files));
    while (started < count) sleep_ms(1);
    meanwhile();
    for (int index = 0; index < files; index++) close(held[index]);
    for (int index = 0; index < count; index++) join_thread(threads[index]);
}

static void pause_briefly(void) { sleep_ms(50); }

CASE(many_threads_wait_for_one_lock) { crowd_locks(500, 1, pause_briefly), SHOW(refused); }

CASE(many_threads_wait_for_a_lock_each) { crowd_locks(400, 400, pause_briefly), SHOW(refused); }

HELPER(crowds_and_stays) { crowd_locks(200, 200, pause_briefly), MUST(creat("done", 0600)), pause(); }

CASE(spare_threads_retire, outside, sinter-only) {
    const char *script = "$RUN $0 crowds_and_stays & until [ -e done ]; do sleep 0.05; done;"
                         "until [ $(ls -d /proc/[0-9]*/task/* | wc -l) -lt 40 ]; do sleep 0.1; done; kill $!";
    MUST(execlp("sh", "sh", "-c", script, arguments[0], NULL));
}

static void await_refusal(void) {
    while (!refused) sleep_ms(1);
}

HELPER(runs_out) { crowd_locks(100, 100, await_refusal); }

// A guest's own limit counts only the pod's threads. The host's counts the user's other processes too.
CASE(running_out_of_host_threads_is_an_error, outside, sinter-only, root) {
    const char *script = "install $0 guest && install $(command -v sinter) sinter && chmod 777 . &&"
                         "exec setpriv --reuid 61234 --regid 61234 --clear-groups prlimit --nproc=150 sh -c"
                         " 'for _ in $(seq 100); do sleep 60 & done; ./sinter run -- ./guest runs_out'";
    MUST(execlp("sh", "sh", "-c", script, arguments[0], NULL));
}

static void ignore(int signal) { (void)signal; }

static void *waits_in_vain(void *unused) {
    CHECK(flock(open_lock(0), LOCK_SH) == -1 && errno == EINTR);
    refused++;
    return unused;
}

CASE(a_signal_reaches_each_waiter_for_a_lock) {
    MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    MUST(flock(open_lock(0), LOCK_EX));
    pthread_t threads[3];
    for (int index = 0; index < 3; index++) threads[index] = start_thread(waits_in_vain, NULL), sleep_ms(10);
    for (int *index = (int[]){1, 0, 2}, done = 0; done < 3; join_thread(threads[index[done++]]))
        while (refused == done) pthread_kill(threads[index[done]], SIGUSR1), sleep_ms(1);
    SHOW(refused);
}
