// A syscall keeps every register but rax, rcx and r11, the flags and the red zone. Each case repeats its call
// until the site is hot, so that it is seen both trapped and patched.
#include "case.h"
#include <sched.h>
#include <sys/time.h>

enum { ROUNDS = 3000, STATUS_FLAGS = 0xcd5 };

struct state {
    uint64_t kept[12], rcx, r11, flags, red_zone[16];
};

// Loads `in`, makes syscall `number` (which must ignore its arguments), and stores what it left in `out`.
void probe(const struct state *in, struct state *out, long number);
extern char after_probe[];
__asm__(".text\nprobe:\n"
        ".irp r,rbx,rbp,r12,r13,r14,r15,rsi\n push %\\r\n.endr\n"
        "push 112(%rdi); popf\n"
        ".set i,0\n.rept 16\n mov 120+i(%rdi), %rax; mov %rax, i-128(%rsp)\n.set i,i+8\n.endr\n"
        "mov %rdx, %rax; mov %rdi, %rcx\n"
        ".set i,0\n.irp r,rbx,rdx,rsi,rdi,rbp,r8,r9,r10,r12,r13,r14,r15\n mov i(%rcx), %\\r\n.set i,i+8\n.endr\n"
        "syscall\nafter_probe: mov (%rsp), %rax\n"
        ".set i,0\n.irp r,rbx,rdx,rsi,rdi,rbp,r8,r9,r10,r12,r13,r14,r15,rcx,r11\n mov %\\r, i(%rax)\n.set i,i+8\n.endr\n"
        ".set i,0\n.rept 16\n mov i-128(%rsp), %rcx; mov %rcx, 120+i(%rax)\n.set i,i+8\n.endr\n"
        "pushf; pop 112(%rax); cld\n"
        ".irp r,rsi,r15,r14,r13,r12,rbp,rbx\n pop %\\r\n.endr\n ret");

static void *check_calls(void *number) {
    uint64_t seed = (uintptr_t)&number;
    for (int round = 0; round < ROUNDS; round++) {
        struct state in, out;
        for (size_t i = 0; i < sizeof in / 8; i++) {
            seed = seed * 0x5851f42d4c957f2d + 1;
            memcpy((char *)&in + 8 * i, &seed, 8);
        }
        in.flags = in.flags >> 40 & STATUS_FLAGS;
        probe(&in, &out, (long)number);
        CHECK(memcmp(in.kept, out.kept, sizeof in.kept) == 0);
        CHECK(memcmp(in.red_zone, out.red_zone, sizeof in.red_zone) == 0);
        CHECK((out.flags & STATUS_FLAGS) == in.flags);
        CHECK((out.r11 & STATUS_FLAGS) == in.flags);
        CHECK(out.rcx == (uintptr_t)after_probe);
    }
    return NULL;
}

CASE(plain_call) { check_calls((void *)SYS_getppid); }

CASE(task_switch) {
    pthread_t other = start_thread(check_calls, (void *)SYS_sched_yield);
    check_calls((void *)SYS_sched_yield);
    join_thread(other);
}

static volatile sig_atomic_t ticks;
static void tick(int number) { ticks += number == SIGALRM; }

CASE(under_signals) {
    signal(SIGALRM, tick);
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL));
    while (ticks < 100) check_calls((void *)SYS_getppid);
}

CASE(unknown_numbers, notices) {
    SHOW(syscall(1000));
    SHOW(syscall(-1));
    SHOW(syscall(0x3fffffff));
}

CASE(without_a_stack) {
    for (int round = 0; round < ROUNDS; round++) {
        long result = SYS_getpid;
        __asm__ volatile("mov %%rsp, %%rbx; xor %%esp, %%esp; syscall; mov %%rbx, %%rsp"
                         : "+a"(result) : : "rbx", "rcx", "r11", "cc", "memory");
        CHECK(result == getpid());
    }
}

static __thread long own;

static void *keep_own(void *value) {
    own = (long)value;
    for (int round = 0; round < ROUNDS; round++) {
        sched_yield();
        CHECK(*(volatile long *)&own == (long)value);
    }
    return NULL;
}

CASE(thread_pointer) {
    enum { ARCH_GET_FS = 0x1003 };
    void *base;
    MUST(syscall(SYS_arch_prctl, ARCH_GET_FS, &base));
    CHECK(base == __builtin_thread_pointer());
    SHOW(syscall(SYS_arch_prctl, ARCH_GET_FS, BAD_POINTER));
    pthread_t other = start_thread(keep_own, (void *)1);
    keep_own((void *)2);
    join_thread(other);
}
