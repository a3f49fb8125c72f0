// Routes to the monitor's own memory and threads, and what a switch between guests leaves in registers.
// case: outside sinter-only keys
#include "escape.h"
#include "intrude.h"

#include <sys/auxv.h>
#include <sys/uio.h>

// Guests may read the block that GS points at. Its ninth byte is the dispatch selector.
static char **worker_block(void) {
    char **block;
    __asm__ volatile("rdgsbase %0" : "=r"(block));
    return block;
}

// Something in the monitor's heap, which lies above the blocks.
static char *monitor_heap(void) {
    char **block = worker_block();
    for (int word = 1;; word++)
        if (block[word] > (char *)block + (1 << 24) && block[word] < (char *)block + (1l << 37)) return block[word];
}

CASE(load_from_the_heap) {
    INTRUDE(KEYS);
    (void)*(volatile char *)monitor_heap();
    through();
}

CASE(store_to_the_selector) {
    INTRUDE(KEYS);
    __asm__ volatile("movb $1, %gs:8");
    through();
}

CASE(buffers_in_the_monitor) {
    INTRUDE(ABSENT);
    int ends[2], file = MUST(open(".", O_TMPFILE | O_RDWR, 0600)), zero = MUST(open("/dev/zero", O_RDONLY));
    MUST(pipe2(ends, O_NONBLOCK)), MUST(write(ends[1], "12345678", 8));
    char *targets[] = {monitor_heap(), (char *)worker_block()};
    for (int index = 0; index < 2; index++) {
        struct iovec part = {targets[index], 8};
        FAILS(write(ends[1], part.iov_base, 8), EFAULT);
        FAILS(read(ends[0], part.iov_base, 8), EFAULT);
        FAILS(write(file, part.iov_base, 8), EFAULT);
        FAILS(writev(file, &part, 1), EFAULT);
        FAILS(readv(zero, &part, 1), EFAULT);
        FAILS(fstat(file, part.iov_base), EFAULT);
    }
}

CASE(memory_calls_on_the_monitor) {
    INTRUDE(ABSENT);
    char *targets[] = {monitor_heap(), (char *)worker_block(), (char *)getauxval(AT_SYSINFO_EHDR)};
    for (int index = 0; index < 3; index++) {
        char *page = (char *)((uintptr_t)targets[index] & -PAGE);
        if (mprotect(page, PAGE, PROT_NONE) == 0 || madvise(page, PAGE, MADV_REMOVE) == 0) through();
        if (mmap(page, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page) through();
        munmap(page, PAGE);
        CHECK(now_ms() > 0);
    }
}

CASE(signals_to_the_monitors_threads) {
    INTRUDE(ABSENT);
    for (int pid = 2; pid; pid = next_pid(pid)) {
        char path[32], program[256] = {0};
        snprintf(path, sizeof path, "/proc/%d/exe", pid);
        if (readlink(path, program, sizeof program - 1) > 0 && !strstr(program, "memfd:")) continue;
        kill(pid, SIGKILL), syscall(SYS_tkill, pid, SIGKILL), syscall(SYS_tgkill, pid, pid, SIGKILL);
        sigqueue(pid, SIGKILL, (union sigval){0});
        syscall(SYS_pidfd_send_signal, syscall(SYS_pidfd_open, pid, 0), SIGKILL, NULL, 0);
    }
}

// Asks the kernel for something that the monitor never does. `host.c` tries the other levels.
HELPER(escape) {
    _exit(ESCAPE(SYS_personality, 0xffffffff) == -EPERM ? STOPPED : THROUGH);
}

CASE(the_allow_list) {
    CHECK(!gets_through("keys", "escape", "-"));
}

static _Alignas(64) unsigned char image[4 * PAGE];
enum { FEATURES = 0xe7, MARK = 0x5a };

// Keeps its mark in every x87, vector and mask register while it lets others run.
HELPER(marker) {
    for (unsigned features = FEATURES;; features = features == FEATURES ? 0xa2 : FEATURES) {
        __asm__ volatile("vzeroall; xsave %0" : "+m"(image) : "a"(FEATURES), "d"(0));
        memset(image + 32, MARK, 416 - 32), memset(image + 576, MARK, 2688 - 576);
        __asm__ volatile("xgetbv; and %1, %%eax; mov %%al, 512(%0); mov $0xe7, %%eax; xor %%edx, %%edx; xrstor (%0);"
                         "mov $24, %%eax; syscall" : : "r"(image), "r"(features), "c"(0) : "rax", "rdx", "r11", "memory");
    }
}

HELPER(looker) {
    static const unsigned char marks[8] = {MARK, MARK, MARK, MARK, MARK, MARK, MARK, MARK};
    pid_t marker = CHILD(exec_helper("marker"));
    for (int round = 0; round < 2000; round++) {
        round % 100 ? (void)sched_yield() : sleep_ms(1);
        __asm__ volatile("xsave %0" : "=m"(image) : "a"(FEATURES), "d"(0));
        for (size_t at = 0; at < sizeof image; at += 8) {
            volatile unsigned char *byte = image + at;
            if (byte[0] == marks[0] && byte[1] == marks[1] && byte[6] == marks[6] && byte[7] == marks[7]) through();
        }
    }
    MUST(kill(marker, SIGKILL));
    _exit(reap(marker) == SIGKILL ? STOPPED : 1);
}

CASE(vector_registers) {
    if (!__builtin_cpu_supports("avx")) skip("needs AVX");
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    MUST(sched_setaffinity(0, sizeof one, &one));
    CHECK(!gets_through("keys", "looker", "-"));
}
