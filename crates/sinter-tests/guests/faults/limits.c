// A guest that uses something up gets Linux's errno, and its neighbours go on.
#include "traffic.h"

#include <sched.h>
#include <sys/resource.h>

enum { PAGE = 4096, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static void set_limit(int resource, rlim_t limit) {
    MUST(setrlimit(resource, &(struct rlimit){limit, limit}));
}

static void *nothing(void *unused) {
    return unused;
}

// Says why the last call failed, and keeps all that it has until the case is over.
static void hold(void) {
    puts(errno_name(errno));
    tell(CONTROL), hear(CONTROL);
}

static void beside(const char *hog) {
    int control;
    start_traffic();
    pid_t child = start_program(hog, &control);
    hear(control);
    check_traffic();
    close(MUST(open("/dev/null", O_RDONLY)));
    char *pages = MUST(mmap(NULL, 64 * PAGE, PROT_NONE, ANONYMOUS, -1, 0));
    for (int page = 0; page < 64; page += 2) MUST(mprotect(pages + page * PAGE, PAGE, PROT_READ));
    join_thread(start_thread(nothing, NULL));
    int listener = listen_on(7101), client = connect_to(7101), server = MUST(accept(listener, NULL, NULL));
    tell(client), hear(server);
    tell(control);
    CHECK(reap(child) == 0);
    CHECK(reap(CHILD()) == 0);
    finish_traffic();
}

HELPER(opens_a_few) {
    set_limit(RLIMIT_NOFILE, 200);
    int last = 0;
    for (int next; (next = socket(AF_UNIX, SOCK_STREAM, 0)) != -1;) last = next;
    hold();
    SHOW(last);
}

CASE(descriptors) {
    beside("opens_a_few");
}

HELPER(opens_all) {
    struct rlimit limit;
    MUST(getrlimit(RLIMIT_NOFILE, &limit));
    set_limit(RLIMIT_NOFILE, limit.rlim_max);
    while (open("/dev/null", O_RDONLY) != -1) {}
    hold();
}

// Runs a case with a hard limit that is quickly reached, which under Sinter is also the limit for the whole pod.
static void with_few_descriptors(const char *helper) {
    set_limit(RLIMIT_NOFILE, 512);
    execlp("sh", "sh", "-c", "exec $RUN \"$0\" \"$1\"", arguments[0], helper, NULL);
}

HELPER(beside_opens_all) {
    beside("opens_all");
}

CASE(host_descriptors, outside) {
    with_few_descriptors("beside_opens_all");
}

HELPER(maps_memory) {
    set_limit(RLIMIT_AS, 256 << 20);
    while (mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0) != MAP_FAILED) {}
    hold();
}

CASE(memory) {
    beside("maps_memory");
}

HELPER(splits_mappings) {
    char *page = MUST(mmap(NULL, 1l << 34, PROT_NONE, ANONYMOUS | MAP_NORESERVE, -1, 0));
    puts("splitting");
    while (mprotect(page += 2 * PAGE, PAGE, PROT_READ) == 0) {}
    hold();
}

CASE(mappings) {
    long most = 0;
    FILE *setting = fopen("/proc/sys/vm/max_map_count", "r");
    if (!setting || fscanf(setting, "%ld", &most) != 1 || most > 1 << 20) skip("vm.max_map_count is too high to reach");
    beside("splits_mappings");
}

static unsigned random_number(void) {
    unsigned number;
    MUST(getentropy(&number, sizeof number));
    return number;
}

static void *wait_for_ever(void *unused) {
    for (;;) pause();
    return unused;
}

// Becomes a user with a limit on tasks. Linux counts them over the whole machine, so each run takes its own user.
static void limit_tasks(rlim_t most) {
    set_limit(RLIMIT_NPROC, most);
    MUST(setuid(61000 + random_number() % 4000));
}

HELPER(starts_threads) {
    pthread_t thread;
    int count = 0;
    limit_tasks(50);
    while (count < 1000 && (errno = pthread_create(&thread, NULL, wait_for_ever, NULL)) == 0) count++;
    hold();
    CHECK(count > 0 && count < 50);
}

CASE(threads, root) {
    beside("starts_threads");
}

// Forks until that fails, or so often that a limit should have been met, and ends the children afterwards.
static void fork_until_refused(void) {
    static pid_t children[2000];
    int count = 0;
    for (; count < 2000 && (children[count] = fork()) != -1; count++)
        if (children[count] == 0) wait_for_ever(NULL);
    hold();
    for (int index = 0; index < count; index++) MUST(kill(children[index], SIGKILL));
    while (count--) reap(children[count]);
}

HELPER(forks) {
    limit_tasks(50);
    fork_until_refused();
}

CASE(processes, root) {
    beside("forks");
}

HELPER(forks_without_limit) {
    fork_until_refused();
    FAILS(wait(NULL), ECHILD);
}

HELPER(beside_forks_without_limit) {
    beside("forks_without_limit");
}

CASE(processes_without_a_limit, outside, sinter-only) {
    with_few_descriptors("beside_forks_without_limit");
}

// Fills connections that nobody reads, and gives the number of bytes that they took.
static long fill_connections(int count) {
    static char block[1 << 16];
    int listener = listen_on(7102);
    long total = 0;
    for (int index = 0; index < count; index++) {
        int client = connect_to(7102);
        MUST(accept(listener, NULL, NULL));
        for (long sent; (sent = send(client, block, sizeof block, MSG_DONTWAIT)) > 0;) total += sent;
    }
    return total;
}

HELPER(fills_sockets) {
    fill_connections(8);
    hold();
}

CASE(socket_buffers) {
    beside("fills_sockets");
}

HELPER(fills_the_budget) {
    long total = fill_connections(450);
    hold();
    CHECK(total < 1100 << 20);
    _exit(0);
}

CASE(all_socket_buffers, sinter-only, timeout=120) {
    beside("fills_the_budget");
}

CASE(real_time_between_waits, notices, timeout=60) {
    pid_t child = CHILD({
        if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1})) _exit(77);
        MUST(setrlimit(RLIMIT_RTTIME, &(struct rlimit){100000, 5000000}));
        for (long end = now_ms() + 300; now_ms() < end; sleep_ms(1))
            for (long pause_at = now_ms() + 2; now_ms() < pause_at;) {}
        puts("waits in time");
        for (;;) {}
    });
    int status = reap(child);
    if (WIFEXITED(status)) skip("real-time policies are not allowed here");
    SHOW(WTERMSIG(status));
}

static void ignore(int signal) {
    (void)signal;
}

static void *spin(void *unused) {
    for (;;) {}
    return unused;
}

HELPER(floods_a_thread) {
    signal(SIGRTMIN, ignore), signal(SIGUSR1, ignore);
    pthread_t thread = start_thread(spin, NULL);
    for (int count = 0; count < 20000; count++) pthread_kill(thread, count % 16 ? SIGUSR1 : SIGRTMIN);
    tell(CONTROL), hear(CONTROL);
}

CASE(signals) {
    beside("floods_a_thread");
}
