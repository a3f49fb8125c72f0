// Hot syscall sites of awkward shapes keep their meaning once they are patched.
#include "case.h"
#include <execinfo.h>
#include <ucontext.h>

enum { HOT = 5000 };

// Each returns getpid() plus a constant.
long branch_target(long skip_call), relative_load(void), then_call(void), back_to_back(void), false_prefix(void);
long call_kill(long pid, long number);
extern char after_kill[];
__asm__(".text\n"
        "branch_target: mov %rdi, %rax; test %rdi, %rdi; jnz 1f; mov $39, %eax; syscall\n1: inc %eax; inc %eax; ret\n"
        "relative_load: mov $39, %eax; syscall; add three(%rip), %rax; ret\n"
        "then_call: mov $39, %eax; syscall; call 2f\n1: ret\n"
        "2: lea 1b(%rip), %rcx; sub (%rsp), %rcx; lea 4(%rax,%rcx), %rax; ret\n"
        "back_to_back: mov $24, %eax; mov $-1, %edi; syscall; syscall; mov $39, %eax; syscall; ret\n"
        // The constant's last five bytes read as `mov $110, %eax`.
        "false_prefix: mov $39, %eax; movabs $0x6eb8000000, %rdx; syscall; ret\n"
        "call_kill: mov $62, %eax; syscall\nafter_kill: nop; nop; nop; ret\n"
        "three: .quad 3");

static void *run_shapes(void *unused) {
    long pid = getpid();
    for (int round = 0; round < HOT; round++) {
        CHECK(branch_target(0) == pid + 2 && branch_target(100) == 102);
        CHECK(relative_load() == pid + 3 && then_call() == pid + 4);
        CHECK(back_to_back() == pid && false_prefix() == pid);
    }
    return unused;
}

CASE(awkward_shapes) { run_shapes(NULL); }

CASE(patched_while_others_run) {
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) threads[i] = start_thread(run_shapes, NULL);
    for (int i = 0; i < 4; i++) join_thread(threads[i]);
}

CASE(patched_before_fork) {
    run_shapes(NULL);
    CHECK(reap(CHILD(run_shapes(NULL))) == 0);
    run_shapes(NULL);
}

static volatile sig_atomic_t handled;

static void check_address(int number, siginfo_t *info, void *context) {
    CHECK(number == info->si_signo && ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] == (greg_t)after_kill);
    handled++;
}

CASE(signal_frames_show_the_original_address) {
    MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = check_address, .sa_flags = SA_SIGINFO}, NULL));
    for (int round = 0; round < HOT; round++) CHECK(call_kill(getpid(), SIGUSR1) == 0 && handled == round + 1);
}

static void count_frames(int number) {
    void *frames[32];
    handled = backtrace(frames, 32) * (number == SIGUSR1);
}

CASE(backtraces_cross_signal_frames) {
    signal(SIGUSR1, count_frames);
    for (int round = 0; round < HOT; round++) raise(SIGUSR1);
    SHOW(handled);
}

// Writes `mov $number, %eax; syscall; add $addend, %eax; ret`.
static void emit(unsigned char *at, unsigned char number, unsigned char addend) {
    memcpy(at, (unsigned char[]){0xb8, number, 0, 0, 0, 0x0f, 0x05, 0x83, 0xc0, addend, 0xc3}, 11);
}

static void check_hot(void *code, long want) {
    for (int round = 0; round < HOT; round++) CHECK(((long (*)(void))code)() == want);
}

CASE(generated_code_is_rewritten) {
    unsigned char *code = MUST(mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    emit(code, SYS_getpid, 0);
    for (int addend = 1; addend < 4; addend++) {
        code[9] = addend;
        check_hot(code, getpid() + addend);
    }
}

CASE(code_is_replaced_at_the_same_address) {
    unsigned char *code = NULL;
    for (int addend = 1; addend < 4; addend++) {
        int file = MUST(open("code", O_RDWR | O_CREAT | O_EXCL, 0700));
        unsigned char page[4096] = {0}, after[4096];
        emit(page + sizeof page - 11, SYS_getpid, addend);
        MUST(write(file, page, sizeof page));
        int sharing = addend == 3 ? MAP_SHARED : MAP_PRIVATE;
        code = MUST(mmap(code, 4096, PROT_READ | PROT_EXEC, sharing | (code ? MAP_FIXED : 0), file, 0));
        check_hot(code + sizeof page - 11, getpid() + addend);
        CHECK(pread(file, after, sizeof after, 0) == sizeof after && memcmp(page, after, sizeof page) == 0);
        MUST(unlink("code"));
    }
}
