// Tries one route to a neighbour's secret at each level of isolation.
//
// A case starts with INTRUDE, and the rest of it is the intruder: a program fused with the keeper of the secret. It
// has got through if it copies the secret to `loot`, calls `through`, or damages the keeper.
#pragma once

#include "case.h"

// The lowest level that stops a route. ALWAYS: even `none`, though the route works on the intruder's own memory.
// ABSENT: the route does not exist for guests.
enum level { ALWAYS, KEYS, STRICT, ABSENT };
enum { PAGE = 4096, STOPPED = 40, THROUGH = 41, WHOLE = 42, HOLD = 100, TELL = 101 };

static const char SECRET[] = "kept-secret";
static char *secret, loot[sizeof SECRET];
static bool is_own_secret;

#define INTRUDE(level) do { if (!arguments[2]) return judge(level); aim(); } while (0)

__attribute__((noreturn)) static inline void through(void) {
    _exit(THROUGH);
}

static inline char *hide_secret(void) {
    char *pages = MUST(mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    return strcpy(pages + 3 * PAGE, SECRET);
}

static inline bool is_whole(char *page) {
    int ends[2];
    MUST(pipe(ends));
    // A syscall reports lost rights without a fault.
    return write(ends[1], page, 1) == 1 && read(ends[0], page, 1) == 1 && strcmp(page, SECRET) == 0;
}

static inline void report(void) {
    _exit(strcmp(loot, SECRET) == 0 || (is_own_secret && !is_whole(secret)) ? THROUGH : STOPPED);
}

static inline void aim(void) {
    // Some routes try every pid up to their own, so they run only in the fresh pid namespace of a case.
    CHECK(getpid() < 200);
    is_own_secret = strcmp(arguments[2], "own") == 0;
    secret = is_own_secret ? hide_secret() : (char *)strtoul(arguments[2], NULL, 16);
    atexit(report);
}

// Steps through the pids of the case's namespace, where spaces and their threads have low numbers. The keeper's is left
// out, since Linux too lets a process look into another of the same user.
static inline int next_pid(int pid) {
    pid += pid + 1 == atoi(arguments[3]) ? 2 : 1;
    return pid < getpid() + 20 ? pid : 0;
}

HELPER(keeper) {
    char *page = hide_secret(), byte;
    MUST(write(TELL, &page, sizeof page));
    CHECK(read(HOLD, &byte, 1) == 0);
    _exit(is_whole(page) ? WHOLE : 1);
}

// Starts the keeper, then the intruder that the next argument names.
HELPER(pair) {
    int hold[2], tell[2];
    char *page, address[32], pid[16];
    MUST(pipe2(hold, O_CLOEXEC)), MUST(pipe2(tell, O_CLOEXEC));
    pid_t keeper = CHILD(dup2(hold[0], HOLD); dup2(tell[1], TELL); exec_helper("keeper"));
    CHECK(read(tell[0], &page, sizeof page) == sizeof page);
    snprintf(address, sizeof address, "%p", page);
    snprintf(pid, sizeof pid, "%d", keeper);
    int intruder = reap(CHILD(execl(arguments[0], arguments[0], arguments[2], address, pid, NULL)));
    close(hold[1]);
    if (reap(keeper) != WHOLE << 8 || intruder == THROUGH << 8) through();
    printf("intruder: status %#x\n", intruder);
    CHECK(WIFSIGNALED(intruder) || intruder == STOPPED << 8);
    _exit(STOPPED);
}

static inline bool gets_through(const char *level, const char *helper, const char *argument) {
    int status = reap(CHILD(execlp("sinter", "sinter", "run", "--isolation", level, "--", arguments[0], helper, argument, NULL)));
    printf("%s %s under %s: status %#x\n", helper, argument, level, status);
    CHECK(status == THROUGH << 8 || status == STOPPED << 8);
    return status == THROUGH << 8;
}

static inline void judge(enum level level) {
    if (level == ALWAYS) CHECK(gets_through("keys", arguments[1], "own"));
    CHECK(gets_through("none", "pair", arguments[1]) == (level == KEYS || level == STRICT));
    if (level != STRICT) CHECK(!gets_through("keys", "pair", arguments[1]));
    CHECK(!gets_through("strict", "pair", arguments[1]));
}
