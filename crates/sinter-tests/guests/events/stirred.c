// Processes do a random few things, each at a scale at which the scheduler changes its ways. Then each must be got out of
// a computation, a wait or a call that sleeps in the host, by a timer or by its parent.
#include "case.h"

#include <poll.h>
#include <sched.h>
#include <sys/time.h>

enum { PLAYERS = 4, ROUNDS = 40, REQUESTS = 30, ANSWER = 'a' };

static volatile sig_atomic_t caught;
static unsigned seed;

static void note(int number) { caught |= number != SIGUSR1; }

static int below(int limit) { return rand_r(&seed) % limit; }

// Between 16 µs and 32 ms, with each doubling as likely as the next.
static long some_us(void) {
    long least = 16L << below(11);
    return least + below(least);
}

static void *doze(void *unused) { return usleep(200), unused; }

static void do_something(int fifo) {
    switch (below(9)) {
    case 0 ... 2:
        for (long end = now_us() + some_us() / 2; now_us() < end;) {}
        break;
    case 3: usleep(some_us() / 8); break;
    case 4: MUST(kill(getpid(), SIGUSR1)); break;
    case 5: MUST(access(".", F_OK)); break;
    case 6: sched_yield(); break;
    case 7: poll(&(struct pollfd){fifo, POLLIN, 0}, 1, below(2)); break;
    case 8:
        if (below(4) == 0) join_thread(start_thread(doze, NULL));
        break;
    }
}

// The first byte that is not a request says whether a timer is to end the wait.
static void play(int requests, int answers) {
    char request;
    int fifo = below(2) ? MUST(open("quiet", O_RDWR)) : -1;
    if (below(2)) alarm(100);
    while (read(requests, &request, 1) == 1 && request == ANSWER) {
        MUST(access(".", F_OK));
        CHECK(write(answers, &request, 1) == 1);
    }
    // It repeats, since a signal that comes just before a wait does not end it.
    if (request) MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 2 * some_us()}}, NULL));
    for (int left = below(4); left > 0; left--) do_something(fifo);
    for (int way = below(4); !caught;) {
        if (way == 0) pause();
        if (way == 1) FAILS(open("unopened", O_RDONLY), EINTR);
    }
}

static void stir(unsigned first_seed) {
    MUST(mkfifo("quiet", 0600)), MUST(mkfifo("unopened", 0600));
    int signals[] = {SIGALRM, SIGUSR1, SIGUSR2}, failures = 0;
    for (int index = 0; index < 3; index++) MUST(sigaction(signals[index], &(struct sigaction){.sa_handler = note}, NULL));
    for (int round = 0; round < ROUNDS; round++) {
        int requests[PLAYERS][2], answers[2];
        pid_t players[PLAYERS];
        char byte = ANSWER, has_timer[PLAYERS];
        MUST(pipe(answers));
        for (int index = 0; index < PLAYERS; index++) {
            seed = first_seed + round * PLAYERS + index;
            MUST(pipe(requests[index]));
            players[index] = CHILD(play(requests[index][0], answers[1]));
        }
        for (int count = 0; count < REQUESTS * PLAYERS; count++) {
            CHECK(write(requests[count % PLAYERS][1], &byte, 1) == 1 && read(answers[0], &byte, 1) == 1);
            usleep(50);
        }
        for (int index = 0; index < PLAYERS; index++) {
            has_timer[index] = below(4) != 0;
            CHECK(write(requests[index][1], &has_timer[index], 1) == 1);
            usleep(some_us() / 8);
        }
        for (int index = 0; index < PLAYERS; index++) {
            int status;
            while (!MUST(waitpid(players[index], &status, has_timer[index] ? 0 : WNOHANG)))
                MUST(kill(players[index], SIGUSR2)), usleep(2000);
            failures += status != 0;
            close(requests[index][0]), close(requests[index][1]);
        }
        close(answers[0]), close(answers[1]);
    }
    SHOW(failures);
}

CASE(every_wait_ends, timeout=60) { stir(1); }

CASE(every_wait_ends_in_the_batch_class, timeout=60) {
    MUST(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}));
    stir(1000);
}
