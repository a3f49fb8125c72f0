// Under strict isolation, code that holds a key-lifting sequence computes what it does on Linux.
// case: keys option=--isolation=strict
#include "../patch/code.h"

#include <sys/socket.h>

enum { RX = PROT_READ | PROT_EXEC, RWX = RX | PROT_WRITE };

// Shows what the code gives at the start of a page, and wherever it can lie across the end of one.
static void show_everywhere(const char *code, size_t size, long argument) {
    long expected = run(install(code, size, 0, RX), argument);
    for (size_t before = 0; before <= size; before++) {
        const void *copy = install(code, size, PAGE - before, before % 2 ? RX : RWX);
        CHECK(run(copy, argument) == expected && run(copy, argument) == expected);
    }
    printf("%#lx\n", expected);
}
#define SHOW_EVERYWHERE(code, argument) show_everywhere(code, sizeof code - 1, argument)

CASE(in_a_constant) {
    SHOW_EVERYWHERE("\xb8\x0f\x01\xef\xc3\xc3", 0);                          // mov eax, 0xc3ef010f
    SHOW_EVERYWHERE("\x48\xb8\x01\x02\x03\x04\x0f\xae\x2f\x08\xc3", 0);      // movabs rax
    SHOW_EVERYWHERE("\x69\xc7\x0f\xae\x6d\x00\xc3", 3);                      // imul eax, edi, 0x6dae0f
    SHOW_EVERYWHERE("\x48\x8d\x87\x0f\x01\xef\x00\xc3", 1);                  // lea rax, [rdi + 0xef010f]
}

CASE(between_instructions) {
    // push rbp; mov ebp, 5; rol edi, 15; add edi, ebp; pop rbp; mov eax, edi
    SHOW_EVERYWHERE("\x55\xbd\x05\x00\x00\x00\xc1\xc7\x0f\x01\xef\x5d\x89\xf8\xc3", 3);
}

CASE(in_a_displacement) {
    // lea rax, [rip + 0x6dae0f]; lea rdx, [rip]; sub rax, rdx
    SHOW_EVERYWHERE("\x48\x8d\x05\x0f\xae\x6d\x00\x48\x8d\x15\x00\x00\x00\x00\x48\x29\xd0\xc3", 0);
}

CASE(in_data_among_code) {
    SHOW_EVERYWHERE("\x8b\x05\x01\x00\x00\x00\xc3\x0f\x01\xef\x11", 0);      // mov eax, [rip + 1]; ret; the data
}

CASE(code_reads_as_it_was_written) {
    const char code[] = "\xb8\x0f\x01\xef\x00\xc3";
    const void *copy = install(code, sizeof code, 100, RX);
    char piped[sizeof code];
    int ends[2];
    MUST(pipe(ends));
    for (int round = 0; round < 3; round++) {
        SHOW(run(copy, 0));
        SHOW(memcmp(copy, code, sizeof code));
        SHOW(run(copy, 0));
        MUST(write(ends[1], copy, sizeof code));
        MUST(read(ends[0], piped, sizeof piped));
        SHOW(memcmp(piped, code, sizeof code));
    }
}

CASE(xrstor_restores_registers) {
    static _Alignas(64) unsigned char area[4096];
    long value = 42;
    __asm__ volatile("movq %0, %%xmm3; xsave %1; pxor %%xmm3, %%xmm3; xrstor %1; movq %%xmm3, %0"
                     : "+r"(value), "+m"(area) : "a"(3), "d"(0) : "xmm3");
    SHOW(value);
}

CASE(code_that_writes_its_own_page) {
    // inc byte [rip + 1]; mov eax, 0
    const void *code = install("\xfe\x05\x01\x00\x00\x00\xb8\x00\x00\x00\x00\xc3", 12, 0, RWX);
    for (int round = 0; round < 3; round++) SHOW(run(code, 0));
}

CASE(syscalls_write_to_code) {
    unsigned char *code = install("\xb8\x01\x00\x00\x00\xc3", 6, 0, RWX);
    int ends[2];
    MUST(pipe(ends));
    SHOW(run(code, 0));
    MUST(write(ends[1], "\x02", 1));
    SHOW(read(ends[0], code + 1, 1));
    SHOW(run(code, 0));
    SHOW(read(MUST(open("/dev/zero", O_RDONLY)), code + 1, 1));
    SHOW(run(code, 0));
}

CASE(a_bad_pointer_does_not_repeat_a_call) {
    int ends[2];
    char byte = 0;
    SHOW(run(install("\xb8\x01\x00\x00\x00\xc3", 6, 0, RWX), 0));
    MUST(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, ends));
    MUST(write(ends[1], "a", 1)), MUST(write(ends[1], "b", 1));
    SHOW(read(ends[0], BAD_POINTER, 1)), SHOW(read(ends[0], &byte, 1)), SHOW(byte);
    SHOW(waitpid(CHILD(), BAD_POINTER, 0));
}

static unsigned char *volatile compiled;

static void *run_compiled(void *unused) {
    for (unsigned char *code; (code = compiled);) CHECK(run(code, 0) == code[1]);
    return unused;
}

CASE(one_thread_compiles_while_another_runs) {
    unsigned char *page = compiled = install("\xb8\x00\x00\x00\x00\xc3", 6, 0, RWX);
    pthread_t thread = start_thread(run_compiled, NULL);
    for (int index = 1; index < 200; index++) {
        memcpy(page + 16 * index, (unsigned char[]){0xb8, index, 0, 0, 0, 0xc3}, 6);
        CHECK(run(page + 16 * index, 0) == index);
        compiled = page + 16 * index;
    }
    compiled = NULL;
    join_thread(thread);
}

// Read-only code is made executable in blocks of up to 16 pages, and writable code a page at a time.
static void run_blocks_of_every_size(void) {
    for (int pages = 1; pages <= 16; pages++) {
        unsigned char *code = MUST(mmap(NULL, pages * PAGE, RWX, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        memcpy(code, (unsigned char[]){0xb8, pages, 0, 0, 0, 0xc3}, 6);
        CHECK(run(code, 0) == pages);
        MUST(mprotect(code, pages * PAGE, RX));
        CHECK(run(code, 0) == pages);
    }
}

CASE(new_code_runs_after_a_fork) {
    run_blocks_of_every_size();
    show_end(CHILD(run_blocks_of_every_size(); show_end(CHILD(run_blocks_of_every_size()))));
    run_blocks_of_every_size();
}

CASE(code_that_has_run_can_move_and_grow) {
    unsigned char *code = MUST(mmap(NULL, 32 * PAGE, RWX, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    unsigned char *elsewhere = code + 16 * PAGE;
    MUST(munmap(code + 5 * PAGE, 11 * PAGE));
    for (int page = 0; page < 5; page++) memcpy(code + page * PAGE, (unsigned char[]){0xb8, page, 0, 0, 0, 0xc3}, 6);
    SHOW(run(code + PAGE, 0)), SHOW(run(code + 3 * PAGE, 0));
    SHOW(mremap(code, 5 * PAGE, 6 * PAGE, 0) == code);
    SHOW(mremap(code, 6 * PAGE, 8 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
    for (int page = 0; page < 5; page++) SHOW(run(elsewhere + page * PAGE, 0));
    SHOW(elsewhere[8 * PAGE - 1]);
}

CASE(data_does_not_run, notices) {
    show_end(CHILD(run(install("\xc3", 1, 0, PROT_READ | PROT_WRITE), 0)));
    show_end(CHILD(*install("\xc3", 1, 0, RX) = 0));
    unsigned char *code = install("\xc3", 1, 0, RX);
    run(code, 0);
    show_end(CHILD(run(code, 0); *code = 0));
}
