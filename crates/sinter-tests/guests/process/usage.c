// The figures of what a process has used.
#include "files/files.h"

#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/times.h>

enum { MIB = 1 << 20, BLOCK = 48 * MIB };

static char *fill(long bytes) {
    char *area = MUST(mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (long at = 0; at < bytes; at += 4096) ((volatile char *)area)[at] = 1;
    return area;
}

// A size in KiB as a number of blocks, to the nearest.
static long blocks(long kib) { return (kib * 1024 + BLOCK / 2) / BLOCK; }

static long field(const char *path, const char *key) {
    const char *line = strstr(text_of(path), key);
    CHECK(line);
    return atol(line + strlen(key));
}

static long own(const char *key) { return field("/proc/self/status", key); }

static struct rusage usage_of(int who) {
    struct rusage usage;
    MUST(getrusage(who, &usage));
    return usage;
}

static struct rusage reap_usage(pid_t child) {
    struct rusage usage;
    CHECK(MUST(wait4(child, NULL, 0, &usage)) == child);
    return usage;
}

static void show_peaks(void) { SHOW(blocks(own("VmHWM:"))), SHOW(blocks(usage_of(RUSAGE_SELF).ru_maxrss)), SHOW(blocks(own("VmRSS:"))); }

CASE(peak_outlasts_the_memory) {
    MUST(munmap(fill(BLOCK), BLOCK));
    show_peaks(), SHOW(blocks(own("VmPeak:"))), SHOW(blocks(own("VmSize:")));
    MUST(madvise(fill(2 * BLOCK), 2 * BLOCK, MADV_DONTNEED));
    show_peaks();
    char *area = fill(3 * BLOCK);
    for (long at = 0; at < 3 * BLOCK; at += 1 << 17) MUST(munmap(area + at, 1 << 17));
    show_peaks();
    CHECK(reap(CHILD(show_peaks())) == 0);
    CHECK(write(MUST(open("/proc/self/clear_refs", O_WRONLY)), "5", 1) == 1);
    SHOW(blocks(own("VmHWM:")));
}

HELPER(fills_one) { fill(BLOCK); }
HELPER(is_small) {}

CASE(peaks_of_children) {
    SHOW(blocks(reap_usage(CHILD(exec_helper("fills_one"))).ru_maxrss));
    SHOW(blocks(reap_usage(CHILD(fill(2 * BLOCK))).ru_maxrss));
    SHOW(blocks(reap_usage(CHILD(fill(BLOCK); exec_helper("is_small"))).ru_maxrss));
    SHOW(blocks(reap_usage(CHILD(reap(CHILD(exec_helper("fills_one"))))).ru_maxrss));
    SHOW(blocks(usage_of(RUSAGE_CHILDREN).ru_maxrss)), SHOW(blocks(usage_of(RUSAGE_SELF).ru_maxrss));
}

HELPER(grows_in_steps) {
    for (;;) fill(BLOCK), raise(SIGSTOP);
}

CASE(neighbours_have_their_own_sizes) {
    pid_t child = CHILD(exec_helper("grows_in_steps"));
    for (int step = 0; step < 3; step++) {
        MUST(waitpid(child, NULL, WUNTRACED));
        for (int look = 0; look < 100; look++) text_of(format("/proc/%d/statm", child));
        SHOW(blocks(field(format("/proc/%d/status", child), "VmRSS:"))), SHOW(blocks(own("VmRSS:")));
        MUST(kill(child, step < 2 ? SIGCONT : SIGKILL));
    }
    SHOW(blocks(reap_usage(child).ru_maxrss)), show_peaks();
}

CASE(stack_counts_as_it_is_used) {
    SHOW(own("VmStk:") < 512);
    volatile char *deep = __builtin_alloca(2 * MIB);
    for (long at = 2 * MIB; (at -= 4096) >= 0;) deep[at] = 1;
    SHOW((own("VmStk:") + 512) / 1024);
}

static void transfer(void) {
    char room[1000] = {0};
    int file = make_file("file", ""), ends[2];
    for (int call = 0; call < 100; call++) MUST(write(file, room, 1000));
    MUST(pread(file, room, 500, 0));
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    MUST(sendfile(ends[0], file, &(off_t){0}, 70));
    MUST(send(ends[0], room, 9, 0)), MUST(read(ends[1], room, 30)), MUST(recv(ends[1], room, 30, 0));
}

CASE(transfers) {
    pid_t child = CHILD(transfer(); raise(SIGSTOP));
    MUST(waitpid(child, NULL, WUNTRACED));
    const char *keys[] = {"rchar", "wchar", "syscr", "syscw"};
    for (int key = 0; key < 4; key++) show_line(format("/proc/%d/io", child), keys[key]);
    long before = field("/proc/self/io", "wchar:");
    MUST(kill(child, SIGCONT)), reap(child);
    SHOW(field("/proc/self/io", "wchar:") - before);
}

static long microseconds(struct timeval time) { return time.tv_sec * 1000000 + time.tv_usec; }

static long stat_field(int number) {
    char *word = strtok(strrchr(text_of("/proc/self/stat"), ')'), " ");
    for (int field = 2; field < number; field++) word = strtok(NULL, " ");
    return atol(word);
}

static void work_in_kernel(void) {
    static char room[MIB];
    for (int zero = MUST(open("/dev/zero", O_RDONLY)); clock() < CLOCKS_PER_SEC / 5;) MUST(read(zero, room, sizeof room));
}

static void work_in_user_space(void) {
    while (clock() < CLOCKS_PER_SEC / 5)
        for (volatile int count = 0; count < 1000000; count++) {}
}

CASE(user_and_system_time) {
    struct rusage kernel = reap_usage(CHILD(work_in_kernel())), user = reap_usage(CHILD(work_in_user_space()));
    SHOW(microseconds(kernel.ru_stime) > microseconds(kernel.ru_utime));
    SHOW(microseconds(user.ru_utime) > microseconds(user.ru_stime));
    struct tms ticks;
    times(&ticks);
    SHOW(ticks.tms_cutime >= 10), SHOW(ticks.tms_cstime >= 10), SHOW(ticks.tms_utime + ticks.tms_stime < 10);
    SHOW(stat_field(16) == ticks.tms_cutime), SHOW(stat_field(17) == ticks.tms_cstime);
}

static void take_faults(long count) {
    char *area = MUST(mmap(NULL, count * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    madvise(area, count * 4096, MADV_NOHUGEPAGE);
    for (long page = 0; page < count; page++) ((volatile char *)area)[page * 4096] = 1;
}

CASE(page_faults) {
    enum { COUNT = 8000 };
    long before = usage_of(RUSAGE_SELF).ru_minflt;
    take_faults(COUNT);
    SHOW((usage_of(RUSAGE_SELF).ru_minflt - before + COUNT / 2) / COUNT), SHOW((stat_field(10) - before + COUNT / 2) / COUNT);
    SHOW((reap_usage(CHILD(take_faults(2 * COUNT))).ru_minflt + COUNT / 2) / COUNT), SHOW((stat_field(11) + COUNT / 2) / COUNT);
}
