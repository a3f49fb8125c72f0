// A process that maps much memory moves to a space of its own, and must not notice.
#include "case.h"

#include <poll.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/sem.h>
#include <sys/socket.h>

#define LARGE (3l << 30)
enum { BLOCK = 1 << 20, PAGE = 4096 };

static char *map(long length, int protection) {
    return MUST(mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

static void *grow(void *unused) {
    map(LARGE, PROT_READ | PROT_WRITE)[LARGE - 1] = 1;
    return unused;
}

static int full[2], half[2], quiet[2], semaphore;
static char block[BLOCK];

static void *writes(void *) { return (void *)write(full[1], block, BLOCK); }

static void *receives(void *) {
    static char room[10];
    long count = recv(half[0], room, sizeof room, MSG_WAITALL);
    CHECK(memcmp(room, "firstlater", sizeof room) == 0);
    return (void *)count;
}

static void *polls(void *) {
    struct epoll_event event = {EPOLLIN, {0}};
    int set = MUST(epoll_create1(0));
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, quiet[0], &event));
    return (void *)(long)epoll_wait(set, &event, 1, 60000);
}

static void *awaits_signal(void *set) { return (void *)(long)sigwaitinfo(set, NULL); }
static void *locks(void *) { return (void *)(long)flock(MUST(open("lock", O_RDONLY)), LOCK_EX); }
static void *downs(void *) { return (void *)(long)semop(semaphore, &(struct sembuf){0, -1, 0}, 1); }

CASE(calls_go_on) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, NULL);
    int lock = MUST(open("lock", O_CREAT | O_RDONLY, 0600));
    semaphore = MUST(semget(IPC_PRIVATE, 1, 0600));
    MUST(flock(lock, LOCK_EX)), MUST(pipe(full)), MUST(pipe(quiet)), MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, half));
    for (int index = 0; index < BLOCK; index++) block[index] = index % 251;
    MUST(write(half[1], "first", 5));
    void *(*calls[])(void *) = {writes, receives, polls, awaits_signal, locks, downs};
    pthread_t threads[6];
    for (int index = 0; index < 6; index++) threads[index] = start_thread(calls[index], &set);
    sleep_ms(100);
    grow(NULL);
    static char copy[BLOCK];
    for (long done = 0; done < BLOCK;) done += MUST(read(full[0], copy + done, BLOCK - done));
    CHECK(memcmp(copy, block, BLOCK) == 0);
    MUST(write(half[1], "later", 5)), MUST(write(quiet[1], "", 1)), MUST(kill(getpid(), SIGUSR1));
    close(lock), MUST(semop(semaphore, &(struct sembuf){0, 1, 0}, 1));
    for (int index = 0; index < 6; index++) printf("%ld\n", (long)join_thread(threads[index]));
}

static atomic_long shared_count;
static atomic_bool is_done;

static void *counts(void *) {
    long own = 0;
    for (; !is_done; own++) shared_count++;
    return (void *)own;
}

static void *nothing(void *unused) { return unused; }

static void *comes_and_goes(void *) {
    while (!is_done) {
        join_thread(start_thread(nothing, NULL));
        pid_t child = vfork();
        if (child == 0) _exit(0);
        CHECK(reap(child) == 0);
    }
    return NULL;
}

HELPER(busy) {
    pthread_t first = start_thread(counts, NULL), second = start_thread(counts, NULL);
    pthread_t churn = start_thread(comes_and_goes, NULL);
    sleep_ms(2);
    pthread_t rival = start_thread(grow, NULL);
    grow(NULL), join_thread(rival);
    is_done = true;
    join_thread(churn);
    long total = (long)join_thread(first) + (long)join_thread(second);
    CHECK(total == shared_count);
}

CASE(no_store_is_lost) {
    for (int round = 0; round < 10; round++) CHECK(reap(CHILD(exec_helper("busy"))) == 0);
}

CASE(mappings_keep_their_flags) {
    char *locked = map(PAGE, PROT_READ | PROT_WRITE), *wiped = map(PAGE, PROT_READ | PROT_WRITE);
    char *own = map(PAGE, PROT_READ | PROT_WRITE);
    MUST(mlock(locked, PAGE)), MUST(madvise(wiped, PAGE, MADV_WIPEONFORK)), MUST(madvise(own, PAGE, MADV_DONTFORK));
    *locked = 1, *wiped = 2, *own = 3;
    grow(NULL);
    printf("%d %d %d\n", *locked, *wiped, *own);
    // Locked pages cannot be dropped.
    SHOW(madvise(locked, PAGE, MADV_DONTNEED));
    reap(CHILD(printf("%d\n", *wiped); SHOW(msync(own, PAGE, 0))));
}

// Grows in the way that the third argument names, and then says why it is not fused.
HELPER(grows) {
    const char *way = arguments[2];
    if (!strcmp(way, "mmap")) grow(NULL);
    if (!strcmp(way, "steps")) for (int step = 0; step < 48; step++) map(LARGE / 48, PROT_READ | PROT_WRITE);
    if (!strcmp(way, "shared")) MUST(mmap(NULL, LARGE, PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (!strcmp(way, "brk")) for (int step = 0; step < 48; step++) MUST(sbrk(LARGE / 48));
    if (!strcmp(way, "mprotect")) MUST(mprotect(map(LARGE, PROT_NONE), LARGE, PROT_READ | PROT_WRITE));
    if (!strcmp(way, "mremap")) MUST(mremap(map(PAGE, PROT_READ | PROT_WRITE), PAGE, LARGE, MREMAP_MAYMOVE));
    if (!strcmp(way, "reserve")) map(100 * LARGE, PROT_NONE);
    if (!strcmp(way, "reuse")) for (int step = 0; step < 999; step++) munmap(map(4 * BLOCK, PROT_WRITE), 4 * BLOCK);
    if (!strcmp(way, "threads")) for (int step = 0; step < 400; step++) start_thread(nothing, NULL);
    puts(way);
    pause();
}
