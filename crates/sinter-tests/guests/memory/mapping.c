// mmap, munmap, mprotect, mremap, madvise and brk.
#include "case.h"

#include <sys/mount.h>
#include <sys/prctl.h>
#include <setjmp.h>
#include <sys/resource.h>
#include <sys/socket.h>

enum { PAGE = 4096, RW = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static char *pages(int count) { return MUST(mmap(NULL, count * PAGE, RW, ANONYMOUS, -1, 0)); }

static sigjmp_buf escape;
static void on_fault(int number, siginfo_t *info, void *context) { (void)context, siglongjmp(escape, number * 100 + info->si_code); }

// Stores to an address. Gives 0, or 100 times the signal plus its code.
static int store(char *at) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    sigaction(SIGBUS, &action, NULL);
    int fault = sigsetjmp(escape, 1);
    if (!fault) *(volatile char *)at = 1;
    return fault;
}

CASE(bad_arguments) {
    char *at = pages(2);
    SHOW(mmap(NULL, 0, RW, ANONYMOUS, -1, 0));
    SHOW(mmap(NULL, -PAGE, RW, ANONYMOUS, -1, 0));
    SHOW(mmap(NULL, 1UL << 50, PROT_NONE, ANONYMOUS, -1, 0));
    SHOW(mmap(NULL, PAGE, RW, MAP_ANONYMOUS, -1, 0));
    SHOW(mmap(NULL, PAGE, RW, MAP_PRIVATE, 99, 0));
    SHOW(mmap(at + 1, PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0));
    SHOW(mmap(at, PAGE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    SHOW(munmap(at + 1, PAGE));
    SHOW(munmap(at, 0));
    SHOW(munmap(at, -PAGE));
    SHOW(mprotect(at + 1, PAGE, RW));
    SHOW(mprotect(at, 0, RW));
    SHOW(mprotect(at, PAGE, 0x1000));
    SHOW(madvise(at, PAGE, 9999));
    SHOW(mremap(at, PAGE, 0, 0));
    SHOW(mremap(at, PAGE, PAGE, MREMAP_FIXED, at + PAGE));
}

CASE(holes) {
    char *at = pages(3);
    unsigned char resident[3];
    MUST(munmap(at + PAGE, PAGE));
    SHOW(store(at + PAGE));
    SHOW(store(at + 2 * PAGE));
    SHOW(munmap(at + PAGE, PAGE));
    SHOW(mprotect(at, 3 * PAGE, RW));
    SHOW(madvise(at, 3 * PAGE, MADV_NORMAL));
    SHOW(msync(at, 3 * PAGE, MS_SYNC));
    SHOW(mincore(at, 3 * PAGE, resident));
    SHOW(mremap(at + PAGE, PAGE, 2 * PAGE, MREMAP_MAYMOVE));
    CHECK(mmap(at + PAGE, PAGE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == at + PAGE);
    SHOW(mincore(at, 3 * PAGE, resident));
    SHOW(resident[2]);
}

CASE(protection) {
    char *at = pages(3);
    int zero = MUST(open("/dev/zero", O_RDONLY)), ends[2];
    MUST(pipe(ends));
    MUST(mprotect(at + PAGE, PAGE, PROT_READ));
    SHOW(store(at));
    SHOW(store(at + PAGE));
    SHOW(read(zero, at + PAGE, 1));
    SHOW(syscall(SYS_getcwd, at + PAGE, PAGE));
    SHOW(write(ends[1], at + PAGE, 1));
    MUST(mprotect(at + PAGE, PAGE, PROT_NONE));
    SHOW(write(ends[1], at + PAGE, 1));
    SHOW(open(at + PAGE, O_RDONLY));
    strcpy(at + PAGE - 2, ".");
    SHOW(access(at + PAGE - 2, F_OK));
    MUST(mprotect(at, 3 * PAGE, RW));
    SHOW(store(at + PAGE));
}

CASE(placement) {
    char *hint = (char *)0x3450000000, *at = pages(2);
    CHECK(mmap(hint, PAGE, RW, ANONYMOUS, -1, 0) == hint);
    CHECK(MUST(mmap(hint, PAGE, RW, ANONYMOUS, -1, 0)) != hint);
    CHECK((uintptr_t)MUST(mmap(NULL, PAGE, RW, ANONYMOUS | MAP_32BIT, -1, 0)) < 1UL << 31);
    at[0] = at[PAGE] = 5;
    CHECK(mmap(at, PAGE, RW, ANONYMOUS | MAP_FIXED, -1, 0) == at && at[0] == 0 && at[PAGE] == 5);
}

CASE(large_reservation) {
    size_t size = 256UL << 30;
    char *at = MUST(mmap(NULL, size, PROT_NONE, ANONYMOUS | MAP_NORESERVE, -1, 0));
    MUST(mprotect(at + size / 2, PAGE, RW));
    SHOW(store(at + size / 2));
    MUST(munmap(at, size));
}

CASE(many_terabytes_are_reserved) {
    enum { COUNT = 1000 };
    size_t size = 10UL << 30;
    char *blocks[COUNT];
    for (int i = 0; i < COUNT; i++) blocks[i] = MUST(mmap(NULL, size, PROT_NONE, ANONYMOUS | MAP_NORESERVE, -1, 0));
    for (int i = 0; i < COUNT; i++) MUST(mprotect(blocks[i], PAGE, RW)), *(int *)blocks[i] = i;
    show_end(CHILD(for (int i = 0; i < COUNT; i++) CHECK(*(int *)blocks[i] == i)));
    for (int i = 0; i < COUNT; i++) MUST(munmap(blocks[i], size));
}

CASE(the_addresses_of_race_and_address_checkers_are_free) {
    uintptr_t addresses[] = {0x10007fff0000, 0x200000000000, 0x21c000000000, 0x300000000000, 0x307000000000, 0x600000000000, 0x640000000000};
    for (size_t i = 0; i < sizeof addresses / sizeof *addresses; i++) {
        void *at = mmap((void *)addresses[i], PAGE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
        CHECK(at == (void *)addresses[i]);
    }
}

CASE(remap) {
    char *at = pages(4), *target = pages(8);
    at[0] = 7;
    SHOW(mremap(at, PAGE, 2 * PAGE, 0));
    CHECK(mremap(at, 4 * PAGE, 2 * PAGE, 0) == at);
    SHOW(store(at + 2 * PAGE));
    CHECK(mremap(at, 2 * PAGE, 3 * PAGE, 0) == at);
    CHECK(mremap(at, 3 * PAGE, 8 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target && target[0] == 7);
    SHOW(store(at));
    at = MUST(mremap(target, 8 * PAGE, 9999 * PAGE, MREMAP_MAYMOVE));
    CHECK(at[0] == 7 && store(at + 9998 * PAGE) == 0);
}

CASE(files) {
    int file = MUST(open("file", O_RDWR | O_CREAT, 0600));
    char byte;
    MUST(write(file, "abc", 3));
    char *shared = MUST(mmap(NULL, 2 * PAGE, RW, MAP_SHARED, file, 0));
    char *private = MUST(mmap(NULL, PAGE, RW, MAP_PRIVATE, file, 0));
    shared[0] = 'x';
    private[0] = 'y';
    MUST(msync(shared, PAGE, MS_SYNC));
    CHECK(pread(file, &byte, 1, 0) == 1 && byte == 'x');
    SHOW(store(shared + PAGE));
    SHOW(write(file, shared + PAGE, 1));
    SHOW(syscall(SYS_getcwd, shared + PAGE, PAGE));
    int read_only = MUST(open("file", O_RDONLY)), ends[2];
    SHOW(mmap(NULL, PAGE, RW, MAP_SHARED, read_only, 0));
    SHOW(mprotect(MUST(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, read_only, 0)), PAGE, RW));
    MUST(pipe(ends));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, ends[0], 0));
    SHOW(mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, ends[0], 0));
}

CASE(advice_and_fork) {
    char *at = pages(4), *shared = MUST(mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    memset(at, 1, 4 * PAGE);
    MUST(madvise(at, PAGE, MADV_DONTNEED));
    MUST(madvise(at + PAGE, PAGE, MADV_WIPEONFORK));
    MUST(madvise(at + 2 * PAGE, PAGE, MADV_DONTFORK));
    for (int round = 0; round < 2; round++)
        show_end(CHILD(SHOW(at[0]); SHOW(at[PAGE]); SHOW(store(at + 2 * PAGE)); at[3 * PAGE] = 9; ++*shared));
    CHECK(at[PAGE] == 1 && at[3 * PAGE] == 1 && *shared == 2);
}

CASE(program_break) {
    char *start = (char *)syscall(SYS_brk, 0), *end = start + (64 << 20);
    CHECK(syscall(SYS_brk, end) == (long)end && store(end - 1) == 0);
    CHECK(syscall(SYS_brk, 1) == (long)end && syscall(SYS_brk, 1UL << 60) == (long)end);
    CHECK(syscall(SYS_brk, start) == (long)start && store(end - 1) != 0);
    CHECK(syscall(SYS_brk, end) == (long)end && end[-1] == 0);
}

CASE(stack_grows_to_its_limit) {
    struct rlimit limit;
    MUST(getrlimit(RLIMIT_STACK, &limit));
    if (limit.rlim_cur < 8 << 20) skip("needs a stack limit of 8 MiB");
    char big[7 << 20];
    CHECK(getcwd(big, PAGE));
    for (size_t i = 0; i < sizeof big; i += PAGE) ((volatile char *)big)[i] = 1;
}

CASE(locking) {
    char *at = pages(2);
    unsigned char resident[2];
    SHOW(mlock(at, 2 * PAGE));
    MUST(mincore(at, 2 * PAGE, resident));
    SHOW(resident[0] + resident[1]);
    SHOW(munlock(at, 2 * PAGE));
    SHOW(munlockall());
}

static int is_resident(void *at) {
    unsigned char resident;
    MUST(mincore(at, PAGE, &resident));
    return resident & 1;
}

CASE(locking_future_mappings) {
    SHOW(mlockall(MCL_FUTURE));
    SHOW(is_resident(pages(1)));
    show_end(CHILD(_exit(is_resident(pages(1)))));
    SHOW(munlockall());
    SHOW(is_resident(pages(1)));
}

CASE(settings_pass_to_children) {
    SHOW(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
    SHOW(prctl(PR_SET_TIMERSLACK, 7));
    show_end(CHILD(_exit(10 * prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) + prctl(PR_GET_TIMERSLACK))));
    SHOW(prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0));
    SHOW(prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0));
}

static void *churn(void *mark) {
    for (int round = 0; round < 500; round++) {
        int count = 1 + round % 7;
        char *at = pages(count);
        CHECK(at[0] == 0);
        memset(at, (long)mark, count * PAGE);
        MUST(mprotect(at, PAGE, PROT_READ));
        CHECK(at[0] == (long)mark && at[count * PAGE - 1] == (long)mark);
        MUST(munmap(at, count * PAGE));
    }
    return NULL;
}

HELPER(churns) { churn((void *)3); }

CASE(many_at_once) {
    pid_t neighbour = CHILD(exec_helper("churns"));
    pthread_t other = start_thread(churn, (void *)1);
    churn((void *)2);
    join_thread(other);
    CHECK(reap(neighbour) == 0);
}

CASE(sealed_files) {
    for (int *seal = (int[]){F_SEAL_WRITE, F_SEAL_FUTURE_WRITE, 0}; *seal; seal++) {
        int file = MUST(memfd_create("sealed", MFD_ALLOW_SEALING));
        MUST(ftruncate(file, PAGE)), MUST(fcntl(file, F_ADD_SEALS, *seal));
        char path[32];
        sprintf(path, "/proc/self/fd/%d", file);
        SHOW(mmap(NULL, PAGE, RW, MAP_SHARED, file, 0));
        SHOW(mmap(NULL, PAGE, RW, MAP_SHARED, MUST(open(path, O_RDONLY)), 0));
        SHOW(mprotect(MUST(mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE, file, 0)), PAGE, RW));
    }
}

HELPER(map_code) {
    int file = MUST(open("data/file", O_RDONLY));
    SHOW(mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0));
    SHOW(mprotect(MUST(mmap(NULL, PAGE, RW, MAP_PRIVATE, file, 0)), PAGE, PROT_READ | PROT_EXEC));
}

static void map_from_noexec_mount(void) {
    MUST(mkdir("data", 0755)), MUST(mount("data", "data", "tmpfs", MS_NOEXEC, NULL)), MUST(creat("data/file", 0755));
    MUST(execlp("sh", "sh", "-c", "exec $RUN \"$0\" map_code", arguments[0], NULL));
}

CASE(noexec_mount, outside, root) { map_from_noexec_mount(); }

CASE(noexec_mount_under_strict_isolation, outside, root, keys, option=--isolation=strict) { map_from_noexec_mount(); }

CASE(files_that_cannot_be_mapped) {
    int files[] = {0, 0, MUST(socket(AF_UNIX, SOCK_STREAM, 0)), MUST(open("/proc/self/stat", O_RDONLY))};
    MUST(pipe(files));
    for (int i = 0; i < 4; i++) {
        SHOW(mmap(NULL, 4096, PROT_READ, MAP_SHARED, files[i], 0));
        SHOW(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, files[i], 0));
        SHOW(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE, files[i], 0));
        SHOW(mmap(NULL, 4096, PROT_READ, 0, files[i], 0));
    }
}

// Whether a call that gives an address succeeded: 0, or -1 with errno.
static int granted(void *address) { return address == MAP_FAILED ? -1 : 0; }

CASE(the_data_limit_bounds_private_writable_mappings) {
    enum { MIB = 1 << 20, WRITABLE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };
    MUST(setrlimit(RLIMIT_DATA, &(struct rlimit){32 * MIB, 64 * MIB}));
    SHOW(granted(mmap(NULL, 40 * MIB, WRITABLE, PRIVATE, -1, 0)));
    SHOW(granted(mmap(NULL, 40 * MIB, WRITABLE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)));
    char *reserved = MUST(mmap(NULL, 40 * MIB, PROT_NONE, PRIVATE, -1, 0));
    SHOW(mprotect(reserved, 40 * MIB, WRITABLE)), SHOW(mprotect(reserved, 20 * MIB, WRITABLE));
    SHOW(mprotect(reserved, 24 * MIB, WRITABLE));
    SHOW(granted(mmap(reserved, 24 * MIB, WRITABLE, PRIVATE | MAP_FIXED, -1, 0)));
    SHOW(granted(sbrk(16 * MIB))), SHOW(granted(sbrk(MIB)));
    char *small = MUST(mmap(NULL, MIB, WRITABLE, PRIVATE, -1, 0));
    SHOW(granted(mremap(small, MIB, 16 * MIB, MREMAP_MAYMOVE)));
    MUST(munmap(reserved, 40 * MIB));
    SHOW(granted(mremap(small, MIB, 16 * MIB, MREMAP_MAYMOVE)));
    MUST(setrlimit(RLIMIT_DATA, &(struct rlimit){0, 64 * MIB}));
    SHOW(granted(sbrk(MIB))), SHOW(granted(mmap(NULL, 30 * MIB, WRITABLE, PRIVATE, -1, 0)));
    SHOW(granted(mmap(NULL, 30 * MIB, WRITABLE, PRIVATE, -1, 0)));
}

static long peak_mib(int who) {
    struct rusage usage;
    MUST(getrusage(who, &usage));
    return usage.ru_maxrss / 1024;
}

CASE(usage_has_the_peak_size) {
    enum { SIZE = 64 << 20 };
    SHOW(peak_mib(RUSAGE_SELF) < 64);
    char *pages = MUST(mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    memset(pages, 1, SIZE), sleep_ms(2);
    SHOW((peak_mib(RUSAGE_SELF) + 4) / 32), SHOW((peak_mib(RUSAGE_THREAD) + 4) / 32);
    MUST(munmap(pages, SIZE)), sleep_ms(2);
    SHOW((peak_mib(RUSAGE_SELF) + 4) / 32);
}

// No huge page need be free, since none is reserved or touched.
CASE(huge_pages_round_a_length_up) {
    const size_t huge = 2 << 20;
    const int flags = MAP_SHARED | MAP_NORESERVE;
    int file = memfd_create("huge", MFD_HUGETLB | 21 << 26);
    if (file == -1) skip("this kernel was built without huge pages");
    char *room = MUST(mmap(NULL, 4 * huge, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    char *start = room + huge - (uintptr_t)room % huge;
    MUST(munmap(room, 4 * huge));
    MUST(mmap(start, 1, PROT_READ, flags | MAP_FIXED, file, 0));
    SHOW(msync(start + huge - 4096, 4096, MS_ASYNC));
    SHOW(munmap(start, huge));
    SHOW(mmap(start + 4096, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == start + 4096);
    SHOW((uintptr_t)MUST(mmap(NULL, 1, PROT_READ, flags, file, 0)) % huge);
    SHOW((uintptr_t)MUST(mmap(NULL, 1, PROT_READ, flags | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0)) % huge);
}
