// Users, groups and capabilities.
// case: root
#include "files.h"

#include <grp.h>
#include <linux/capability.h>
#include <linux/securebits.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>

static void show_identity(void) {
    const char *keys[] = {"Uid", "Gid", "Groups", "CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"};
    for (size_t index = 0; index < sizeof keys / sizeof *keys; index++) show_line("/proc/thread-self/status", keys[index]);
}

static int set_capabilities(uint32_t effective, uint32_t permitted, uint32_t inheritable) {
    struct __user_cap_data_struct sets[2] = {{effective, permitted, inheritable}};
    return syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, sets);
}

HELPER(identity) {
    show_identity();
}

CASE(ids) {
    gid_t groups[4];
    SHOW(setgroups(2, (gid_t[]){9, 7})), SHOW(getgroups(1, groups)), SHOW(getgroups(4, groups)), SHOW(groups[0]);
    SHOW(setresgid(1, 2, 3)), SHOW(setresuid(4, 5, 0)), SHOW(setgroups(0, NULL)), SHOW(setgid(4)), SHOW(setgid(3));
    show_identity();
    SHOW(seteuid(0)), SHOW(setfsuid(8)), SHOW(setfsuid(-1)), SHOW(prctl(PR_GET_DUMPABLE));
    show_identity();
    SHOW(setreuid(-1, 6)), SHOW(setuid(0)), SHOW(setreuid(6, 4)), SHOW(setuid(-1)), SHOW(setfsgid(77)), SHOW(setfsgid(-1));
    show_identity();
}

CASE(decide_file_access) {
    MUST(chmod(".", 0777)), MUST(fchmod(make_file("secret", ""), 0600));
    MUST(fchown(make_file("ours", ""), 0, 7)), MUST(chmod("ours", 0640));
    int turn[2], back[2];
    MUST(pipe(turn)), MUST(pipe(back));
    pid_t child = CHILD({
        MUST(setgroups(1, (gid_t[]){7})), MUST(setgid(NOBODY)), MUST(setuid(NOBODY));
        for (int round = 0; round < 3; round++) {
            SHOW(opens("secret", O_RDONLY)), SHOW(opens("ours", O_RDONLY)), SHOW(chmod("ours", 0)), SHOW(opens("new", O_CREAT));
            MUST(write(back[1], "x", 1)), MUST(read(turn[0], &(char){0}, 1));
        }
        SHOW(kill(getppid(), 0)), SHOW(opens(format("/proc/%d/environ", getppid()), O_RDONLY));
        puts(link_of(format("/proc/%d/cwd", getppid())));
    });
    for (int round = 0; round < 3; round++) {
        MUST(read(back[0], &(char){0}, 1));
        SHOW(opens("secret", O_RDONLY));
        MUST(write(turn[1], "x", 1));
    }
    show_end(child);
    struct stat status;
    SHOW(stat("new", &status)), SHOW(status.st_uid), SHOW(status.st_gid);
    SHOW(setresuid(NOBODY, 0, 0)), SHOW(access("secret", R_OK)), SHOW(eaccess("secret", R_OK)), SHOW(opens("secret", O_RDONLY));
}

static void *become_nobody(void *unused) {
    SHOW(syscall(SYS_setresuid, -1, NOBODY, -1)), SHOW(opens("secret", O_RDONLY));
    return unused;
}

CASE(belong_to_a_thread) {
    MUST(fchmod(make_file("secret", ""), 0600));
    join_thread(start_thread(become_nobody, NULL));
    SHOW(geteuid()), SHOW(opens("secret", O_RDONLY));
}

CASE(capabilities_through_exec) {
    const uint32_t kept = 1 << CAP_DAC_OVERRIDE | 1 << CAP_KILL;
    MUST(fchmod(make_file("secret", ""), 0600)), MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    SHOW(prctl(PR_CAPBSET_DROP, CAP_MKNOD)), SHOW(prctl(PR_CAPBSET_READ, CAP_MKNOD)), SHOW(prctl(PR_CAPBSET_READ, 99));
    show_end(CHILD(exec_helper("identity")));
    show_end(CHILD(SHOW(prctl(PR_SET_SECUREBITS, SECBIT_KEEP_CAPS_LOCKED)), SHOW(prctl(PR_SET_KEEPCAPS, 1))));
    SHOW(prctl(PR_SET_KEEPCAPS, 1)), SHOW(setuid(NOBODY)), SHOW(opens("secret", O_RDONLY));
    SHOW(set_capabilities(kept, kept, kept)), SHOW(opens("secret", O_RDONLY)), SHOW(set_capabilities(0, ~0u, 0));
    SHOW(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_DAC_OVERRIDE, 0, 0));
    SHOW(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_CHOWN, 0, 0));
    exec_helper("identity");
}
