// Threads start, share, get their turn and end.
#include "case.h"
#include <sched.h>
#include <stdatomic.h>
#include <sys/prctl.h>

static void *identity(void *value) { return value; }
static void *own_id(void *pid) { return CHECK(getpid() == (long)pid), (void *)(long)gettid(); }

CASE(ids) {
    CHECK(gettid() == getpid());
    long id = (long)join_thread(start_thread(own_id, (void *)(long)getpid()));
    CHECK(id > 0 && id != getpid());
}

CASE(one_after_another) {
    for (long i = 0; i < 1000; i++) CHECK(join_thread(start_thread(identity, (void *)i)) == (void *)i);
}

static pthread_barrier_t barrier;
static void *meet(void *value) { return pthread_barrier_wait(&barrier), value; }

CASE(many_at_once) {
    enum { COUNT = 500 };
    pthread_t threads[COUNT];
    pthread_barrier_init(&barrier, NULL, COUNT);
    for (long i = 0; i < COUNT; i++) threads[i] = start_thread(meet, (void *)i);
    for (long i = 0; i < COUNT; i++) CHECK(join_thread(threads[i]) == (void *)i);
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static long turn;

static void *take_turns(void *place) {
    pthread_mutex_lock(&lock);
    for (int round = 0; round < 1000; round++, turn++) {
        while (turn % 4 != (long)place) pthread_cond_wait(&changed, &lock);
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

CASE(no_lost_wake_up) {
    pthread_t threads[4];
    for (long i = 0; i < 4; i++) threads[i] = start_thread(take_turns, (void *)i);
    for (int i = 0; i < 4; i++) join_thread(threads[i]);
    SHOW(turn);
}

static atomic_int released;

static void *spin(void *unused) {
    while (!released) continue;
    return unused;
}

CASE(spinners_do_not_stall_a_sleeper) {
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) threads[i] = start_thread(spin, NULL);
    for (int i = 0; i < 3; i++) sleep_ms(2);
    released = 1;
    for (int i = 0; i < 3; i++) join_thread(threads[i]);
}

static void *open_fifo(void *flags) { return (void *)(long)MUST(open("fifo", (long)flags)); }

CASE(a_call_that_blocks_in_the_host_stalls_nobody) {
    MUST(mkfifo("fifo", 0600));
    pthread_t reader = start_thread(open_fifo, (void *)O_RDONLY);
    sleep_ms(20);
    open_fifo((void *)O_WRONLY);
    join_thread(reader);
}

static void *sleep_forever(void *unused) { return pause(), unused; }

CASE(exit_ends_every_thread) {
    MUST(mkfifo("fifo", 0600));
    show_end(CHILD({
        start_thread(spin, NULL);
        start_thread(sleep_forever, NULL);
        start_thread(open_fifo, (void *)O_RDONLY);
        sleep_ms(20);
        exit(5);
    }));
}

static void *outlive(void *first) {
    join_thread((pthread_t)first);
    puts("the first thread has ended");
    exit(6);
}

CASE(first_thread_ends_first) {
    show_end(CHILD(start_thread(outlive, (void *)pthread_self()); syscall(SYS_exit, 1)));
}

CASE(cancel) {
    pthread_t sleeper = start_thread(sleep_forever, NULL);
    sleep_ms(5);
    CHECK(pthread_cancel(sleeper) == 0 && join_thread(sleeper) == PTHREAD_CANCELED);
}

static void *rename_self(void *name) {
    char old[16];
    MUST(prctl(PR_GET_NAME, old));
    puts(old);
    MUST(prctl(PR_SET_NAME, name));
    return NULL;
}

CASE(names) {
    rename_self("a name that is far too long");
    join_thread(start_thread(rename_self, "other"));
    rename_self("last");
}

CASE(bad_clone_flags) {
    SHOW(syscall(SYS_clone, CLONE_THREAD, 0, 0, 0, 0));
    SHOW(syscall(SYS_clone, CLONE_SIGHAND, 0, 0, 0, 0));
    SHOW(syscall(SYS_clone, CLONE_THREAD | CLONE_VM, 0, 0, 0, 0));
}

CASE(affinity_reads_back) {
    cpu_set_t allowed, one, got;
    MUST(sched_getaffinity(0, sizeof allowed, &allowed));
    CPU_ZERO(&one);
    SHOW(sched_setaffinity(0, sizeof one, &one));
    for (int cpu = 0; !CPU_COUNT(&one); cpu++)
        if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &one);
    MUST(sched_setaffinity(0, sizeof one, &one));
    MUST(sched_getaffinity(0, sizeof got, &got));
    CHECK(CPU_EQUAL(&one, &got));
}
