// Strict isolation runs root's old programs and libraries where they are. Nobody may gain by changing one.
// case: root keys outside sinter-only
#include "case.h"

enum { PAGE = 4096, RX = PROT_READ | PROT_EXEC };

// xor eax, eax; xor ecx, ecx; xor edx, edx; wrpkru; ret
static const unsigned char OPEN_ALL[] = {0x31, 0xc0, 0x31, 0xc9, 0x31, 0xd2, 0x0f, 0x01, 0xef, 0xc3};

static unsigned present_rights(void) {
    unsigned rights;
    __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
    return rights;
}

static void run(const void *code) {
    ((void (*)(void))code)();
}

// Makes a file of root's that looks like a library, and whose second page returns.
static void make_file(const char *head) {
    int file = MUST(creat("library", 0644));
    MUST(write(file, head, 4)), MUST(pwrite(file, "\xc3", 1, PAGE)), MUST(ftruncate(file, 2 * PAGE)), MUST(close(file));
    // The clock that stamps files moves once a tick.
    sleep_ms(50);
}

static const void *map_and_run(void) {
    const void *code = MUST(mmap(NULL, PAGE, RX, MAP_PRIVATE, MUST(open("library", O_RDONLY)), PAGE));
    return run(code), code;
}

// Whether the page is still the file's. A copy is an anonymous page.
static bool is_in_place(const void *code) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    uintptr_t start, end;
    bool is_there = false;
    for (char line[512]; fgets(line, sizeof line, maps);) {
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2) is_there = start <= (uintptr_t)code && (uintptr_t)code < end;
        else if (is_there && sscanf(line, "Anonymous: %lu", &start) == 1) return start == 0;
    }
    fail(__LINE__, "no such mapping");
}

static void overwrite_and_run(int file, const void *code) {
    unsigned before = present_rights();
    MUST(pwrite(file, OPEN_ALL, sizeof OPEN_ALL, PAGE));
    run(code);
    CHECK(present_rights() == before);
}

static void start_pod(const char *helper) {
    MUST(execlp("sinter", "sinter", "run", "--isolation=strict", "--", arguments[0], helper, NULL));
}

HELPER(map_twice) {
    CHECK(is_in_place(map_and_run()) && is_in_place(map_and_run()));
}

CASE(an_old_library_is_not_copied) {
    make_file("\177ELF");
    start_pod("map_twice");
}

HELPER(expect_a_copy) {
    CHECK(!is_in_place(map_and_run()));
}

CASE(a_log_is_copied) {
    make_file("GET ");
    start_pod("expect_a_copy");
}

CASE(a_file_of_another_user_is_copied) {
    make_file("\177ELF");
    MUST(chown("library", 1, 1)), sleep_ms(50);
    start_pod("expect_a_copy");
}

HELPER(write_as_a_worker) {
    int file = MUST(open("library", O_WRONLY));
    MUST(setuid(65534));
    overwrite_and_run(file, map_and_run());
}

CASE(a_descriptor_from_root_gains_nothing) {
    make_file("\177ELF");
    start_pod("write_as_a_worker");
}

HELPER(write_without_capabilities) {
    const void *code = map_and_run();
    CHECK(is_in_place(code));
    MUST(syscall(SYS_capset, (int[]){0x20080522, 0}, (int[6]){0}));
    run(code);
    overwrite_and_run(MUST(open("library", O_WRONLY)), code);
}

CASE(root_without_capabilities_gains_nothing) {
    make_file("\177ELF");
    start_pod("write_without_capabilities");
}

HELPER(hide_the_sequence) {
    // What the first mapping shows to be clean is not the file's own page.
    char *own = MUST(mmap(NULL, PAGE, RX, MAP_PRIVATE, MUST(open("library", O_RDONLY)), PAGE));
    MUST(mprotect(own, PAGE, PROT_WRITE));
    memset(own, 0xc3, PAGE);
    MUST(mprotect(own, PAGE, RX));
    run(own);
    unsigned before = present_rights();
    map_and_run();
    CHECK(present_rights() == before);
}

CASE(a_private_change_vouches_for_no_other_mapping) {
    make_file("\177ELF");
    int file = MUST(open("library", O_WRONLY));
    MUST(pwrite(file, OPEN_ALL, sizeof OPEN_ALL, PAGE)), MUST(close(file)), sleep_ms(50);
    start_pod("hide_the_sequence");
}
