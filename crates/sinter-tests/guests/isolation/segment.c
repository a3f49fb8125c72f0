// The kernel attaches a System V segment with no key, so under strict isolation a guest leaves its neighbours first.
// case: keys sinter-only needs=jq option=--isolation=strict
#include "case.h"

#include <sys/shm.h>

static bool is_placed(const char *reason) {
    char command[200];
    snprintf(command, sizeof command, "sinter ps --json | jq -e '.pods[0].processes[0].not_fused == %s' >/dev/null", reason);
    return system(command) == 0;
}

HELPER(neighbour) { CHECK(write(9, "", 1) == 1), pause(); }

CASE(is_attached_away_from_neighbours) {
    int ready[2], segment = MUST(shmget(IPC_PRIVATE, 4096, 0600));
    MUST(pipe(ready));
    pid_t neighbour = CHILD(MUST(dup2(ready[1], 9)), exec_helper("neighbour"));
    CHECK(read(ready[0], &(char){0}, 1) == 1 && is_placed("null"));
    char *first = MUST(shmat(segment, NULL, 0)), *second = MUST(shmat(segment, NULL, SHM_RDONLY));
    *first = 7;
    CHECK(*(volatile char *)second == 7 && is_placed("\"it has attached a System V segment\""));
    kill(neighbour, SIGKILL), reap(neighbour);
}
