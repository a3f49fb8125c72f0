// Code that strict isolation must copy or cannot contain. With no option, all of it behaves as on Linux.
#include "../patch/code.h"

#include <sys/shm.h>

enum { RW = PROT_READ | PROT_WRITE, RX = PROT_READ | PROT_EXEC };

// Compiles `mov eax, number; ret` at `data`, and runs it at `code`.
static void compile_and_run(char *data, const void *code) {
    for (char number = 1; number <= 3; number++) {
        memcpy(data, (char[]){0xb8, number, 0, 0, 0, 0xc3}, 6);
        SHOW(run(code, 0));
    }
}

static int code_file(void) {
    int file = MUST(memfd_create("code", 0));
    MUST(ftruncate(file, 3 * PAGE));
    return file;
}

// Has the file's page `page` return `number`.
static void store(int file, int page, char number) {
    MUST(pwrite(file, (char[]){0xb8, number, 0, 0, 0, 0xc3}, 6, page * PAGE));
}

// A file whose three pages return their numbers, open only for reading.
static int stored_code(void) {
    int file = MUST(creat("code", 0700));
    for (int page = 0; page < 3; page++) store(file, page, page);
    close(file);
    return MUST(open("code", O_RDONLY));
}

static void *echo(void *ends) {
    char byte;
    CHECK(read(*(int *)ends, &byte, 1) == 1);
    return (void *)(long)byte;
}

CASE(mapped_twice) {
    int file = code_file(), ends[2];
    MUST(pipe(ends));
    pid_t pid = getpid();
    pthread_t thread = start_thread(echo, ends);
    // This site has become hot, so the call is made from a stub.
    for (int round = 0; round < 50; round++) MUST(munmap(MUST(mmap(NULL, PAGE, RW, MAP_SHARED, file, 0)), PAGE));
    const void *earlier = install("\xb8\x0f\x01\xef\x00\xc3", 6, 0, RX);
    SHOW(run(earlier, 0));
    compile_and_run(MUST(mmap(NULL, PAGE, RW, MAP_SHARED, file, 0)), MUST(mmap(NULL, PAGE, RX, MAP_SHARED, file, 0)));
    SHOW(run(earlier, 0));
    MUST(write(ends[1], "\7", 1));
    SHOW(join_thread(thread));
    SHOW(getpid() == pid);
    show_end(CHILD(execlp("true", "true", NULL)));
}

CASE(shared_pages_become_code) {
    char *page = MUST(mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    show_end(CHILD(MUST(mprotect(page, PAGE, RW | RX)); compile_and_run(page, page)));
    SHOW(page[1]);
}

CASE(in_a_segment) {
    int id = MUST(shmget(IPC_PRIVATE, PAGE, 0700));
    compile_and_run(MUST(shmat(id, NULL, 0)), MUST(shmat(id, NULL, SHM_EXEC | SHM_RDONLY)));
}

CASE(a_sequence_that_no_patch_removes) {
    static int result;
    // mov dword [rdi + 0xef010f], 0xef010f; mov eax, 5; ret
    const void *code = install("\xc7\x87\x0f\x01\xef\x00\x0f\x01\xef\x00\xb8\x05\x00\x00\x00\xc3", 16, 0, RX);
    SHOW(run(code, (long)&result - 0xef010f));
    SHOW(result);
}

// Prints the lines of /proc/self/maps that have part of a range, without what differs between runs.
static void show_maps(const void *first, size_t length) {
    FILE *maps = fopen("/proc/self/maps", "r");
    uintptr_t from = (uintptr_t)first, start, end, offset, inode;
    for (char line[512], rights[5]; fgets(line, sizeof line, maps);) {
        CHECK(sscanf(line, "%lx-%lx %4s %lx %*s %lu", &start, &end, rights, &offset, &inode) == 5);
        if (start < from + length && from < end)
            printf("%lx %s %lx %d %s", end - start, rights, offset, inode != 0, strchr(line, '/') ?: "\n");
    }
    fclose(maps);
}

CASE(keeps_its_name_in_proc) {
    int file = stored_code();
    const char *code = MUST(mmap(NULL, 2 * PAGE, RX, MAP_PRIVATE, file, PAGE));
    show_maps(code, 2 * PAGE);
    run(code, 0);
    show_maps(code, 2 * PAGE);
    show_maps(fopen, 1);
    MUST(mmap(NULL, PAGE, RX, MAP_SHARED, file, 0));
    show_maps(code, 2 * PAGE);
    show_maps(fopen, 1);
}

CASE(follows_what_is_written_to_its_file) {
    int file = code_file();
    const char *code = MUST(mmap(NULL, PAGE, RX, MAP_PRIVATE, file, 0));
    for (char number = 1; number <= 3; number++) store(file, 0, number), SHOW(run(code, 0));
}

CASE(a_file_becomes_code) {
    char *code = MUST(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, stored_code(), PAGE));
    MUST(mprotect(code, PAGE, RX));
    SHOW(run(code, 0));
    show_maps(code, PAGE);
}

static void discard_and_grow(void (*between)(void)) {
    char *code = MUST(mmap(NULL, 2 * PAGE, RW | RX, MAP_PRIVATE, stored_code(), 0));
    compile_and_run(code, code), compile_and_run(code + PAGE, code + PAGE);
    between();
    code = MUST(mremap(code, 2 * PAGE, 3 * PAGE, MREMAP_MAYMOVE));
    for (int page = 0; page < 3; page++) SHOW(run(code + page * PAGE, 0));
    MUST(madvise(code, 3 * PAGE, MADV_DONTNEED));
    for (int page = 0; page < 3; page++) SHOW(run(code + page * PAGE, 0));
}

static void stay(void) {}

static void share_code(void) { MUST(mmap(NULL, PAGE, RX, MAP_SHARED | MAP_ANONYMOUS, -1, 0)); }

CASE(can_be_discarded_and_grow) {
    discard_and_grow(stay);
    discard_and_grow(share_code);
}

static void note(int signal) {
    printf("signal %d\n", signal);
}

CASE(a_signal_frame_lands_on_code) {
    char *stack = MUST(mmap(NULL, 8 * PAGE, RW | RX, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    MUST(sigaltstack(&(stack_t){stack, 0, 8 * PAGE}, NULL));
    MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = note, .sa_flags = SA_ONSTACK}, NULL));
    stack[8 * PAGE - 1] = 0xc3;
    run(stack + 8 * PAGE - 1, 0);
    raise(SIGUSR1);
}
