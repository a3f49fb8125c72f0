// What every kind of executable must find when it starts.
#include "case.h"
#include <elf.h>
#include <sys/auxv.h>

extern const Elf64_Ehdr __ehdr_start;
extern void _start(void);

static int initialised = 42;
static char zeroed[3 * 4096 + 17];
static __thread int own = 7;

static void *read_own(void *unused) {
    (void)unused;
    return (void *)(long)own;
}

static void check_start(void) {
    SHOW(__ehdr_start.e_type);
    SHOW(getauxval(AT_BASE) != 0);
    CHECK(getauxval(AT_ENTRY) == (uintptr_t)_start);
    CHECK(getauxval(AT_PHDR) == (uintptr_t)&__ehdr_start + __ehdr_start.e_phoff);
    CHECK(getauxval(AT_PHNUM) == __ehdr_start.e_phnum);
    CHECK(++*(volatile int *)&initialised == 43);
    for (size_t i = 0; i < sizeof zeroed; i++) CHECK(((volatile char *)zeroed)[i] == 0);
    own = 8;
    CHECK(join_thread(start_thread(read_own, NULL)) == (void *)7);
    CHECK(now_ms() > 0);
}

HELPER(second) { check_start(); }

// A second copy runs while the first still holds its addresses.
static void check_two_copies(void) {
    check_start();
    CHECK(reap(CHILD(exec_helper("second"))) == 0);
}
