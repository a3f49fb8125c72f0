// A server that forks before it has accepted anything. Sinter moves the parent, and neither process may notice.
#include "../faults/traffic.h"

#include <sys/time.h>

enum { PORT = 7102, PAGE = 4096 };

static char *page_of(const char *text, int flags) {
    return strcpy(MUST(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0)), text);
}

static void echo_once(int listener) {
    int peer = MUST(accept(listener, NULL, NULL));
    hear(peer), tell(peer);
}

static void ask(void) {
    int peer = connect_to(PORT);
    tell(peer), hear(peer);
}

CASE(each_has_its_own_memory, bypass) {
    int listener = listen_on(PORT);
    char *own = page_of("before", MAP_PRIVATE), *shared = page_of("before", MAP_SHARED);
    char *left_out = page_of("parent's", MAP_PRIVATE);
    MUST(madvise(left_out, PAGE, MADV_DONTFORK));
    pid_t worker = CHILD({
        strcpy(own, "child's"), strcpy(shared, "child's");
        FAILS(msync(left_out, PAGE, MS_ASYNC), ENOMEM);
        echo_once(listener);
    });
    ask(), show_end(worker);
    printf("%s, %s, %s\n", own, shared, left_out);
    // The first child has gone, with the addresses that the parent once had.
    worker = CHILD(CHECK(strcmp(own, "before") == 0); echo_once(listener));
    ask(), show_end(worker);
}

CASE(ids_are_stored_on_the_right_side) {
    listen_on(PORT);
    static pid_t for_parent, for_child;
    pid_t child = MUST(syscall(SYS_clone, SIGCHLD | CLONE_PARENT_SETTID | CLONE_CHILD_SETTID, 0, &for_parent, &for_child, 0));
    if (child == 0) _exit(for_parent == 0 && for_child == getpid() ? 0 : 1);
    show_end(child);
    CHECK(for_parent == child && for_child == 0);
}

CASE(only_the_childs_pages_are_wiped) {
    listen_on(PORT);
    char *page = page_of("parent's", MAP_PRIVATE);
    MUST(madvise(page, PAGE, MADV_WIPEONFORK));
    show_end(CHILD(CHECK(page[0] == 0)));
    puts(page);
}

// Locked pages cannot be discarded.
static void check_locks(char *page) {
    listen_on(PORT);
    show_end(CHILD(MUST(madvise(page, PAGE, MADV_DONTNEED))));
    FAILS(madvise(page, PAGE, MADV_DONTNEED), EINVAL);
}

CASE(the_parent_keeps_its_locks) {
    char *page = page_of("", MAP_PRIVATE);
    MUST(mlock(page, PAGE));
    check_locks(page);
}

CASE(the_parent_keeps_its_locked_mappings) { check_locks(page_of("", MAP_PRIVATE | MAP_LOCKED)); }

CASE(the_parent_keeps_its_timers) {
    sigset_t alarm;
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM);
    MUST(sigprocmask(SIG_BLOCK, &alarm, NULL));
    listen_on(PORT);
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
    pid_t worker = CHILD(pause());
    for (int round = 0; round < 3; round++) SHOW(sigwaitinfo(&alarm, NULL));
    MUST(kill(worker, SIGKILL));
    show_end(worker);
}

HELPER(client) { ask(); }

CASE(the_child_calls_exec, bypass) {
    int listener = listen_on(PORT);
    pid_t client = CHILD(exec_helper("client"));
    echo_once(listener), show_end(client);
}

static void *echo_in_thread(void *listener) {
    echo_once(*(int *)listener);
    return listener;
}

CASE(threads_before_and_after, bypass) {
    int listener = listen_on(PORT);
    for (int round = 0; round < 2; round++) {
        pthread_t thread = start_thread(echo_in_thread, &listener);
        show_end(CHILD(ask()));
        join_thread(thread);
        show_end(CHILD(_exit(3)));
    }
}

// Forks as a server of the kind that the next argument names, and stays with its child until it is killed.
HELPER(server) {
    int listener = listen_on(strcmp(arguments[2], "any-port") == 0 ? 0 : PORT);
    if (strcmp(arguments[2], "accepting") == 0) connect_to(PORT), MUST(accept(listener, NULL, NULL));
    if (strcmp(arguments[2], "daemon") == 0 && CHILD(printf("%d\n", CHILD(pause())); fflush(stdout); pause())) pause();
    printf("%d\n", CHILD(pause()));
    fflush(stdout), pause();
}
