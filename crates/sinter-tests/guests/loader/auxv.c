// The initial stack, the auxiliary vector and the vDSO.
#include "case.h"
#include <dlfcn.h>
#include <elf.h>
#include <link.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/time.h>

CASE(values) {
    SHOW(getauxval(AT_PAGESZ));
    SHOW(getauxval(AT_CLKTCK));
    SHOW(getauxval(AT_PHENT));
    SHOW(getauxval(AT_FLAGS));
    SHOW(getauxval(AT_SECURE));
    // FSGSBASE is left out where no program can leave for plain Linux.
    SHOW(getauxval(AT_HWCAP2) & ~2);
    SHOW(getauxval(AT_MINSIGSTKSZ));
    CHECK(getauxval(AT_UID) == getuid() && getauxval(AT_EUID) == geteuid());
    CHECK(getauxval(AT_GID) == getgid() && getauxval(AT_EGID) == getegid());
    puts((char *)getauxval(AT_PLATFORM));
    CHECK(strcmp((char *)getauxval(AT_EXECFN), arguments[0]) == 0);
    CHECK(memcmp((void *)getauxval(AT_BASE), ELFMAG, SELFMAG) == 0);
}

HELPER(tell_random) { MUST(write(9, (void *)getauxval(AT_RANDOM), 16)); }

CASE(random_bytes_differ) {
    int ends[2];
    char other[16];
    MUST(pipe(ends));
    CHECK(reap(CHILD(dup2(ends[1], 9); exec_helper("tell_random"))) == 0);
    CHECK(read(ends[0], other, 16) == 16 && memcmp(other, (void *)getauxval(AT_RANDOM), 16) != 0);
}

// Programs that set their title overwrite these strings as one block.
CASE(strings_are_contiguous) {
    char *next = arguments[0];
    CHECK((uintptr_t)(arguments - 1) % 16 == 0 && (long)arguments[-1] == 2 && environ == arguments + 3);
    for (char **word = arguments; *word; next += strlen(*word++) + 1) CHECK(*word == next);
    for (char **word = environ; *word; next += strlen(*word++) + 1) CHECK(*word == next);
}

CASE(environment_is_unchanged) {
    for (char **word = environ; *word; word++) printf("%.*s\n", (int)strcspn(*word, "="), *word);
}

CASE(vdso_agrees_with_syscalls) {
    CHECK(memcmp((void *)getauxval(AT_SYSINFO_EHDR), ELFMAG, SELFMAG) == 0);
    void *vdso = dlopen("linux-vdso.so.1", RTLD_NOW | RTLD_NOLOAD);
    CHECK(vdso && dlsym(vdso, "__vdso_clock_gettime"));
    clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_BOOTTIME, CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID};
    for (int i = 0; i < 4000; i++) {
        struct timespec a, b;
        MUST(clock_gettime(clocks[i % 4], &a));
        MUST(syscall(SYS_clock_gettime, clocks[i % 4], &b));
        CHECK(a.tv_sec < b.tv_sec || (a.tv_sec == b.tv_sec && a.tv_nsec <= b.tv_nsec));
    }
    CHECK(labs(time(NULL) - syscall(SYS_time, NULL)) < 10 && sched_getcpu() >= 0);
}

CASE(vdso_passes_on_other_clocks) {
    struct timespec time;
    clockid_t own;
    CHECK(clock_getcpuclockid(getpid(), &own) == 0);
    SHOW(clock_gettime(own, &time));
    SHOW(clock_gettime(CLOCK_THREAD_CPUTIME_ID, BAD_POINTER));
    SHOW(clock_gettime(1000, &time));
}

CASE(libraries_load_and_unload) {
    for (int i = 0; i < 20; i++) {
        void *library = dlopen("libm.so.6", RTLD_NOW);
        CHECK(library);
        double (*root)(double) = dlsym(library, "sqrt");
        CHECK(root(81) == 9 && dlclose(library) == 0);
    }
}
