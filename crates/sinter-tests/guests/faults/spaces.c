// Spaces of one pod get SIGKILL, as from the OOM killer. The guest that lived there must be reaped as killed, while
// traffic in other spaces goes on.
// case: outside sinter-only timeout=120
#include "traffic.h"

#include <dirent.h>
#include <sys/file.h>
#include <sys/sem.h>

enum { FAILED = 125, FUSED = 128, BLOCK = 1 << 16 };

static char block[BLOCK];

static void sleeps(void) { pause(); }
static void waits_for_a_lock(void) { flock(MUST(open("lock", O_RDONLY)), LOCK_EX); }
static void opens_a_fifo(void) { open("fifo", O_RDONLY); }
static void waits_for_a_semaphore(void) { semop(MUST(semget(1, 1, IPC_CREAT | 0600)), &(struct sembuf){0, -1, 0}, 1); }
static void computes(void) { for (volatile long count = 0;; count++) {} }
static void naps(void) { usleep(100); }
static void forks(void) { reap(CHILD()); }
static void opens(void) { close(MUST(open("lock", O_RDONLY))); }
static void *nothing(void *unused) { return unused; }
static void starts_threads(void) { join_thread(start_thread(nothing, NULL)); }
static void runs_programs(void) { reap(CHILD(execlp("true", "true", NULL))); }

static void writes_a_file(void) {
    static int file;
    if (!file) file = MUST(open("data", O_WRONLY | O_CREAT, 0600));
    MUST(pwrite(file, block, BLOCK, 0)), MUST(fsync(file));
}

static void maps(void) {
    char *pages = MUST(mmap(NULL, BLOCK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    memset(pages, 1, BLOCK), munmap(pages, BLOCK);
}

// This spends nearly all its time in the monitor's own code.
static void pipes(void) {
    static int ends[2];
    if (!ends[0]) MUST(pipe(ends));
    tell(ends[1]), hear(ends[0]);
}

// The first ones are asleep or in their own code for good.
enum { STEADY_WORKS = 5 };
#define WORK(function) {#function, function}
static const struct { const char *name; void (*step)(void); } works[] = {
    WORK(sleeps), WORK(waits_for_a_lock), WORK(opens_a_fifo), WORK(waits_for_a_semaphore), WORK(computes), WORK(naps),
    WORK(forks), WORK(opens), WORK(starts_threads), WORK(runs_programs), WORK(writes_a_file), WORK(maps), WORK(pipes),
};
enum { WORKS = sizeof works / sizeof *works };

// Each victim has a mark of its own, since the space of an earlier one's child may still be ending.
typedef char mark[32];

// Marks its space for the killer, and begins when that has found it.
static void work(int index) {
    mark name = {0};
    snprintf(name, sizeof name, "victim-%d.", getpid());
    MUST(mmap(NULL, 1, PROT_READ, MAP_SHARED, MUST(memfd_create(name, MFD_CLOEXEC)), 0));
    MUST(write(1, name, sizeof name)), hear(0), tell(1);
    for (;;) works[index].step();
}

HELPER(fused) { work(atoi(arguments[2])); }

// Starts a victim for each byte of its input, and answers when it has reaped that.
HELPER(warden) {
    // So much memory takes it out of the home space.
    MUST(mmap(NULL, 3l << 30, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    int ends[2];
    MUST(flock(MUST(open("lock", O_CREAT | O_RDONLY, 0600)), LOCK_EX)), mkfifo("fifo", 0600);
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    traffic.server = CHILD(MUST(dup2(ends[1], CONTROL)); helper_echo_server());
    hear(traffic.client_control = ends[0]);
    traffic.client = CHILD(MUST(dup2(ends[1], CONTROL)); helper_echo_client());
    for (unsigned char order; MUST(read(0, &order, 1));) {
        char index[4];
        snprintf(index, sizeof index, "%d", order % FUSED);
        // Only the victim holds the other end, so end of file shows that its descriptors were closed.
        MUST(pipe(ends));
        pid_t victim = CHILD(order & FUSED ? (void)execl(arguments[0], arguments[0], "fused", index, NULL) : work(order));
        close(ends[1]);
        CHECK(reap(victim) == SIGKILL && read(ends[0], index, 1) == 0);
        close(ends[0]);
        check_traffic(), tell(1);
    }
    finish_traffic();
}

static struct { pid_t supervisor; int input, output, errors; } pod;

static void start_pod(void) {
    int input[2], output[2];
    MUST(pipe2(input, O_CLOEXEC)), MUST(pipe2(output, O_CLOEXEC));
    pod.errors = MUST(open("errors", O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
    pod.supervisor = CHILD(dup2(input[0], 0); dup2(output[1], 1); dup2(pod.errors, 2);
                           execlp("sinter", "sinter", "run", "--", arguments[0], "warden", NULL));
    close(input[0]), close(output[1]);
    pod.input = input[1], pod.output = output[0];
}

// Fails unless the pod ends with this status, and with these words among its last.
static void end_pod(int code, const char *words) {
    char said[1024] = {0};
    close(pod.input);
    int status = reap(pod.supervisor);
    off_t size = lseek(pod.errors, 0, SEEK_END);
    MUST(pread(pod.errors, said, sizeof said - 1, size < (off_t)sizeof said ? 0 : size - sizeof said + 1));
    if (status != code << 8 || !strstr(said, words)) fprintf(stderr, "status %#x: %s\n", status, said), exit(1);
    close(pod.output), close(pod.errors);
}

static pid_t find_space(const mark name) {
    pid_t found = 0;
    DIR *processes = opendir("/proc");
    for (struct dirent *entry; !found && (entry = readdir(processes));) {
        char line[512];
        snprintf(line, sizeof line, "/proc/%s/maps", entry->d_name);
        FILE *maps = atoi(entry->d_name) > 0 ? fopen(line, "r") : NULL;
        while (maps && fgets(line, sizeof line, maps))
            if (strstr(line, name)) found = atoi(entry->d_name);
        if (maps) fclose(maps);
    }
    closedir(processes);
    CHECK(found);
    return found;
}

static pid_t start_victim(unsigned char order) {
    mark name;
    CHECK(write(pod.input, &order, 1) == 1 && read(pod.output, name, sizeof name) == sizeof name);
    pid_t space = find_space(name);
    tell(pod.input), hear(pod.output);
    return space;
}

// Gives whether the pod lived on.
static bool survives(pid_t space) {
    char byte;
    MUST(kill(space, SIGKILL));
    if (MUST(poll(&(struct pollfd){pod.output, POLLIN, 0}, 1, 60000)) == 0) fail(__LINE__, "the pod hangs");
    return MUST(read(pod.output, &byte, 1));
}

// A victim may not have got there yet, and ticks and the watchdog are in the monitor for a moment. So each has a few tries.
static void kill_steady_victims(int where) {
    start_pod();
    for (int index = 0; index < STEADY_WORKS; index++) {
        for (int tries = 1;; tries++) {
            pid_t space = start_victim(index | where);
            sleep_ms(20 * tries * tries);
            if (survives(space)) break;
            end_pod(FAILED, "killed inside the monitor"), start_pod();
            CHECK(tries < 5);
        }
    }
    end_pod(0, "was killed, and its programs with it");
}

CASE(a_forked_space_is_replaced) { kill_steady_victims(0); }
CASE(the_home_space_is_replaced) { kill_steady_victims(FUSED); }

// SINTER_SEED chooses other moments. A soak run leaves a report: for each work, how many kills ended the pod, of how many.
CASE(no_kill_hangs_the_pod) {
    int count = getenv("SINTER_SOAK") ? 1000 : 3 * WORKS, kills[WORKS] = {0}, ends[WORKS] = {0}, ended = 0;
    srandom(getenv("SINTER_SEED") ? atoi(getenv("SINTER_SEED")) : 1);
    start_pod();
    for (int round = 0; round < count; round++) {
        int index = round % WORKS;
        pid_t space = start_victim(index | (random() % 2 ? FUSED : 0));
        usleep(random() % 10000);
        kills[index]++;
        if (survives(space)) continue;
        end_pod(FAILED, "killed inside the monitor"), start_pod();
        ends[index]++, ended++;
    }
    end_pod(0, "");
    CHECK(ended < count / 2);
    if (!getenv("SINTER_SOAK")) return;
    MUST(chdir(getenv("CACHE")));
    int report = MUST(open("kills.txt", O_WRONLY | O_CREAT | O_APPEND, 0644));
    for (int index = 0; index < WORKS; index++) dprintf(report, "%s %d %d\n", works[index].name, ends[index], kills[index]);
}
