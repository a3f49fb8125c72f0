// What a C file of cases needs. The program runs the case that its first argument names.
// Print only what must be the same on every run: no pids, addresses or times.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// CASE(name, traits...) { body } at the start of a line is a test. docs/testing.md lists the traits.
#define CASE(name, ...) ENTRY(#name, case_##name)
// HELPER(name) { body } is not a test, but a case can start it with exec_helper("name").
#define HELPER(name) ENTRY(#name, helper_##name)

// Ends the case as failed unless the condition holds.
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
// The call's result; ends the case as failed if that is -1.
#define MUST(call) ({ __auto_type result_ = (call); if ((long)result_ == -1) fail(__LINE__, #call); result_; })
// Ends the case as failed unless the call returns -1 with this errno.
#define FAILS(call, error) ((long)(call) == -1 && errno == (error) ? (void)0 : fail(__LINE__, #call " gives " #error))
// Prints the expression and its value, or the name of errno if that is -1. Gives the value.
#define SHOW(expression) show(#expression, (errno = 0, (long)(expression)))
// Runs the statements in a forked child, which then exits with 0. Gives the child's pid.
#define CHILD(...) ({ pid_t child_ = MUST(fork()); if (child_ == 0) { __VA_ARGS__; _exit(0); } child_; })
// An address at which nothing is mapped, hidden from the compiler's warnings.
#define BAD_POINTER ({ void *volatile pointer_ = (void *)8; pointer_; })

#define ENTRY(text, function)                                                          \
    static void function(void);                                                        \
    __attribute__((constructor)) static void register_##function(void) {               \
        static struct entry entry = {text, function, NULL};                            \
        entry.next = entries;                                                          \
        entries = &entry;                                                              \
    }                                                                                  \
    static void function(void)

static struct entry {
    const char *name;
    void (*run)(void);
    struct entry *next;
} *entries;

// The program's arguments: its path, the name of the case or helper, and any more.
static char **arguments;

static inline const char *errno_name(int error) {
#ifdef __GLIBC__
    if (strerrorname_np(error)) return strerrorname_np(error);
#endif
    return strerror(error);
}

__attribute__((noreturn)) static inline void fail(int line, const char *what) {
    fprintf(stderr, "line %d: failed: %s (errno is %s)\n", line, what, errno_name(errno));
    _exit(1);
}

// Skips the case, because this machine lacks something.
__attribute__((noreturn)) static inline void skip(const char *reason) {
    puts(reason);
    _exit(77);
}

// Skips the case on a kernel older than the one whose behaviour Sinter follows.
static inline void needs_linux(int major, int minor) {
    struct utsname system;
    int own_major, own_minor;
    CHECK(uname(&system) == 0 && sscanf(system.release, "%d.%d", &own_major, &own_minor) == 2);
    if (own_major < major || (own_major == major && own_minor < minor)) skip("this Linux is too old to be the oracle");
}

static inline long show(const char *text, long value) {
    int error = errno;
    if (value == -1 && error) printf("%s: %s\n", text, errno_name(error));
    else printf("%s: %ld\n", text, value);
    errno = error;
    return value;
}

// Waits for a child and gives its wait status.
static inline int reap(pid_t child) {
    int status;
    while (waitpid(child, &status, 0) != child) CHECK(errno == EINTR);
    return status;
}

// Waits for a child and prints how it ended.
static inline void show_end(pid_t child) {
    int status = reap(child);
    if (WIFSIGNALED(status)) printf("child killed by signal %d\n", WTERMSIG(status));
    else printf("child exited with %d\n", WEXITSTATUS(status));
}

static inline pthread_t start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    CHECK((errno = pthread_create(&thread, NULL, run, argument)) == 0);
    return thread;
}

static inline void *join_thread(pthread_t thread) {
    void *result;
    CHECK((errno = pthread_join(thread, &result)) == 0);
    return result;
}

// Replaces this program with one of its helpers. Under Sinter, a child that does so is fused with its parent.
__attribute__((noreturn)) static inline void exec_helper(const char *name) {
    execl(arguments[0], arguments[0], name, NULL);
    fail(__LINE__, "exec");
}

static inline void sleep_ms(long milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    while (nanosleep(&left, &left)) CHECK(errno == EINTR);
}

static inline long now_us(void) {
    struct timespec now;
    MUST(clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline long now_ms(void) { return now_us() / 1000; }

int main(int count, char **words) {
    arguments = words;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (struct entry *entry = entries; entry && count > 1; entry = entry->next)
        if (strcmp(entry->name, words[1]) == 0) return entry->run(), 0;
    fputs("name one of:\n", stderr);
    for (struct entry *entry = entries; entry; entry = entry->next) fprintf(stderr, "  %s\n", entry->name);
    return 2;
}
