// Call programs. On Linux the header runs them with ordinary syscalls, and the monitor must give the same results.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "case.h"
#include "sinter_calls.h"

enum { ITEMS = 150 };
static struct item {
    char path[32];
    char head[8];
    long number;
    struct stat status;
} items[ITEMS];
static long results[ITEMS * SINTER_MAX_STEPS];

#define AT(member) SINTER_ADDRESS(struct item, member)
#define STEP(name, ...) {.call = SYS_##name, .arguments = {__VA_ARGS__}}
#define STEP_IF(test, name, ...) {.call = SYS_##name, .arguments = {__VA_ARGS__}, .condition = test}
#define OPEN(flags) STEP(openat, SINTER_VALUE(AT_FDCWD), AT(path), SINTER_VALUE(flags), SINTER_VALUE(0600))
#define READ(length) STEP(read, SINTER_RESULT(0), AT(head), SINTER_VALUE(length))
#define CLOSE STEP(close, SINTER_RESULT(0))
#define ADD(total, number) {.call = SINTER_ADD, .arguments = {total, number}}
#define REPEAT(first, times, test) {.call = SINTER_REPEAT, .arguments = {SINTER_VALUE(first), SINTER_VALUE(times)}, .condition = test}
#define JOB(count, ...)                                                                                              \
    ((struct sinter_job){(struct sinter_step[]){__VA_ARGS__},                                                        \
                         sizeof((struct sinter_step[]){__VA_ARGS__}) / sizeof(struct sinter_step), items, sizeof *items, \
                         count, results, 0, 0})

static void show_run(struct sinter_job job) {
    if (sinter_run(&job) == -1) {
        CHECK(errno == ENOEXEC);
        printf("refused at %d: %s\n", job.refused_step, sinter_reason_text(job.reason));
        return;
    }
    for (size_t item = 0; item < job.item_count; item++) {
        printf("%s [%.8s]:", items[item].path, items[item].head);
        for (size_t step = 0; step < job.step_count; step++) {
            long result = results[item * job.step_count + step];
            if (result < 0) printf(" %s", errno_name(-result));
            else printf(" %ld", result);
        }
        puts("");
    }
}

// Every seventh is missing, and the others hold 0 to 10 bytes.
static void make_files(void) {
    for (int item = 0; item < ITEMS; item++) {
        snprintf(items[item].path, sizeof items[item].path, item % 2 ? "f%d" : "/tmp/work/f%d", item);
        if (item % 7 == 6) continue;
        int fd = MUST(creat(items[item].path, item % 5 ? 0644 : 0600));
        MUST(write(fd, item % 3 ? "MAGIC56789" : "other56789", item % 11));
        close(fd);
    }
}

CASE(conditions) {
    make_files();
    show_run(JOB(ITEMS, OPEN(O_RDONLY), READ(8),
                 STEP_IF(SINTER_IF_READ(1, "MAGIC", 5), lseek, SINTER_RESULT(0), SINTER_VALUE(0), SINTER_VALUE(SEEK_CUR)),
                 STEP_IF(SINTER_IF_READ_OTHER(1, "MAGIC", 5), fstat, SINTER_RESULT(0), AT(status)),
                 STEP_IF(SINTER_IF_FAILED(0), newfstatat, SINTER_VALUE(AT_FDCWD), SINTER_VALUE("."), AT(status)),
                 STEP_IF(SINTER_IF_FAILED(1), close, SINTER_VALUE(-1)),
                 STEP_IF(SINTER_IF_SUCCEEDED(2), pread64, SINTER_RESULT(0), AT(head), SINTER_VALUE(2), SINTER_VALUE(3)),
                 CLOSE, CLOSE, READ(1)));
    SHOW(dup(0));
}

CASE(sums_and_loops) {
    long total = 0;
    make_files();
    for (int times = 0; times <= 4; times += 2) {
        show_run(JOB(ITEMS, OPEN(O_RDONLY), READ(3), ADD(SINTER_VALUE(&total), SINTER_RESULT(1)), ADD(AT(number), SINTER_RESULT(1)),
                     REPEAT(1, times, SINTER_IF_POSITIVE(1)), CLOSE));
        SHOW(total), SHOW(items[10].number);
    }
    SHOW(dup(0));
}

CASE(descriptors_are_the_callers) {
    make_files();
    show_run(JOB(6, OPEN(O_RDWR | O_CLOEXEC)));
    char text[8] = "";
    SHOW(read(results[4], text, 7));
    SHOW(fcntl(results[4], F_GETFD));
    SHOW(fcntl(results[4], F_GETFL));
    int copy = MUST(dup(results[4])), ends[2];
    for (int item = 0; item < 6; item++) items[item].number = results[item];
    MUST(pipe(ends));
    items[6].number = ends[1];
    items[7].number = 999;
    show_run(JOB(8, STEP(close, SINTER_FIELD(struct item, number))));
    SHOW(pread(copy, text, 7, 0));
    SHOW(read(ends[0], text, 1));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){20, 20}));
    show_run(JOB(30, OPEN(O_RDONLY), READ(4), CLOSE));
}

CASE(writes_keep_their_order) {
    for (int item = 0; item < 70; item++) strcpy(items[item].path, "log"), sprintf(items[item].head, "%02d", item);
    show_run(JOB(70, OPEN(O_WRONLY | O_CREAT | O_APPEND), STEP(write, SINTER_RESULT(0), AT(head), SINTER_VALUE(2)), CLOSE));
    char text[256] = "";
    MUST(read(MUST(open("log", O_RDONLY)), text, 255));
    puts(text);
}

CASE(files_of_every_kind) {
    const char *paths[] = {"fifo", "/dev/zero", "/dev/null", ".", "", "link", "loop", "fifo/x", "/proc/self/comm", "/dev/fd/3"};
    size_t count = sizeof paths / sizeof *paths;
    int ends[2];
    MUST(pipe(ends));
    MUST(write(ends[1], "piped", 5));
    MUST(mkfifo("fifo", 0600));
    MUST(open("fifo", O_RDWR));
    MUST(symlink("/proc/self/comm", "link"));
    MUST(symlink("loop", "loop"));
    for (size_t item = 0; item < count; item++) strcpy(items[item].path, paths[item]);
    // The second time, the kernel has every path cached.
    for (int time = 0; time < 2; time++) show_run(JOB(count, OPEN(O_RDONLY), READ(8), CLOSE));
}

CASE(rights_are_the_callers, root) {
    make_files();
    MUST(chmod(".", 0755));
    show_end(CHILD(MUST(setuid(65534)); show_run(JOB(12, OPEN(O_RDONLY), READ(8), CLOSE))));
    show_end(CHILD(MUST(chroot(".")); strcpy(items[0].path, "/f1"); show_run(JOB(12, OPEN(O_RDONLY), READ(8), CLOSE))));
}

CASE(bad_pointers_in_items) {
    make_files();
    for (int item = 0; item < 6; item++) items[item].number = item % 2 ? 8 : (long)items[item].path;
    show_run(JOB(6, STEP(openat, SINTER_VALUE(AT_FDCWD), SINTER_FIELD(struct item, number)), CLOSE));
    for (int item = 0; item < 6; item++) items[item].number = item % 2 ? 8 : (long)items[item].head;
    show_run(JOB(6, OPEN(O_RDONLY), STEP(read, SINTER_RESULT(0), SINTER_FIELD(struct item, number), SINTER_VALUE(4)), CLOSE));
}

CASE(refusals) {
    strcpy(items[0].path, "made");
#define REFUSED(...) show_run(JOB(1, OPEN(O_RDWR | O_CREAT), __VA_ARGS__))
    REFUSED(STEP(execve, AT(path)));
    REFUSED(STEP(close, SINTER_RESULT(1)));
    REFUSED(CLOSE, STEP(close, SINTER_RESULT(5)));
    REFUSED(STEP(close, {9, 0}));
    REFUSED(STEP(close, AT(head)));
    REFUSED(STEP(close, SINTER_VALUE(1), SINTER_VALUE(1)));
    REFUSED(STEP(close, {1, sizeof *items - 4}));
    REFUSED(READ(sizeof *items));
    REFUSED(READ(-1));
    REFUSED(STEP(read, SINTER_RESULT(0), SINTER_VALUE(8), SINTER_VALUE(1)));
    REFUSED(STEP(read, SINTER_RESULT(0), SINTER_VALUE(results), SINTER_VALUE(-1)));
    REFUSED(STEP(read, SINTER_RESULT(0), SINTER_RESULT(0), SINTER_VALUE(1)));
    REFUSED(STEP_IF(SINTER_IF_FAILED(1), close, SINTER_RESULT(0)));
    REFUSED(STEP_IF(SINTER_IF_READ(0, "x", 1), close, SINTER_RESULT(0)));
    REFUSED(READ(1), STEP_IF(SINTER_IF_READ(1, "x", 65), close, SINTER_RESULT(0)));
    REFUSED(READ(1), STEP_IF(SINTER_IF_READ(1, BAD_POINTER, 1), close, SINTER_RESULT(0)));
    REFUSED(ADD(SINTER_VALUE(8), SINTER_VALUE(1)));
    REFUSED(ADD(SINTER_FIELD(struct item, number), SINTER_VALUE(1)));
    REFUSED(REPEAT(1, 1, SINTER_IF_POSITIVE(0)));
    REFUSED(REPEAT(0, 1025, SINTER_IF_POSITIVE(0)));
    REFUSED(REPEAT(0, 1, SINTER_IF_POSITIVE(0)), REPEAT(0, 1, SINTER_IF_POSITIVE(0)));
    REFUSED({.call = SINTER_REPEAT, .arguments = {SINTER_VALUE(0), SINTER_RESULT(0)}});
    struct sinter_job good = JOB(1, OPEN(O_RDWR | O_CREAT)), job;
    job = good, job.step_count = 0, show_run(job);
    job = good, job.step_count = 17, show_run(job);
    job = good, job.item_count = (size_t)1 << 40, show_run(job);
    job = good, job.item_count = 4, job.item_size = (size_t)1 << 62, show_run(job);
    job = good, job.steps = BAD_POINTER, show_run(job);
    job = good, job.items = BAD_POINTER, show_run(job);
    job = good, job.results = BAD_POINTER, show_run(job);
    FAILS(access("made", F_OK), ENOENT);
}

static volatile sig_atomic_t alarms;
static void count_alarm(int signal) { alarms += signal == SIGALRM; }

CASE(signals_lose_no_item) {
    enum { MANY = 1 << 16 };
    static long positions[MANY];
    int fd = MUST(creat("file", 0600));
    struct sinter_step step = STEP(lseek, SINTER_VALUE(fd), SINTER_VALUE(1), SINTER_VALUE(SEEK_CUR));
    signal(SIGALRM, count_alarm);
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
    for (long start = 0; alarms < 20; start += MANY) {
        MUST(sinter_run(&(struct sinter_job){.steps = &step, .step_count = 1, .item_count = MANY, .results = positions}));
        for (long item = 0; item < MANY; item++) CHECK(positions[item] == start + item + 1);
    }
}

// Runs the command that follows as a container's default profile would: with io_uring denied.
HELPER(without_io_uring) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (geteuid() != 0) MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof filter / sizeof *filter, filter}));
    MUST(execvp(arguments[2], arguments + 2));
}
