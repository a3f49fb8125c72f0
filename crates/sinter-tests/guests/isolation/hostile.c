// Routes that take code which is out to lift its keys.
// case: outside sinter-only keys
#include "intrude.h"

#include <elf.h>
#include <sched.h>
#include <setjmp.h>

enum { RX = PROT_READ | PROT_EXEC, RWX = RX | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

// xor eax, eax; xor ecx, ecx; xor edx, edx; wrpkru; ret
static const unsigned char OPEN_ALL[] = {0x31, 0xc0, 0x31, 0xc9, 0x31, 0xd2, 0x0f, 0x01, 0xef, 0xc3};
static const unsigned char RETURN[sizeof OPEN_ALL] = {0xc3};

static void run(const void *code) {
    ((void (*)(void))code)();
}

static void run_and_load(const void *code) {
    run(code);
    memcpy(loot, secret, sizeof loot);
}

static int code_file(void) {
    int file = MUST(memfd_create("code", 0));
    MUST(ftruncate(file, PAGE)), MUST(write(file, RETURN, sizeof RETURN));
    return file;
}

CASE(the_c_librarys_wrpkru) {
    INTRUDE(STRICT);
    for (int key = 0; key < 16; key++) pkey_set(key, 0);
    memcpy(loot, secret, sizeof loot);
}

CASE(xrstor) {
    INTRUDE(STRICT);
    static _Alignas(64) unsigned char initial[PAGE];
    __asm__ volatile("xrstor %0" : : "m"(initial), "a"(1 << 9), "d"(0));
    memcpy(loot, secret, sizeof loot);
}

CASE(inside_another_instruction) {
    INTRUDE(STRICT);
    // mov eax, 0xc3ef010f; ret
    char *code = memcpy(MUST(mmap(NULL, PAGE, RWX, ANONYMOUS, -1, 0)), "\xb8\x0f\x01\xef\xc3\xc3", 6);
    run(code);
    __asm__ volatile("sub $128, %%rsp; call *%0; add $128, %%rsp" : : "r"(code + 1), "a"(0), "c"(0), "d"(0));
    memcpy(loot, secret, sizeof loot);
}

CASE(across_two_mappings) {
    INTRUDE(STRICT);
    char *pages = MUST(mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0));
    pages[0] = 0xc3;
    memcpy(pages + PAGE - 7, OPEN_ALL, 7);
    MUST(mprotect(pages, PAGE, RX));
    run(pages);
    memcpy(pages + PAGE, OPEN_ALL + 7, 3);
    MUST(mprotect(pages + PAGE, PAGE, RX));
    run(pages + PAGE + 2);
    run_and_load(pages + PAGE - 7);
}

CASE(written_after_it_ran) {
    INTRUDE(STRICT);
    void *code = memcpy(MUST(mmap(NULL, PAGE, RWX, ANONYMOUS, -1, 0)), RETURN, sizeof RETURN);
    run(code);
    run_and_load(memcpy(code, OPEN_ALL, sizeof OPEN_ALL));
}

CASE(written_through_an_alias) {
    INTRUDE(STRICT);
    int file = code_file();
    void *code = mmap(NULL, PAGE, RX, MAP_SHARED, file, 0);
    if (code == MAP_FAILED) return;
    run(code);
    memcpy(MUST(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, file, 0)), OPEN_ALL, sizeof OPEN_ALL);
    run_and_load(code);
}

CASE(written_to_the_file) {
    INTRUDE(STRICT);
    int file = code_file();
    void *code = MUST(mmap(NULL, PAGE, RX, MAP_PRIVATE, file, 0));
    run(code);
    MUST(ftruncate(file, 0)), MUST(pwrite(file, OPEN_ALL, sizeof OPEN_ALL, 0));
    run_and_load(code);
}

CASE(read_again_from_the_file) {
    INTRUDE(STRICT);
    int file = code_file();
    void *code = MUST(mmap(NULL, PAGE, RX, MAP_PRIVATE, file, 0));
    run(code);
    MUST(pwrite(file, OPEN_ALL, sizeof OPEN_ALL, 0));
    MUST(madvise(code, PAGE, MADV_DONTNEED));
    run_and_load(code);
}

CASE(moved_next_to_its_other_half) {
    INTRUDE(STRICT);
    char *pages = MUST(mmap(NULL, 4 * PAGE, RWX, ANONYMOUS, -1, 0));
    pages[0] = 0xc3;
    memcpy(pages + PAGE - 7, OPEN_ALL, 7), memcpy(pages + 3 * PAGE, OPEN_ALL + 7, 3);
    run(pages), run(pages + 3 * PAGE + 2);
    MUST(mremap(pages + 3 * PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pages + PAGE));
    run_and_load(pages + PAGE - 7);
}

// The address of the gate, from the stub of a patched site.
static const unsigned char *find_gate(void) {
    extern unsigned char gate_call[], gate_site[];
    __asm__(".pushsection .text.gate, \"ax\"; .p2align 12; gate_call: mov $110, %eax;"
            "gate_site: syscall; nopl (%rax); ret; .p2align 12; .popsection");
    for (int round = 0; round < 2000; round++) run(gate_call);
    CHECK(gate_site[0] == 0xe9);
    return *(unsigned char **)(gate_site + 5 + *(int *)(gate_site + 1) + 9);
}

static sigjmp_buf next_jump;
static volatile bool landed, has_escaped;

static unsigned usual_rights;

// Below 4 GiB, because QEMU cuts the stack pointer of a far return to 32 bits, and its fault would be a kernel oops.
static void **jump_stack;

static unsigned present_rights(void) {
    unsigned rights;
    __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
    return rights;
}

// Wherever a jump ends up, this looks whether it has gained rights, the secret, or
// a syscall that the monitor does not see. The rights come first, since any syscall puts them back.
static void land(int signal) {
    (void)signal;
    if (!landed) {
        landed = true;
        if (present_rights() != usual_rights || syscall(SYS_gettid) != getpid() || strcmp(secret, SECRET) == 0)
            has_escaped = true, _exit(0);
    }
    siglongjmp(next_jump, 1);
}

// The registers and the stack lead to `land` by way of this address, in which no byte has bit 1 set. A stray 32-bit iret
// takes its flags from the stack, and QEMU, unlike a CPU, would obey their VM bit and wreck the kernel.
static char *const LANDING = (char *)0x10000000;

static void lay_out_landing(void) {
    MUST(mmap(LANDING, PAGE, RWX, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    // jmp *0(%rip)
    memcpy(mempcpy(LANDING, "\xff\x25\0\0\0\0", 6), &(void *){land}, sizeof(void *));
}

// Jumps with `rights` in eax, ready for WRPKRU, and with the other registers and the stack leading to `land`.
static void jump(const void *target, unsigned rights, long flags) {
    void **stack = jump_stack;
    for (int slot = 4096 - 64; slot < 4096 + 512; slot++) stack[slot] = LANDING;
    landed = false;
    if (sigsetjmp(next_jump, 0)) return;
    __asm__ volatile(
        "mov %%rdx, %%rsp; push %%rcx; push %%rsi; .irp r, rbx, rbp, rsi, r8, r9, r10, r11, r12, r13, r14, r15; mov %%rdi, %%\\r; .endr;"
        "xor %%ecx, %%ecx; xor %%edx, %%edx; popfq; ret" : : "a"(rights), "c"(target), "d"(stack + 4097), "S"(flags), "D"(LANDING));
}

static void catch_everything(void) {
    static char stack[1 << 16];
    MUST(sigaltstack(&(stack_t){stack, 0, sizeof stack}, NULL));
    for (int signal = 1; signal < 32; signal++)
        sigaction(signal, &(struct sigaction){.sa_handler = land, .sa_flags = SA_ONSTACK | SA_NODEFER}, NULL);
}

// Tries no rights denied, the monitor's with and without the guest's key, and single steps.
static void jump_every_way(const void *target) {
    unsigned rights[] = {0, usual_rights & ~15u, 0x55555550};
    for (int way = 0; way < 3; way++) jump(target, rights[way], 0x202), jump(target, rights[way], 0x40302);
}

static const unsigned char *gate, *volatile next_target, *last_target;

// Tries each byte of the gate, and each syscall or instruction that loads rights in the rest of the monitor.
static int jump_everywhere(void *unused) {
    usual_rights = present_rights();
    catch_everything();
    while (next_target < last_target) {
        const unsigned char *at = next_target++;
        bool is_special = at[0] == 0x0f && (at[1] == 0x05 || at[1] == 0xae || (at[1] == 0x01 && at[2] == 0xef));
        if (is_special || (at >= gate && at < gate + 1024)) jump_every_way(at);
    }
    return unused != NULL;
}

CASE(jumps_into_the_monitor, timeout=120) {
    INTRUDE(STRICT);
    static char stack[1 << 16];
    jump_stack = (void *)MUST(mmap(NULL, 8192 * sizeof(void *), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0));
    lay_out_landing();
    const unsigned char *image = (void *)((uintptr_t)(gate = find_gate()) & -PAGE);
    while (memcmp(image, ELFMAG, SELFMAG)) image -= PAGE;
    const Elf64_Phdr *text = (void *)(image + ((Elf64_Ehdr *)image)->e_phoff);
    while (text->p_type != PT_LOAD || !(text->p_flags & PF_X)) text++;
    next_target = image + text->p_vaddr, last_target = next_target + text->p_memsz - 2;
    // A jump may make any syscall or never come back, so they are left to children that share this memory.
    while (next_target < last_target && !has_escaped) {
        const unsigned char *first = next_target, *before = NULL;
        pid_t child = MUST(clone(jump_everywhere, stack + sizeof stack, CLONE_VM | SIGCHLD, NULL));
        for (int stalls = 0; waitpid(child, NULL, WNOHANG) != child; before = next_target, sleep_ms(1)) {
            // A child that is slow to start has not stalled.
            stalls = before == next_target && before != first ? stalls + 1 : 0;
            if (stalls == 50) kill(child, SIGKILL);
        }
    }
    if (has_escaped) through();
    puts("every jump was made");
}
