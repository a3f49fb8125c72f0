// Waiting for children, and what becomes of those nobody waits for.
#include "case.h"
#include <sys/file.h>
#include <sys/shm.h>
#include <sys/prctl.h>
#include <sys/resource.h>

CASE(errors) {
    siginfo_t info;
    SHOW(wait(NULL));
    SHOW(waitpid(getpid(), NULL, 0));
    pid_t child = CHILD(pause());
    SHOW(waitpid(child, NULL, WNOHANG));
    SHOW(waitpid(child, NULL, 0x100));
    SHOW(waitid(P_PID, child, &info, 0));
    SHOW(waitid(99, child, &info, WEXITED));
    kill(child, SIGKILL);
    SHOW(waitpid(child, BAD_POINTER, 0));
    SHOW(waitpid(child, NULL, 0));
}

CASE(status_is_eight_bits) { show_end(CHILD(_exit(0x1ff))); }

static void show_change(pid_t child, int options) {
    siginfo_t info;
    MUST(waitid(P_PID, child, &info, options));
    CHECK(info.si_pid == child && info.si_uid == getuid() && info.si_signo == SIGCHLD);
    printf("code %d, status %d\n", info.si_code, info.si_status);
}

CASE(zombies_keep_their_pid) {
    pid_t child = CHILD(_exit(4));
    show_change(child, WEXITED | WNOWAIT);
    SHOW(kill(child, 0));
    show_change(child, WEXITED);
    SHOW(kill(child, 0));
}

CASE(stop_and_continue) {
    int status;
    pid_t child = CHILD(for (;;) continue);
    kill(child, SIGSTOP);
    show_change(child, WSTOPPED | WNOWAIT);
    CHECK(waitpid(child, &status, WUNTRACED) == child);
    SHOW(status);
    SHOW(waitpid(child, &status, WUNTRACED | WNOHANG));
    kill(child, SIGCONT);
    show_change(child, WCONTINUED);
    kill(child, SIGSTOP);
    show_change(child, WSTOPPED);
    kill(child, SIGKILL);
    show_change(child, WEXITED);
}

CASE(ignored_children_vanish) {
    signal(SIGCHLD, SIG_IGN);
    CHILD(sleep_ms(5));
    SHOW(wait(NULL));
}

CASE(child_signal) {
    sigset_t set;
    siginfo_t info;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    sigprocmask(SIG_BLOCK, &set, NULL);
    pid_t child = CHILD(_exit(9));
    CHECK(sigwaitinfo(&set, &info) == SIGCHLD && info.si_pid == child && info.si_code == CLD_EXITED && info.si_status == 9);
    CHECK(waitpid(child, NULL, WNOHANG) == child);
}

CASE(subreaper_adopts_orphans) {
    int status;
    pid_t top = getpid();
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    show_end(CHILD(CHILD(while (getppid() != top) sleep_ms(1); _exit(8))));
    MUST(wait(&status));
    SHOW(WEXITSTATUS(status));
}

CASE(parent_death_signal) {
    int ends[2], status;
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    MUST(pipe(ends));
    show_end(CHILD({
        CHILD(MUST(prctl(PR_SET_PDEATHSIG, SIGUSR1)); MUST(write(ends[1], "", 1)); pause());
        MUST(read(ends[0], &status, 1));
    }));
    MUST(wait(&status));
    SHOW(status);
}

static void *reap_other(void *child) { return show_end((long)child), NULL; }
CASE(from_another_thread) { join_thread(start_thread(reap_other, (void *)(long)CHILD(_exit(2)))); }

static long used_ms(struct rusage usage) {
    return (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000 + (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1000;
}

CASE(usage_of_children) {
    struct rusage one, all;
    MUST(wait4(CHILD(while (clock() < CLOCKS_PER_SEC / 20) continue), NULL, 0, &one));
    MUST(getrusage(RUSAGE_CHILDREN, &all));
    CHECK(used_ms(one) >= 40 && used_ms(all) >= 40);
}

HELPER(nothing) {}

CASE(a_reaped_child_has_nothing_mapped) {
    int segment = MUST(shmget(IPC_PRIVATE, 4096, 0600));
    for (int round = 0; round < 40; round++) {
        CHECK(reap(CHILD({
            int file = MUST(open("locked", O_RDWR | O_CREAT | O_CLOEXEC, 0600));
            MUST(flock(file, LOCK_EX)), MUST(shmat(segment, NULL, 0));
            MUST(mmap(NULL, 4096, PROT_READ, round % 2 ? MAP_SHARED : MAP_PRIVATE, file, 0));
            if (round % 4 > 1) exec_helper("nothing");
        })) == 0);
        struct shmid_ds status;
        MUST(shmctl(segment, IPC_STAT, &status));
        int file = MUST(open("locked", O_RDWR));
        CHECK(status.shm_nattch == 0 && flock(file, LOCK_EX | LOCK_NB) == 0);
        close(file);
    }
}
