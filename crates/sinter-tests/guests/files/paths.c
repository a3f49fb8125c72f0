// Paths, directories and metadata.
#include "files.h"

#include <linux/openat2.h>
#include <sys/inotify.h>
#include <sys/statfs.h>
#include <sys/time.h>
#include <sys/socket.h>
#include <sys/xattr.h>

CASE(entries) {
    SHOW(mkdir("d", 0777)), SHOW(mkdir("d/", 0777)), SHOW(mkdir("/tmp/work/d/1//", 0700)), SHOW(mkdir("/", 0)), SHOW(mkdir("", 0));
    make_file("d/1/f", "x");
    SHOW(symlink("d/1", "s")), SHOW(link("s/f", "d/hard")), SHOW(link("s", "d/s")), SHOW(mknod("d/p", S_IFIFO | 0666, 0));
    SHOW(rename("s/f", "d/1/../g")), SHOW(renameat2(AT_FDCWD, "d/g", AT_FDCWD, "d/p", RENAME_NOREPLACE));
    show_entries("d");
    SHOW(unlink("d/g/")), SHOW(unlink("d/1")), SHOW(rmdir("d")), SHOW(rmdir("d/1/.")), SHOW(rmdir("s/")), SHOW(unlink("d/g/x"));
    SHOW(mode_of("d")), SHOW(mode_of("s")), SHOW(mode_of("s/")), SHOW(mode_of("d/p")), SHOW(mode_of("d/s/")), SHOW(mode_of("d/2"));
    SHOW(unlink(BAD_POINTER)), SHOW(unlinkat(99, "x", 0)), SHOW(unlinkat(99, "/tmp/work/d/g", 0)), SHOW(unlinkat(0, "x", 0));
    printf("%s %s %s\n", link_of("d/hard"), link_of("none"), link_of("s"));
    int nameless = MUST(open(".", O_TMPFILE | O_WRONLY, 0600));
    SHOW(linkat(AT_FDCWD, format("/proc/self/fd/%d", nameless), AT_FDCWD, "named", AT_SYMLINK_FOLLOW)), SHOW(mode_of("named"));
}

// A number in a path, with a link and a second mount, is what makes the monitor walk it.
CASE(walked) {
    MUST(mkdir("1", 0777)), MUST(symlink("/tmp/work/1", "s")), MUST(symlink("../s/loop", "1/loop")), MUST(symlink("new", "1/2"));
    SHOW(opens("/tmp/work/s/3", O_RDONLY)), SHOW(opens("/tmp/work/s/loop", O_RDONLY)), SHOW(opens("/tmp/work/s/2", O_NOFOLLOW));
    SHOW(opens("/proc/self/cwd/s/2", O_CREAT | O_EXCL)), SHOW(opens("/proc/self/cwd/s/2", O_CREAT)), SHOW(mode_of("1/new"));
    SHOW(opens("/proc/self/cwd/s/2/", O_RDONLY)), SHOW(opens("/proc/self/cwd/s/4/", O_CREAT)), SHOW(opens("/proc/self/cwd/s/2/.", 0));
    SHOW(opens("/proc/self/cwd/s", O_WRONLY)), SHOW(opens("/proc/self/cwd/s/2", O_DIRECTORY)), SHOW(opens("/proc/self/cwd/s/..", 0));
    SHOW(opens("/proc/self/root/../../tmp/work/1/new", O_WRONLY | O_TRUNC)), SHOW(mkdir("/proc/self/cwd/s/5", 0700));
    show_entries("/proc/thread-self/../../cwd/1");
}

static int open_how(int directory, const char *path, uint64_t resolve) {
    int file = syscall(SYS_openat2, directory, path, &(struct open_how){.resolve = resolve}, sizeof(struct open_how));
    return file < 0 ? -1 : close(file);
}

CASE(resolve_flags) {
    MUST(mkdir("d", 0777)), MUST(symlink("/f", "d/absolute")), MUST(symlink("../d/f", "d/up"));
    make_file("d/f", "x");
    int inside = MUST(open("d", O_PATH)), proc = MUST(open("/proc", O_PATH));
    SHOW(open_how(inside, "absolute", RESOLVE_IN_ROOT)), SHOW(open_how(inside, "/../f", RESOLVE_IN_ROOT));
    SHOW(open_how(inside, "absolute", RESOLVE_BENEATH)), SHOW(open_how(inside, "up", RESOLVE_BENEATH));
    SHOW(open_how(inside, "up", RESOLVE_NO_SYMLINKS)), SHOW(open_how(inside, "/proc", RESOLVE_NO_XDEV));
    SHOW(open_how(proc, "self/status", RESOLVE_BENEATH)), SHOW(open_how(proc, "self/../..", RESOLVE_BENEATH));
    SHOW(open_how(proc, "self/cwd", RESOLVE_NO_MAGICLINKS)), SHOW(open_how(proc, "self/cwd", RESOLVE_IN_ROOT));
    SHOW(open_how(proc, "/../self/stat", RESOLVE_IN_ROOT)), SHOW(open_how(inside, "f", 1 << 20));
    SHOW(syscall(SYS_openat2, inside, "f", &(struct open_how){0}, 8));
}

static void show_directory(void) {
    char path[PATH_MAX];
    puts(getcwd(path, sizeof path) ? path : errno_name(errno));
}

HELPER(elsewhere) {
    MUST(chdir("d"));
    umask(077);
    make_file("f", "");
    show_directory();
}

CASE(working_directory) {
    umask(022);
    MUST(mkdir("d", 0777)), MUST(mkdir("gone", 0777));
    show_end(CHILD(exec_helper("elsewhere")));
    int file = make_file("f", ""), top = MUST(open(".", O_RDONLY));
    SHOW(mode_of("f")), SHOW(mode_of("d/f")), SHOW(umask(0)), SHOW(chdir("f")), SHOW(fchdir(file)), SHOW(fchdir(AT_FDCWD));
    SHOW(syscall(SYS_getcwd, (char[4]){0}, 4)), SHOW(chdir("gone")), SHOW(rmdir("../gone"));
    show_directory();
    SHOW(fchdir(top)), SHOW(chdir("/proc/self/fd")), SHOW(strcmp(link_of("/proc/self/cwd"), format("/proc/%d/fd", getpid())));
    puts(link_of("3"));
    SHOW(chdir("../..")), SHOW(atoi(link_of("self")) == getpid());
    show_directory();
}

CASE(root_is_per_process, root) {
    MUST(mkdir("jail", 0755)), MUST(symlink("/../../inside", "jail/link"));
    make_file("jail/inside", "in");
    int ready[2], done[2];
    MUST(pipe(ready)), MUST(pipe(done));
    pid_t child = CHILD({
        SHOW(chroot("jail")), SHOW(chdir("/")), SHOW(access("/etc", F_OK)), SHOW(opens("/proc/self/status", O_RDONLY));
        printf("%s\n", text_of("link"));
        show_directory();
        MUST(write(ready[1], "x", 1)), MUST(read(done[0], &(char){0}, 1));
        SHOW(mode_of("../inside")), SHOW(setuid(NOBODY)), SHOW(chroot("/"));
    });
    MUST(read(ready[0], &(char){0}, 1));
    SHOW(access("/etc", F_OK));
    puts(link_of(format("/proc/%d/root", child)));
    MUST(write(done[1], "x", 1));
    show_end(child);
}

CASE(metadata) {
    int file = make_file("f", "abc");
    struct stat status;
    struct statx extended;
    MUST(symlink("f", "s"));
    SHOW(chmod("s", 0640)), SHOW(mode_of("f")), SHOW(fchmod(file, 0700)), SHOW(access("s", X_OK)), SHOW(access("s", 8));
    SHOW(chown("s", -1, -1)), SHOW(truncate("s", 10)), SHOW(truncate(".", 0)), SHOW(fallocate(file, 0, 0, 20)), SHOW(fdatasync(file));
    SHOW(utimes("s", (struct timeval[]){{1, 2}, {3, 4}})), SHOW(futimens(file, (struct timespec[]){{5, 6}, {0, UTIME_OMIT}}));
    SHOW(utimensat(AT_FDCWD, "s", (struct timespec[]){{7, 0}, {8, 0}}, AT_SYMLINK_NOFOLLOW));
    SHOW(stat("s", &status)), SHOW(status.st_size), SHOW(status.st_atim.tv_nsec), SHOW(status.st_mtim.tv_nsec);
    SHOW(statx(AT_FDCWD, "s", AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, &extended)), SHOW(extended.stx_mtime.tv_sec);
    SHOW(statx(AT_FDCWD, "s", 0, STATX_BASIC_STATS, &extended)), SHOW(extended.stx_size), SHOW(stat("f", BAD_POINTER));
    int ends[2];
    struct statfs system;
    MUST(pipe(ends));
    SHOW(statx(ends[0], "", AT_EMPTY_PATH, STATX_MODE, &extended)), SHOW(extended.stx_mode);
    SHOW(fstatfs(ends[0], &system)), SHOW(system.f_type), SHOW(statfs("/proc/self/fd", &system)), SHOW(system.f_type);
    SHOW(fchmod(ends[0], 0644)), SHOW(fchown(ends[0], -1, -1)), SHOW(fstat(ends[1], &status)), SHOW(status.st_mode);
}

CASE(attributes) {
    int file = make_file("f", "");
    char value[16] = "";
    if (setxattr("f", "user.a", "one", 3, 0)) skip("the file system has no user attributes");
    MUST(symlink("f", "s"));
    SHOW(getxattr("s", "user.a", NULL, 0)), SHOW(fgetxattr(file, "user.a", value, sizeof value)), SHOW(strcmp(value, "one"));
    SHOW(lgetxattr("s", "user.a", value, sizeof value)), SHOW(getxattr("f", "user.a", value, 1));
    SHOW(fsetxattr(file, "user.a", "", 0, XATTR_CREATE)), SHOW(listxattr("s", value, sizeof value));
    SHOW(removexattr("s", "user.a")), SHOW(fremovexattr(file, "user.a"));
}

CASE(watches_and_memory_files) {
    int inotify = MUST(inotify_init()), watch = SHOW(inotify_add_watch(inotify, "/proc/self/cwd", IN_CREATE));
    pid_t child = CHILD(sleep_ms(20); make_file("new", ""));
    struct { struct inotify_event head; char name[64]; } event;
    SHOW(read(inotify, &event, sizeof event)), SHOW(event.head.mask), SHOW(strcmp(event.name, "new"));
    SHOW(inotify_rm_watch(inotify, watch)), SHOW(inotify_rm_watch(inotify, watch)), SHOW(reap(child));
    int memory = MUST(memfd_create("m", MFD_ALLOW_SEALING));
    SHOW(write(memory, "abc", 3)), SHOW(fcntl(memory, F_ADD_SEALS, F_SEAL_GROW)), SHOW(write(memory, "d", 1));
    SHOW(fcntl(memory, F_GET_SEALS)), SHOW(fcntl(memory, F_GETFL));
    printf("%s %s\n", link_of(format("/dev/fd/%d", memory)), text_of(format("/dev/fd/%d", memory)));
}

CASE(attributes_of_pipes_and_sockets) {
    int ends[2];
    char value[64] = {0};
    MUST(pipe(ends));
    SHOW(fgetxattr(ends[0], "user.a", value, sizeof value)), SHOW(fgetxattr(ends[0], "trusted.a", value, sizeof value));
    SHOW(fsetxattr(ends[0], "user.a", "", 0, 0)), SHOW(fremovexattr(ends[0], "user.a")), SHOW(flistxattr(ends[0], NULL, 0));
    int unconnected = MUST(socket(AF_INET, SOCK_STREAM, 0));
    SHOW(fgetxattr(unconnected, "system.sockprotoname", value, sizeof value)), puts(value);
    SHOW(fgetxattr(unconnected, "user.a", value, sizeof value));
}

// In mid-path these links name the caller's own directories, and never one that only another process has open.
CASE(stat_through_a_link_into_proc) {
    struct stat status;
    struct statx extended;
    int ready[2];
    MUST(mkdir("theirs", 0700)), close(make_file("theirs/file", "")), MUST(symlink("file", "theirs/link")), MUST(pipe(ready));
    pid_t child = CHILD(MUST(open("theirs", O_RDONLY)), MUST(write(ready[1], "x", 1)), pause());
    MUST(read(ready[0], &(char){0}, 1));
    for (int number = 0; number < 100; number++) {
        MUST(symlink(format("/proc/self/fd/%d", number), "via"));
        CHECK(stat("via/file", &status) == -1 && statx(AT_FDCWD, "via/file", 0, STATX_INO, &extended) == -1);
        CHECK(lstat("via/", &status) == -1 && readlink("via/link", (char[8]){0}, 8) == -1);
        MUST(unlink("via"));
    }
    kill(child, SIGKILL), reap(child);
    MUST(symlink("/proc/self/cwd", "here"));
    SHOW(stat("here/theirs/file", &status)), puts(link_of("here/theirs/link"));
}
