// A program that crashes ends with its signal, and its neighbours go on.
#include "case.h"
#include <sys/socket.h>

HELPER(bad_store) { *(volatile int *)BAD_POINTER = 1; }
HELPER(bad_jump) { ((void (*)(void))BAD_POINTER)(); }
HELPER(bad_opcode) { __asm__ volatile("ud2"); }
HELPER(breakpoint) { __asm__ volatile("int3"); }
HELPER(privileged) { __asm__ volatile("hlt"); }
HELPER(divide) { __asm__ volatile("xor %%ecx, %%ecx; div %%ecx" : : : "rax", "rcx", "rdx"); }
HELPER(overflow) { __asm__ volatile("1: push %rax; jmp 1b"); }
HELPER(aborts) { abort(); }

CASE(peers_see_end_of_file, notices) {
    const char *crashes[] = {"bad_store", "bad_jump", "bad_opcode", "breakpoint", "privileged", "divide", "overflow", "aborts"};
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++) {
        int ends[2];
        char byte;
        MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
        pid_t child = CHILD(exec_helper(crashes[i]));
        close(ends[1]);
        CHECK(read(ends[0], &byte, 1) == 0);
        show_end(child);
    }
}

CASE(forked_child, notices) { show_end(CHILD(helper_bad_store())); }
CASE(first_program, any-status notices) { helper_bad_store(); }

static void *crash(void *unused) { return helper_bad_opcode(), unused; }
CASE(one_thread_ends_all, notices) { show_end(CHILD(start_thread(crash, NULL); pause())); }

CASE(blocked_or_ignored, notices) {
    sigset_t all;
    sigfillset(&all);
    show_end(CHILD(sigprocmask(SIG_BLOCK, &all, NULL); helper_bad_store()));
    show_end(CHILD(signal(SIGILL, SIG_IGN); helper_bad_opcode()));
}
