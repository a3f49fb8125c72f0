// A GS base that a program sets by an instruction, which nothing traps.
// case: cflag=-mfsgsbase
#include "case.h"

#include <asm/prctl.h>
#include <immintrin.h>
#include <sys/auxv.h>

static long words[64] = {42};

static void need_instruction(void) { CHECK(getauxval(AT_HWCAP2) & 2); }

static void check_base(void *base) {
    void *told;
    MUST(syscall(SYS_arch_prctl, ARCH_GET_GS, &told)), CHECK(told == base && _readgsbase_u64() == (uintptr_t)base);
}

static void warm_up(void) {
    for (int round = 0; round < 100; round++) getppid();
}

CASE(lasts_through_calls) {
    need_instruction();
    void *bases[] = {words, (void *)4096, (void *)0x123456789ab};
    for (int index = 0; index < 3; index++) {
        show_end(CHILD(_writegsbase_u64((uintptr_t)bases[index]), check_base(bases[index])));
        // These two reach the monitor without a trap.
        show_end(CHILD(warm_up(), _writegsbase_u64((uintptr_t)bases[index]), CHECK(getppid() > 0), check_base(bases[index])));
        show_end(CHILD(_writegsbase_u64((uintptr_t)bases[index]), CHECK(clock() >= 0), check_base(bases[index])));
    }
    show_end(CHILD(warm_up(), _writegsbase_u64(0), CHECK(getppid() > 0)));
    for (int index = 1; index < 64; index++) CHECK(words[index] == 0);
}

static volatile int is_told;

static void tell(int signal) {
    check_base(words), is_told = 1;
    if (signal == SIGSEGV) _exit(3);
}

CASE(lasts_through_signals) {
    need_instruction();
    signal(SIGALRM, tell), signal(SIGSEGV, tell);
    show_end(CHILD(_writegsbase_u64((uintptr_t)words), *(volatile int *)BAD_POINTER = 1));
    ualarm(20000, 0), _writegsbase_u64((uintptr_t)words);
    while (!is_told) CHECK(_readgsbase_u64() == (uintptr_t)words);
}

static void *keep(void *base) {
    _writegsbase_u64((uintptr_t)base);
    for (long round = 0; round < 3000000; round++) CHECK(_readgsbase_u64() == (uintptr_t)base);
    return sched_yield(), check_base(base), NULL;
}

CASE(each_thread_has_its_own) {
    need_instruction();
    pthread_t threads[4];
    for (int index = 0; index < 4; index++) threads[index] = start_thread(keep, words + index);
    for (int index = 0; index < 4; index++) join_thread(threads[index]);
    _writegsbase_u64((uintptr_t)words), show_end(CHILD(check_base(words)));
}

CASE(a_process_that_cannot_leave_ends, sinter-only, notices, option=--isolation=none) {
    CHECK(!(getauxval(AT_HWCAP2) & 2));
    int status = reap(CHILD(warm_up(), _writegsbase_u64((uintptr_t)words), getppid()));
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGILL);
}

static void illegal(int signal) { _exit(signal == SIGILL && _readgsbase_u64() != (uintptr_t)words ? 3 : 1); }

CASE(strict_isolation_never_runs_the_instruction, keys, sinter-only, notices, option=--isolation=strict) {
    CHECK(!(getauxval(AT_HWCAP2) & 2));
    CHECK(reap(CHILD(signal(SIGILL, illegal), _writegsbase_u64((uintptr_t)words))) == 3 << 8);
}
