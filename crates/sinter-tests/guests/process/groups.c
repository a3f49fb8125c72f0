// Process groups and sessions.
#include "case.h"

CASE(inherited) {
    pid_t group = getpgrp(), session = getsid(0);
    show_end(CHILD(CHECK(getpgrp() == group && getsid(0) == session && getpgid(getppid()) == group)));
}

CASE(new_session) {
    show_end(CHILD({
        CHECK(setsid() == getpid() && getpgrp() == getpid() && getsid(0) == getpid());
        SHOW(setsid());
        SHOW(setpgid(0, 0));
        SHOW(open("/dev/tty", O_RDWR));
        show_end(CHILD(CHECK(getsid(0) == getppid())));
    }));
}

HELPER(waits) {
    MUST(write(9, "", 1));
    pause();
}

CASE(errors) {
    int ends[2];
    char byte;
    SHOW(getpgid(999999));
    SHOW(getsid(999999));
    SHOW(setpgid(0, -1));
    SHOW(setpgid(0, 999999));
    SHOW(kill(-999999, 0));
    show_end(CHILD(SHOW(setpgid(getppid(), 0))));
    MUST(pipe(ends));
    pid_t child = CHILD(dup2(ends[1], 9); exec_helper("waits"));
    MUST(read(ends[0], &byte, 1));
    SHOW(setpgid(child, child));
    kill(child, SIGTERM);
    show_end(child);
}

CASE(signal_and_wait_for_a_group) {
    pid_t leader = CHILD(pause()), member = CHILD(pause()), outsider = CHILD(pause());
    int status;
    MUST(setpgid(leader, leader));
    MUST(setpgid(member, leader));
    MUST(kill(-leader, SIGTERM));
    while (waitpid(-leader, &status, 0) > 0) SHOW(status);
    SHOW(waitpid(0, &status, WNOHANG));
    kill(outsider, SIGKILL);
    show_end(outsider);
}

static volatile sig_atomic_t received;
static void count(int number) { received += number == SIGRTMIN; }

CASE(own_group_gets_a_signal_once) {
    MUST(setpgid(0, 0));
    signal(SIGRTMIN, count);
    pid_t child = CHILD(while (!received) sleep_ms(1); sleep_ms(30); _exit(received));
    MUST(kill(0, SIGRTMIN));
    show_end(child);
    SHOW(received);
}
