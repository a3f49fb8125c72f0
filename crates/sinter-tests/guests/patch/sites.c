// A program cannot tell that its syscall sites have been patched, unless it reads them.
#include "code.h"

#include <setjmp.h>
#include <sys/time.h>
#include <ucontext.h>

// Each routine calls getppid, and gives a result that depends on the instructions that follow.
#define SITE(name, before, after)                                                                           \
    extern unsigned char name[], name##_site[];                                                             \
    __asm__(".text; .p2align 4; " #name ": " before "; mov $110, %eax; " #name "_site: syscall; " after)

SITE(plain, "", "mov $7, %eax; ret");
SITE(tiny, "xor %edx, %edx", "push %rdx; pop %rax; inc %eax; ret");
SITE(relative, "", "mov 1f(%rip), %eax; ret; 1: .long 9");
SITE(branch, "", "test %edi, %edi; jz 1f; mov $1, %eax; ret; 1: mov $2, %eax; ret");
SITE(calls, "", "call 1f; 2: ret; 1: lea 2b(%rip), %rax; sub (%rsp), %rax; ret");
SITE(calls_through, "lea 1f(%rip), %rdx", "call *%rdx; 2: ret; 1: lea 2b(%rip), %rax; sub (%rsp), %rax; ret");
SITE(counts, "", "jrcxz 1f; mov $3, %eax; 1: ret");
SITE(return_address, "", "1: lea 1b(%rip), %rax; sub %rcx, %rax; ret");
SITE(carry, "stc", "setc %al; movzbl %al, %eax; ret");
SITE(red_zone, "mov %rdi, -8(%rsp); mov %rdi, -128(%rsp)", "mov -8(%rsp), %rax; add -128(%rsp), %rax; ret");
SITE(skipped, "mov $5, %edx; test %edi, %edi; jnz 1f", "1: mov %edx, %eax; inc %eax; ret");
SITE(last, "", "ret; neighbour: mov $4, %eax; ret");
SITE(loads, "", "mov (%rdi), %rax; ret");
extern const unsigned char neighbour[];

static const unsigned char GIVES_7[] = {0xb8, 110, 0, 0, 0, 0x0f, 0x05, 0xb8, 7, 0, 0, 0, 0xc3};
enum { SITE_OFFSET = 5, RESULT_OFFSET = 8 };

CASE(displaced_instructions) {
    heat(plain, 0, 7);
    heat(tiny, 0, 1);
    heat(relative, 0, 9);
    heat(branch, 1, 1);
    heat(branch, 0, 2);
    heat(calls, 0, 0);
    heat(calls_through, 0, 0);
    heat(counts, 0, 3);
    heat(return_address, 0, 0);
    heat(carry, 0, 1);
    heat(red_zone, 21, 42);
    heat(last, 0, getppid());
    heat(neighbour, 0, 4);
}

CASE(hot_sites_are_patched, sinter-only) {
    run(plain, 0);
    CHECK(plain_site[0] == 0x0f);
    heat(plain, 0, 7);
    CHECK(plain_site[0] == 0xe9);
}

CASE(branch_to_a_displaced_instruction) {
    for (int round = 0; round < 3; round++) heat(skipped, 0, 6), heat(skipped, 1, 6);
}

CASE(a_hot_branch_target_is_put_back, sinter-only) {
    heat(skipped, 0, 6);
    heat(skipped, 1, 6);
    CHECK(memcmp(skipped_site + 2, "\x89\xd0\xff\xc0", 4) == 0);
}

static sigjmp_buf escape;
static volatile greg_t seen_rip;
static volatile long strays, samples;

static void note_fault(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    seen_rip = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    siglongjmp(escape, 1);
}

CASE(fault_in_a_displaced_instruction) {
    long value = 11;
    heat(loads, (long)&value, 11);
    MUST(sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = note_fault, .sa_flags = SA_SIGINFO}, NULL));
    if (!sigsetjmp(escape, 1)) run(loads, 8);
    SHOW(seen_rip - (greg_t)loads_site);
}

static void note_sample(int signal, siginfo_t *info, void *context) {
    extern const char __executable_start[], etext[];
    const char *rip = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    (void)signal, (void)info;
    // Later ones may find the C library running.
    if (samples++ < 100) strays += rip < __executable_start || rip >= etext;
}

CASE(signal_frames_show_no_stub) {
    MUST(sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = note_sample, .sa_flags = SA_SIGINFO}, NULL));
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL));
    samples = 0, strays = 0;
    while (samples < 100) CHECK(run(tiny, 0) == 1 && run(calls_through, 0) == 0 && run(return_address, 0) == 0);
    SHOW(strays);
}

static unsigned char *volatile shared_code;

static void *keep_running(void *unused) {
    for (unsigned char *code; (code = shared_code);) CHECK(run(code, 0) == 1);
    return unused;
}

CASE(patched_while_other_threads_run_it) {
    shared_code = install(tiny, 16, 0, PROT_READ | PROT_EXEC);
    pthread_t threads[] = {start_thread(keep_running, NULL), start_thread(keep_running, NULL)};
    for (int round = 0; round < 40; round++) {
        shared_code = install(tiny, 16, PAGE - round % 16, PROT_READ | PROT_EXEC);
        heat(shared_code, 0, 1);
    }
    shared_code = NULL;
    join_thread(threads[0]), join_thread(threads[1]);
}

CASE(code_made_writable_is_as_it_was) {
    unsigned char *code = install(GIVES_7, sizeof GIVES_7, 0, PROT_READ | PROT_EXEC);
    heat(code, 0, 7);
    MUST(mprotect(code, PAGE, PROT_READ | PROT_WRITE));
    SHOW(memcmp(code, GIVES_7, sizeof GIVES_7));
    code[RESULT_OFFSET] = 8;
    MUST(mprotect(code, PAGE, PROT_READ | PROT_EXEC));
    heat(code, 0, 8);
}

CASE(writable_code_can_change_at_any_time) {
    unsigned char *code = install(GIVES_7, sizeof GIVES_7, 0, PROT_READ | PROT_WRITE | PROT_EXEC);
    heat(code, 0, 7);
    code[RESULT_OFFSET] = 8;
    heat(code, 0, 8);
}

CASE(moved_code_works) {
    unsigned char *code = install(GIVES_7, sizeof GIVES_7, 0, PROT_READ | PROT_EXEC);
    void *elsewhere = MUST(mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    heat(code, 0, 7);
    heat(MUST(mremap(code, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere)), 0, 7);
}

static int code_file(unsigned char result) {
    int file = MUST(memfd_create("code", 0));
    MUST(write(file, GIVES_7, sizeof GIVES_7));
    MUST(pwrite(file, &result, 1, RESULT_OFFSET));
    return file;
}

CASE(other_code_at_the_same_address) {
    void *code = MUST(mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, code_file(1), 0));
    heat(code, 0, 1);
    heat(MUST(mmap(code, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, code_file(2), 0)), 0, 2);
    MUST(munmap(code, PAGE));
    heat(MUST(mmap(code, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, code_file(3), 0)), 0, 3);
    MUST(madvise(code, PAGE, MADV_DONTNEED));
    heat(code, 0, 3);
}

CASE(a_shared_file_is_not_written) {
    int file = code_file(7);
    unsigned char stored[sizeof GIVES_7];
    heat(MUST(mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0)), 0, 7);
    MUST(pread(file, stored, sizeof stored, 0));
    SHOW(memcmp(stored, GIVES_7, sizeof stored));
}

CASE(a_child_inherits_patches) {
    heat(skipped, 0, 6);
    show_end(CHILD(CHECK(run(skipped, 1) == 6); heat(skipped, 0, 6); heat(plain, 0, 7)));
    heat(plain, 0, 7);
}
