// What code can ask of the kernel once it has taken over a monitor or a stand-in. None of this needs protection keys.
// case: outside sinter-only
#include "../calls/sinter_calls.h"
#include "escape.h"

#include <asm/prctl.h>
#include <dirent.h>
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/user.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CALL(...) {#__VA_ARGS__, {__VA_ARGS__}}

// Each does nothing on Linux, and fails there with another errno than EPERM if it fails at all.
struct call { const char *text; long words[7]; };

static const struct call unlisted[] = {
    CALL(SYS_personality, 0xffffffff), CALL(SYS_execve, 0), CALL(SYS_ptrace, PTRACE_CONT, -1), CALL(SYS_unshare, 0),
    CALL(SYS_clone3, 0), CALL(SYS_seccomp, -1), CALL(SYS_process_vm_readv, 0),
    CALL(SYS_clone, CLONE_NEWUSER | CLONE_FS), CALL(SYS_prctl, PR_GET_TSC, 0), CALL(SYS_arch_prctl, ARCH_GET_CPUID),
    CALL(SYS_ioctl, -1, TIOCSETD), CALL(SYS_ioctl, -1, (long)TCGETS << 32 | TIOCSETD), CALL(SYS_fcntl, -1, F_NOTIFY),
    CALL(SYS_setns, -1, CLONE_NEWUSER), CALL(SYS_setns, -1, 0),
    CALL(SYS_setsockopt, -1, SOL_RDS), CALL(SYS_getsockopt, -1, SOL_XDP),
    // The firewall's tables.
    CALL(SYS_setsockopt, -1, SOL_IP, 64), CALL(SYS_setsockopt, -1, SOL_IPV6, 64), CALL(SYS_getsockopt, -1, SOL_IP, 65),
};

static const struct call monitor_only[] = {
    CALL(SYS_socket, -1), CALL(SYS_bind, -1), CALL(SYS_mkdirat, -1, 0), CALL(SYS_ioctl, -1, TCGETS),
    CALL(SYS_setsockopt, -1, SOL_IP, IP_TTL), CALL(SYS_fcntl, -1, F_GETFL),
};

static const struct call common[] = {CALL(SYS_getpid), CALL(SYS_ioctl, -1, TIOCSWINSZ)};

typedef long caller(long number, const long *words);

static void expect(caller *make, const struct call *calls, size_t count, bool is_stopped) {
    for (const struct call *call = calls; call < calls + count; call++) {
        long result = make(call->words[0], call->words + 1);
        if ((result == -EPERM) != is_stopped) fprintf(stderr, "%s gives %ld\n", call->text, result), _exit(1);
    }
}

#define STOPS(make, calls) expect(make, calls, COUNT(calls), true)
#define ALLOWS(make, calls) expect(make, calls, COUNT(calls), false)

static long directly(long number, const long *words) {
    long result = syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
    return result == -1 ? -errno : result;
}

static pid_t start_pod(const char *level, const char *helper) {
    return CHILD(execlp("sinter", "sinter", "run", "--isolation", level, "--", arguments[0], helper, NULL); _exit(1));
}

// Under `domains` this moves the caller to a monitor of its own.
static void leave_domain(void) {
    MUST(prctl(PR_SET_DUMPABLE, 0));
}

// Tries a route in the home space, in a fork's space and in another domain.
static void everywhere(void (*route)(void)) {
    route();
    CHECK(reap(CHILD(route(); leave_domain(); route())) == 0);
}

static void try_calls(void) {
    STOPS(escape, unlisted), ALLOWS(escape, monitor_only), ALLOWS(escape, common);
}

HELPER(calls) {
    everywhere(try_calls);
}

CASE(a_monitors_calls) {
    ALLOWS(directly, unlisted);
    CHECK(reap(start_pod("none", "calls")) == 0 && reap(start_pod("domains", "calls")) == 0);
}

// A number in a status file, or -1 if its process has gone.
static int status_field(const char *path, const char *key) {
    char text[8192] = {0}, *line;
    int file = open(path, O_RDONLY);
    long length = read(file, text, sizeof text - 1);
    close(file);
    return length > 0 && (line = strstr(text, key)) ? atoi(line + strlen(key)) : -1;
}

enum { TELL = 100, HOLD };

// Starts a pod whose helper calls `tell_and_hold`, and gives the pid that it tells. Closing HOLD lets it end.
static pid_t start_held(const char *level, const char *helper, pid_t *told) {
    int tell[2], hold[2];
    MUST(pipe2(tell, O_CLOEXEC)), MUST(pipe2(hold, O_CLOEXEC));
    MUST(dup2(tell[1], TELL)), MUST(dup2(hold[0], HOLD));
    pid_t pod = start_pod(level, helper);
    MUST(dup3(hold[1], HOLD, O_CLOEXEC));
    close(TELL), close(tell[1]), close(hold[0]), close(hold[1]);
    CHECK(read(tell[0], told, sizeof *told) == sizeof *told);
    return pod;
}

static void tell_and_hold(void) {
    pid_t self = getpid();
    MUST(write(TELL, &self, sizeof self));
    CHECK(read(HOLD, &self, 1) == 0);
}

static void end_held(pid_t pod) {
    close(HOLD);
    CHECK(reap(pod) == 0);
}

HELPER(family) {
    CHECK(reap(CHILD(tell_and_hold())) == 0);
}

HELPER(domains) {
    CHECK(reap(CHILD(leave_domain(); tell_and_hold())) == 0);
}

// The next process or thread in a folder of /proc, or 0.
static int next_number(DIR *folder) {
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (atoi(entry->d_name) > 0) return atoi(entry->d_name);
    return 0;
}

// Spaces, standbys and stand-ins are all the processes that are younger than the case. One filter serves a line of domains.
static void count_filters(const char *level, int of_stand_ins, int least_processes) {
    const char *key = "\nSeccomp_filters:\t";
    pid_t child, pod = start_held(level, "domains", &child);
    int own = status_field("/proc/self/status", key), processes = 0;
    char path[64];
    DIR *all = opendir("/proc");
    for (int pid; (pid = next_number(all));) {
        if (pid < pod) continue;
        processes++;
        int added = pid == pod || pid == child ? of_stand_ins : 1;
        snprintf(path, sizeof path, "/proc/%d/task", pid);
        DIR *threads = opendir(path);
        for (int tid; (tid = next_number(threads));) {
            snprintf(path, sizeof path, "/proc/%d/status", tid);
            int filters = status_field(path, key);
            CHECK(filters == own + added || filters == -1);
        }
    }
    CHECK(own >= 0);
    CHECK(processes >= least_processes);
    end_held(pod);
}

CASE(every_host_thread_has_one_filter) {
    // Two stand-ins and two spaces.
    count_filters("none", 1, 4);
    // The standby too. A stand-in that may have to execute a program for its guest can have none.
    count_filters("domains", 0, 5);
}

static pid_t traced;

static struct user_regs_struct next_syscall_stop(void) {
    struct user_regs_struct registers;
    MUST(ptrace(PTRACE_SYSCALL, traced, 0, 0));
    CHECK(WSTOPSIG(reap(traced)) == (SIGTRAP | 0x80));
    MUST(ptrace(PTRACE_GETREGS, traced, 0, &registers));
    return registers;
}

// Has the traced process make a call before the next one of its own.
static long inject(long number, const long *words) {
    struct user_regs_struct own = next_syscall_stop(), other = own;
    other.orig_rax = number, other.rdi = words[0], other.rsi = words[1], other.rdx = words[2];
    other.r10 = words[3], other.r8 = words[4], other.r9 = words[5];
    MUST(ptrace(PTRACE_SETREGS, traced, 0, &other));
    long result = next_syscall_stop().rax;
    own.rax = own.orig_rax, own.rip -= 2;
    MUST(ptrace(PTRACE_SETREGS, traced, 0, &own));
    return result;
}

CASE(a_stand_ins_calls) {
    pid_t stand_ins[2];
    stand_ins[0] = start_held("none", "family", &stand_ins[1]);
    for (int index = 0; index < 2; index++) {
        traced = stand_ins[index];
        MUST(ptrace(PTRACE_SEIZE, traced, 0, PTRACE_O_TRACESYSGOOD)), MUST(ptrace(PTRACE_INTERRUPT, traced, 0, 0));
        CHECK(reap(traced) >> 16 == PTRACE_EVENT_STOP);
        STOPS(inject, unlisted), STOPS(inject, monitor_only), ALLOWS(inject, common);
        MUST(ptrace(PTRACE_DETACH, traced, 0, 0));
    }
    end_held(stand_ins[0]);
}

static void needs_io_uring(void) {
    needs_linux(6, 6);
    if (syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0}) == -1) skip("no io_uring");
}

// The result of one request on a new ring.
static int on_a_fresh_ring(caller *make, int operation) {
    // IORING_SETUP_NO_MMAP and IORING_SETUP_NO_SQARRAY. Older headers have no name for the pages' addresses either.
    static struct io_uring_params parameters;
    char *pages = MUST(mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)), *rings = pages + 4096;
    parameters = (struct io_uring_params){.flags = 1 << 14 | 1 << 16};
    memcpy((char *)&parameters.sq_off + 32, &pages, 8), memcpy((char *)&parameters.cq_off + 32, &rings, 8);
    long ring = make(SYS_io_uring_setup, (const long[6]){1, (long)&parameters});
    CHECK(ring >= 0);
    *(struct io_uring_sqe *)pages = (struct io_uring_sqe){.opcode = operation, .fd = -1};
    *(unsigned *)(rings + parameters.sq_off.tail) = 1;
    CHECK(make(SYS_io_uring_enter, (const long[6]){ring, 1, 1, IORING_ENTER_GETEVENTS}) >= 0);
    CHECK(*(volatile unsigned *)(rings + parameters.cq_off.tail) == 1);
    return ((volatile struct io_uring_cqe *)(rings + parameters.cq_off.cqes))->res;
}

static void try_a_fresh_ring(void) {
    CHECK(on_a_fresh_ring(escape, IORING_OP_CLOSE) == -EBADF);
    CHECK(on_a_fresh_ring(escape, IORING_OP_FSYNC) == -EACCES);
    CHECK(ESCAPE(SYS_io_uring_register, -1, IORING_REGISTER_BUFFERS) == -EPERM);
}

HELPER(fresh_rings) {
    everywhere(try_a_fresh_ring);
}

CASE(a_fresh_ring) {
    needs_io_uring();
    CHECK(syscall(SYS_io_uring_register, -1, IORING_REGISTER_RESTRICTIONS, NULL, 1) == -1);
    if (errno != EFAULT && errno != EACCES) skip("needs Linux 7.0 with io_uring's restrictions for a thread");
    CHECK(on_a_fresh_ring(directly, IORING_OP_FSYNC) == -EBADF);
    CHECK(reap(start_pod("none", "fresh_rings")) == 0 && reap(start_pod("domains", "fresh_rings")) == 0);
}

// A call program makes the monitor open a ring.
HELPER(batch) {
    struct sinter_step steps[] = {
        {.call = SYS_openat, .arguments = {SINTER_VALUE(AT_FDCWD), SINTER_VALUE(arguments[0]), SINTER_VALUE(O_RDONLY)}},
        {.call = SYS_close, .arguments = {SINTER_RESULT(0)}},
    };
    long items[8], results[2 * COUNT(items)];
    struct sinter_job job = {steps, COUNT(steps), items, sizeof *items, COUNT(items), results, 0, 0};
    CHECK(sinter_run(&job) == 0 && results[0] >= 0);
    tell_and_hold();
}

// Makes Linux look like an older one, where a call with this first argument is invalid.
static void refuse(int number, unsigned first) {
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, first, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(program), program}));
}

// Copies of the monitor's rings are beyond its seccomp filter, so what refuses a probe there is the ring's restriction.
static void probe_the_monitors_rings(void) {
    pid_t unused, pod = start_held("none", "batch", &unused);
    int restricted = 0;
    DIR *all = opendir("/proc");
    for (int pid; (pid = next_number(all));) {
        for (int number = 0, process = syscall(SYS_pidfd_open, pid, 0); pid > pod && number < 100; number++) {
            struct io_uring_probe probe = {0};
            int copy = syscall(SYS_pidfd_getfd, process, number, 0);
            if (copy == -1) continue;
            CHECK(syscall(SYS_io_uring_register, copy, IORING_REGISTER_PROBE, &probe, 0) == -1);
            restricted += errno == EACCES;
            close(copy);
        }
    }
    CHECK(restricted > 0);
    end_held(pod);
}

CASE(the_monitors_rings) {
    needs_io_uring();
    probe_the_monitors_rings();
    refuse(SYS_io_uring_register, -1);
    probe_the_monitors_rings();
}

static void try_io_uring(void) {
    CHECK(ESCAPE(SYS_io_uring_setup, 0) == -EPERM && ESCAPE(SYS_io_uring_enter, -1) == -EPERM);
}

HELPER(no_rings) {
    everywhere(try_io_uring);
}

CASE(no_io_uring_where_the_monitor_cannot_use_it) {
    enum { ENTRIES_OF_A_MONITORS_RING = 64 };
    MUST(personality(UNAME26));
    refuse(SYS_io_uring_setup, ENTRIES_OF_A_MONITORS_RING);
    CHECK(reap(start_pod("none", "no_rings")) == 0);
}

static void see_no_filter(void) {
    CHECK(prctl(PR_GET_SECCOMP) == 0 && status_field("/proc/self/status", "\nSeccomp:\t") == 0);
    CHECK(status_field("/proc/self/status", "\nSeccomp_filters:\t") == 0);
}

HELPER(look) {
    everywhere(see_no_filter);
}

CASE(guests_see_no_filter) {
    CHECK(reap(start_pod("none", "look")) == 0 && reap(start_pod("domains", "look")) == 0);
}

// A stand-in that is itself a guest can have no filter of its own, and must not ask for one.
CASE(a_stand_in_inside_another_pod) {
    char command[128], text[256] = {0};
    pid_t unused, other = start_held("none", "family", &unused);
    snprintf(command, sizeof command, "sinter run --isolation none -- sinter exec %d -- echo joined 2>&1", other);
    FILE *pod = popen(command, "r");
    CHECK(fread(text, 1, sizeof text - 1, pod) > 0);
    fputs(text, stdout);
    CHECK(pclose(pod) == 0 && strcmp(text, "joined\n") == 0);
    end_held(other);
}
