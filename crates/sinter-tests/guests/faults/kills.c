// A host process of the pod gets SIGKILL from outside, at a random moment. Its guests are reaped, or the pod ends and
// says why. It never hangs, and leaves nothing behind. SINTER_SEED chooses other moments.
// case: outside sinter-only timeout=90
#include "traffic.h"

#include <dirent.h>
#include <sys/prctl.h>

enum { ROUNDS = 30, WORKERS = 4, FAILED = 125 };

// Each works in its own way until it is killed: asleep, computing, making syscalls, or forking.
static void work(int kind) {
    int ends[2];
    MUST(pipe(ends));
    for (volatile long count = 0;; count++) {
        if (kind == 0) sleep_ms(5);
        if (kind == 2) tell(ends[1]), hear(ends[0]), count % 256 ? (void)0 : sleep_ms(1);
        if (kind == 3) reap(CHILD()), sleep_ms(1);
        if (kind == 1 && count % 1000000 == 0) sched_yield();
    }
}

// Starts the workers, each in a space of its own, and ends them when its input ends.
HELPER(pod) {
    pid_t workers[WORKERS];
    char byte;
    start_traffic();
    for (int kind = 0; kind < WORKERS; kind++) workers[kind] = CHILD(setpgid(0, 0); work(kind));
    tell(1);
    CHECK(read(0, &byte, 1) == 0);
    for (int kind = 0; kind < WORKERS; kind++) kill(workers[kind], SIGKILL), CHECK(reap(workers[kind]) == SIGKILL);
    finish_traffic();
}

// Picks one of the spaces, or one of the stand-ins of the workers, among the descendants of the supervisor.
static pid_t pick(pid_t supervisor, bool wants_space) {
    pid_t chosen = 0;
    int seen = 0;
    DIR *processes = opendir("/proc");
    for (struct dirent *entry; (entry = readdir(processes));) {
        char path[300], name[32];
        int pid, parent, group;
        snprintf(path, sizeof path, "/proc/%s/stat", entry->d_name);
        FILE *stat = fopen(path, "r");
        if (!stat) continue;
        bool is_known = fscanf(stat, "%d (%31[^)]) %*c %d %d", &pid, name, &parent, &group) == 4;
        fclose(stat);
        if (!is_known || parent != supervisor) continue;
        bool is_space = strstr(name, "sinter-sp") != NULL;
        if (is_space == wants_space && (is_space || group == pid) && random() % ++seen == 0) chosen = pid;
    }
    closedir(processes);
    return chosen;
}

// Gives whether the pod lived on.
static bool survives_a_kill(bool wants_space) {
    int input[2], output[2], errors = MUST(memfd_create("errors", 0));
    char said[512] = {0};
    MUST(pipe2(input, O_CLOEXEC)), MUST(pipe2(output, O_CLOEXEC));
    pid_t supervisor = CHILD(dup2(input[0], 0); dup2(output[1], 1); dup2(errors, 2);
                             execlp("sinter", "sinter", "run", "--", arguments[0], "pod", NULL));
    close(input[0]), close(output[1]);
    hear(output[0]);
    pid_t victim;
    while (!(victim = pick(supervisor, wants_space))) sleep_ms(1);
    usleep(random() % 3000);
    kill(victim, SIGKILL);
    usleep(random() % 3000);
    close(input[1]);
    int status = reap(supervisor);
    MUST(pread(errors, said, sizeof said - 1, 0));
    printf("status %#x: %s\n", status, said);
    // The first program lives in the home space.
    bool has_ended = status == FAILED << 8 && strstr(said, "killed inside the monitor");
    CHECK(status == 0 || (wants_space && (has_ended || status == SIGKILL)));
    // Whatever outlives the supervisor becomes a child of this process, and has to end by itself.
    while (wait(NULL) != -1) {}
    close(output[0]), close(errors);
    return status == 0;
}

static int survivals(bool wants_space) {
    int count = 0;
    srandom(getenv("SINTER_SEED") ? atoi(getenv("SINTER_SEED")) : 1);
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    for (int round = 0; round < ROUNDS; round++) count += survives_a_kill(wants_space);
    printf("%d of %d pods lived on\n", count, ROUNDS);
    return count;
}

CASE(a_space) {
    CHECK(survivals(true) > 0);
}

// Its child says its pid, and then forks until it is killed.
HELPER(forker) {
    pid_t child = CHILD(printf("%d\n", getpid()); fflush(stdout); for (;;) reap(CHILD()));
    CHECK(reap(child) == SIGKILL);
}

CASE(a_stand_in_that_is_forking) {
    for (int round = 0; round < ROUNDS; round++) {
        int output[2];
        char pid[16] = {0};
        MUST(pipe2(output, O_CLOEXEC));
        pid_t supervisor = CHILD(dup2(output[1], 1); execlp("sinter", "sinter", "run", "--", arguments[0], "forker", NULL));
        close(output[1]);
        CHECK(read(output[0], pid, sizeof pid - 1) > 0 && atoi(pid) > 1);
        usleep(round * 200);
        MUST(kill(atoi(pid), SIGKILL));
        CHECK(reap(supervisor) == 0);
        close(output[0]);
    }
}

CASE(a_stand_in) {
    CHECK(survivals(false) == ROUNDS);
}
