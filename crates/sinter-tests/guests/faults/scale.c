// Many connections and programs come and go, and the pod's memory returns to its level.
// With SINTER_SOAK set, the counts are those of a soak run, and the time per item is checked too.
// case: outside sinter-only timeout=300
#include "memory.h"
#include "traffic.h"

#include <spawn.h>

enum { PORT = 7101, AT_ONCE = 10000, LEEWAY_KIB = 6 << 10 };

static long count(long usual, long soak) {
    return getenv("SINTER_SOAK") ? soak : usual;
}

static void exchange(int client, int server) {
    tell(client), hear(server), tell(server), hear(client);
}

// The clients are another process's, since both ends together would pass a usual limit on descriptors.
static void connections_at_once(long total) {
    static int ends[AT_ONCE];
    int listener = listen_on(PORT);
    pid_t clients = CHILD({
        for (long index = 0; index < total; index++) hear(ends[index] = connect_to(PORT));
        for (long index = 0; index < total; index++) tell(ends[index]), hear(ends[index]);
    });
    for (long index = 0; index < total; index++) tell(ends[index] = MUST(accept(listener, NULL, NULL)));
    for (long index = 0; index < total; index++) hear(ends[index]), tell(ends[index]);
    CHECK(reap(clients) == 0);
    for (long index = 0; index < total; index++) close(ends[index]);
    close(listener);
}

static void short_connections(long total) {
    int listener = listen_on(PORT);
    while (total--) {
        int client = connect_to(PORT), server = MUST(accept(listener, NULL, NULL));
        exchange(client, server);
        close(client), close(server);
    }
    close(listener);
}

HELPER(brief) {}

static void programs(long total) {
    while (total--) {
        pid_t child;
        if (total % 2) child = CHILD(exec_helper("brief"));
        else CHECK(posix_spawn(&child, arguments[0], NULL, NULL, (char *[]){"brief", "brief", NULL}, NULL) == 0);
        CHECK(reap(child) == 0);
    }
}

// Does a tenth of the work, then all of it, and waits to be measured after each.
static void in_two_steps(void (*work)(long), long total) {
    start_traffic();
    for (long share = 10; share > 0; share -= 9) {
        long start = now_ms();
        work(total / share);
        long took = now_ms() - start;
        CHECK(write(1, &took, sizeof took) == sizeof took);
        hear(0);
    }
    finish_traffic();
}

HELPER(pod_at_once) {
    in_two_steps(connections_at_once, AT_ONCE);
}

HELPER(pod_short) {
    in_two_steps(short_connections, count(20000, 1000000));
}

HELPER(pod_programs) {
    in_two_steps(programs, count(200, 10000));
}

static void measure(const char *helper) {
    int input[2], output[2];
    long took[2], memory[2];
    MUST(pipe2(input, O_CLOEXEC)), MUST(pipe2(output, O_CLOEXEC));
    pid_t pod = CHILD(dup2(input[0], 0); dup2(output[1], 1); execlp("sinter", "sinter", "run", "--", arguments[0], helper, NULL));
    close(output[1]);
    for (int step = 0; step < 2; step++) {
        CHECK(read(output[0], &took[step], sizeof(long)) == sizeof(long));
        memory[step] = memory_kib();
        printf("%ld ms, then %ld KiB\n", took[step], memory[step]);
        tell(input[1]);
    }
    CHECK(reap(pod) == 0);
    CHECK(memory[0] > 0 && memory[1] < memory[0] + LEEWAY_KIB);
    if (getenv("SINTER_SOAK")) CHECK(took[1] < 30 * (took[0] + 20));
}

CASE(many_connections_at_once) {
    allow_descriptors(AT_ONCE + 32);
    measure("pod_at_once");
}

CASE(many_short_connections) {
    measure("pod_short");
}

CASE(many_programs) {
    measure("pod_programs");
}
