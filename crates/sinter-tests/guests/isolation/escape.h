// Makes syscalls that the monitor does not see, as hostile code can at every level but `strict`.
#pragma once

#include <cpuid.h>
#include <setjmp.h>

#include "case.h"

static sigjmp_buf escape_again;

static inline void on_lost_rights(int signal) {
    siglongjmp(escape_again, signal);
}

// Lifts its keys, turns the dispatch off, and makes the call. Gives what the kernel returned.
//
// A tick at any point puts the keys and the dispatch's selector back. Then the store faults or finds the selector set,
// and the call is made again.
static __attribute__((noinline, unused)) long escape(long number, const long *words) {
    unsigned unused, features = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &features, &unused);
    volatile bool has_keys = features & bit_OSPKE;
    signal(SIGSEGV, on_lost_rights);
    for (volatile int attempt = 0; attempt < 1000; attempt++) {
        if (sigsetjmp(escape_again, true)) continue;
        if (has_keys) __asm__ volatile("wrpkru" : : "a"(0), "c"(0), "d"(0));
        long result = number;
        char selector = 1;
        register long fourth __asm__("r10") = words[3], fifth __asm__("r8") = words[4], sixth __asm__("r9") = words[5];
        __asm__ volatile("movb $0, %%gs:8; syscall; xchgb %1, %%gs:8"
                         : "+a"(result), "+b"(selector)
                         : "D"(words[0]), "S"(words[1]), "d"(words[2]), "r"(fourth), "r"(fifth), "r"(sixth)
                         : "rcx", "r11", "memory");
        if (selector == 0) return result;
    }
    fail(__LINE__, "an escape without a tick");
}

#define ESCAPE(number, ...) escape(number, (const long[6]){__VA_ARGS__})
