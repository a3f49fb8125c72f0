// Processes of one thread answer many short requests, as a database's do. Then one of them stays busy, and must still
// get its timers and its events: while the others go on, once they have stopped, and once they have ended.
#include "case.h"

#include <sys/time.h>

enum { SERVERS = 3, ROUNDS = 150, ANSWER = 'a' };
enum others { GO_ON, STOP, END };

static struct server {
    pid_t pid;
    int requests, answers;
} servers[SERVERS];
static volatile sig_atomic_t caught;

static void note(int number) { caught = number; }

// Answers requests, each with a file call, until one asks for `stay_busy`. An alarm is pending all the while.
static void serve(int requests, int answers, void (*prepare)(void), void (*stay_busy)(void)) {
    char request;
    MUST(sigaction(SIGALRM, &(struct sigaction){.sa_handler = note}, NULL));
    alarm(100);
    prepare();
    while (read(requests, &request, 1) == 1 && request == ANSWER) {
        MUST(access(".", F_OK));
        CHECK(write(answers, &request, 1) == 1);
    }
    stay_busy();
}

static void ask(struct server server) {
    char byte = ANSWER;
    CHECK(write(server.requests, &byte, 1) == 1 && read(server.answers, &byte, 1) == 1);
    usleep(100);
}

static void end_others(void) {
    for (int index = 1; index < SERVERS; index++) kill(servers[index].pid, SIGKILL), reap(servers[index].pid);
}

static void nothing(void) {}

// `provoke` is called once the first server has been told to stay busy.
static void play(void (*prepare)(void), void (*stay_busy)(void), void (*provoke)(void)) {
    MUST(mkfifo("fifo", 0600));
    for (enum others others = GO_ON; others <= END; others++) {
        for (int index = 0; index < SERVERS; index++) {
            int requests[2], answers[2];
            MUST(pipe(requests)), MUST(pipe(answers));
            pid_t pid = CHILD(serve(requests[0], answers[1], index ? nothing : prepare, stay_busy));
            servers[index] = (struct server){pid, requests[1], answers[0]};
        }
        for (int round = 0; round < ROUNDS * SERVERS; round++) ask(servers[round % SERVERS]);
        CHECK(write(servers[0].requests, "", 1) == 1);
        usleep(500);
        if (others == END) end_others();
        provoke();
        int status;
        while (!MUST(waitpid(servers[0].pid, &status, others == GO_ON ? WNOHANG : 0))) ask(servers[1]);
        SHOW(status);
        if (others != END) end_others();
    }
}

static void set_alarm_soon(void) { MUST(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 50000}, NULL)); }

static void compute_until_caught(void) {
    while (!caught) {}
}

static void compute_until_alarm(void) { set_alarm_soon(), compute_until_caught(); }

CASE(a_timer_ends_a_computation) { play(nothing, compute_until_alarm, nothing); }

static void shrug(int number) { (void)number; }

// Another signal comes first, between one and two milliseconds after the request.
static void compute_past_a_signal(void) {
    signal(SIGUSR1, shrug);
    set_alarm_soon();
    for (long end = now_ms() + 2; now_ms() < end;) {}
    MUST(kill(getpid(), SIGUSR1));
    compute_until_caught();
}

CASE(a_timer_ends_a_computation_that_a_signal_has_interrupted) { play(nothing, compute_past_a_signal, nothing); }

static void open_until_alarm(void) {
    set_alarm_soon();
    FAILS(open("fifo", O_RDONLY), EINTR);
}

CASE(a_timer_ends_a_call_that_sleeps_in_the_host) { play(nothing, open_until_alarm, nothing); }

static void await_input_by_signal(void) {
    int fifo = MUST(open("fifo", O_RDWR));
    signal(SIGIO, note);
    MUST(fcntl(fifo, F_SETOWN, getpid())), MUST(fcntl(fifo, F_SETFL, O_ASYNC));
}

static void give_input(void) {
    int fifo = MUST(open("fifo", O_WRONLY));
    CHECK(write(fifo, "x", 1) == 1 && close(fifo) == 0);
}

CASE(input_ends_a_computation) { play(await_input_by_signal, compute_until_caught, give_input); }
