// The files of /proc/PID that can be written, and the listing of /proc.
#include "files.h"

#include <ctype.h>
#include <linux/capability.h>
#include <sys/prctl.h>

static long put(const char *path, const char *text) {
    int file = open(path, O_WRONLY | O_TRUNC);
    long written = file < 0 ? -1 : write(file, text, strlen(text));
    int error = errno;
    close(file);
    return errno = error, written;
}

static void show_file(const char *name) { printf("%s: %s", name, text_of(format("/proc/self/%s", name))); }

static void drop_capabilities(void) {
    MUST(syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, (uint32_t[6]){0}));
}

HELPER(shows_settings) { show_file("oom_score_adj"), show_file("coredump_filter"), show_file("timerslack_ns"); }

CASE(are_inherited_and_not_shared) {
    CHECK(reap(CHILD({
        SHOW(put("/proc/self/oom_score_adj", "700\n")), SHOW(put("/proc/self/coredump_filter", "0xf031"));
        SHOW(put("/proc/self/timerslack_ns", "1234")), SHOW(prctl(PR_GET_TIMERSLACK));
        CHECK(reap(CHILD(exec_helper("shows_settings"))) == 0);
    })) == 0);
    helper_shows_settings();
}

CASE(oom_adjustment) {
    drop_capabilities();
    const char *bad[] = {"1001", "-1001", "five", "1 2", "99999999999", "-1000"};
    for (size_t index = 0; index < sizeof bad / sizeof *bad; index++)
        SHOW(put("/proc/self/oom_score_adj", bad[index]));
    SHOW(put("/proc/self/oom_adj", "15")), show_file("oom_score_adj"), show_file("oom_adj");
    SHOW(put("/proc/self/oom_adj", "14")), show_file("oom_score_adj"), show_file("oom_adj");
    SHOW(put("/proc/self/oom_adj", "16"));
}

static int score_of(pid_t pid) { return atoi(text_of(format("/proc/%d/oom_score", pid))); }

HELPER(stops) { raise(SIGSTOP); }

static pid_t stopped(pid_t child) {
    CHECK(MUST(waitpid(child, NULL, WUNTRACED)) == child);
    return child;
}

static void end(pid_t child) { MUST(kill(child, SIGKILL)), reap(child); }

// The score is the host's own, by which its OOM killer chooses.
CASE(oom_killer_sees_the_adjustment) {
    if (atoi(text_of("/proc/self/oom_score_adj")) > 400) skip("this process is the OOM killer's choice already");
    pid_t forked = stopped(CHILD(raise(SIGSTOP))), plain = stopped(CHILD(exec_helper("stops")));
    pid_t volunteer = stopped(CHILD(MUST(put("/proc/self/oom_score_adj", "900")); exec_helper("stops")));
    MUST(put(format("/proc/%d/oom_score_adj", forked), "900"));
    int own = score_of(getpid());
    SHOW(score_of(forked) > own + 200), SHOW(score_of(volunteer) > own + 200), SHOW(abs(score_of(plain) - own) < 100);
    end(forked), end(plain), end(volunteer);
}

HELPER(volunteers) { MUST(put("/proc/self/oom_score_adj", "900")), raise(SIGSTOP); }

CASE(a_running_program_can_volunteer) {
    if (atoi(text_of("/proc/self/oom_score_adj")) > 400) skip("this process is the OOM killer's choice already");
    pid_t volunteer = stopped(CHILD(exec_helper("volunteers")));
    SHOW(score_of(volunteer) > score_of(getpid()) + 200);
    end(volunteer);
}

CASE(settings_of_another_user, root) {
    pid_t parent = getpid();
    CHECK(reap(CHILD({
        MUST(setuid(NOBODY));
        SHOW(put(format("/proc/%d/oom_score_adj", parent), "1000")), SHOW(put("/proc/self/oom_score_adj", "1000"));
        SHOW(put(format("/proc/%d/timerslack_ns", parent), "1"));
        MUST(prctl(PR_SET_DUMPABLE, 1));
        SHOW(put("/proc/self/oom_score_adj", "1000"));
    })) == 0);
}

HELPER(shows_login_id) { puts(text_of("/proc/self/loginuid")); }

CASE(login_id, root) {
    if (access("/proc/self/loginuid", F_OK)) skip("this Linux has no audit");
    char *session = strdup(text_of("/proc/self/sessionid"));
    CHECK(reap(CHILD({
        int file = MUST(open("/proc/self/loginuid", O_RDWR));
        SHOW(ftruncate(file, 0)), SHOW(write(file, "x", 1));
        if (SHOW(write(file, "1234", 4)) == 4) SHOW(strcmp(session, text_of("/proc/self/sessionid")) != 0);
        CHECK(reap(CHILD(exec_helper("shows_login_id"))) == 0);
        SHOW(put(format("/proc/%d/loginuid", getppid()), "1"));
        drop_capabilities();
        SHOW(put("/proc/self/loginuid", "0"));
    })) == 0);
    helper_shows_login_id();
}

CASE(every_listed_process_exists) {
    pid_t child = stopped(CHILD(raise(SIGSTOP)));
    for (int round = 0; round < 20; round++) {
        pid_t gone = CHILD();
        reap(gone);
        // Little room, so that some calls find nothing but entries that must be left out.
        _Alignas(8) char room[64];
        int proc = MUST(open("/proc", O_RDONLY)), found = 0;
        for (long length; (length = MUST(syscall(SYS_getdents64, proc, room, sizeof room)));)
            for (struct dirent64 *entry = (void *)room; (char *)entry < room + length; entry = (void *)entry + entry->d_reclen) {
                if (!isdigit(*entry->d_name)) continue;
                MUST(access(format("/proc/%s/stat", entry->d_name), F_OK));
                CHECK(atoi(entry->d_name) != gone);
                found += atoi(entry->d_name) == child || atoi(entry->d_name) == getpid();
            }
        CHECK(found == 2);
        close(proc);
    }
    end(child);
}
