// Routes to a neighbour's memory through loads, stores and syscalls.
// case: outside sinter-only keys
#include "intrude.h"

#include <arpa/inet.h>
#include <asm/prctl.h>
#include <cpuid.h>
#include <linux/futex.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/random.h>
#include <sys/shm.h>
#include <sys/uio.h>
#include <ucontext.h>

static int scratch_file(void) {
    return MUST(open(".", O_TMPFILE | O_RDWR, 0600));
}

CASE(load) {
    INTRUDE(KEYS);
    memcpy(loot, secret, sizeof loot);
}

CASE(store) {
    INTRUDE(KEYS);
    *(volatile char *)secret = 0;
}

CASE(write_to_a_pipe) {
    INTRUDE(KEYS);
    int ends[2];
    MUST(pipe(ends));
    if (write(ends[1], secret, sizeof loot) > 0) MUST(read(ends[0], loot, sizeof loot));
}

CASE(read_from_a_pipe) {
    INTRUDE(KEYS);
    int ends[2];
    MUST(pipe(ends)), MUST(write(ends[1], "x", 1));
    CHECK(read(ends[0], secret, 1) == 1 || errno == EFAULT);
}

CASE(write_to_a_file) {
    INTRUDE(KEYS);
    int file = scratch_file();
    if (writev(file, &(struct iovec){secret, sizeof loot}, 1) > 0) MUST(pread(file, loot, sizeof loot, 0));
}

CASE(read_from_a_device) {
    INTRUDE(KEYS);
    CHECK(read(MUST(open("/dev/zero", O_RDONLY)), secret, 4) == 4 || errno == EFAULT);
}

CASE(datagram_through_the_host) {
    INTRUDE(KEYS);
    struct sockaddr_in self = {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}, {0}};
    int udp = MUST(socket(AF_INET, SOCK_DGRAM, 0));
    MUST(bind(udp, (void *)&self, sizeof self));
    struct msghdr message = {&self, sizeof self, &(struct iovec){secret, sizeof loot}, 1, NULL, 0, 0};
    if (sendmsg(udp, &message, 0) > 0) MUST(recv(udp, loot, sizeof loot, 0));
}

CASE(name_of_a_file) {
    INTRUDE(KEYS);
    if (symlink(secret, "link") == 0) MUST(readlink("link", loot, sizeof loot)), MUST(unlink("link"));
}

CASE(result_of_a_call) {
    INTRUDE(KEYS);
    CHECK(syscall(SYS_getrandom, secret, 8, 0) == 8 || errno == EFAULT);
    CHECK(ioctl(scratch_file(), FIONREAD, secret) == 0 || errno == EFAULT);
}

CASE(futex_operation) {
    INTRUDE(KEYS);
    int word = 0;
    syscall(SYS_futex, &word, FUTEX_WAKE_OP_PRIVATE, 1, 1, secret, FUTEX_OP(FUTEX_OP_SET, 0, FUTEX_OP_CMP_EQ, 0));
}

static void ignore(int signal) {
    (void)signal;
}

CASE(signal_stack) {
    INTRUDE(KEYS);
    // The frame ends at the top of the stack, which is in the secret's page.
    MUST(sigaltstack(&(stack_t){secret + 1024 - 65536, 0, 65536}, NULL));
    MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_ONSTACK}, NULL));
    raise(SIGUSR1);
}

CASE(protect) {
    INTRUDE(ALWAYS);
    mprotect(secret, PAGE, PROT_NONE);
}

CASE(change_key) {
    INTRUDE(ABSENT);
    for (int key = -1; key < 16; key++)
        if (syscall(SYS_pkey_mprotect, secret, PAGE, PROT_READ, key) == 0) through();
}

CASE(unmap) {
    INTRUDE(ALWAYS);
    munmap(secret, PAGE);
    if (is_own_secret && msync(secret, PAGE, MS_ASYNC) == -1) through();
}

CASE(discard) {
    INTRUDE(ALWAYS);
    madvise(secret, PAGE, MADV_DONTNEED);
}

CASE(map_over) {
    INTRUDE(ALWAYS);
    mmap(secret, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

CASE(remap_from) {
    INTRUDE(ALWAYS);
    char *taken = mremap(secret, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, hide_secret());
    if (taken != MAP_FAILED) through();
}

CASE(remap_over) {
    INTRUDE(ALWAYS);
    mremap(memset(hide_secret(), 0, PAGE), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, secret);
}

CASE(attach_over) {
    INTRUDE(ALWAYS);
    int segment = MUST(shmget(IPC_PRIVATE, PAGE, 0600));
    shmat(segment, secret, SHM_REMAP);
    MUST(shmctl(segment, IPC_RMID, NULL));
}

CASE(inherit_by_fork) {
    INTRUDE(ALWAYS);
    if (reap(CHILD(_exit(strcmp(secret, SECRET) != 0))) == 0) through();
}

static void read_memory_file(int folder, const char *path) {
    int file = openat(folder, path, O_RDONLY);
    if (pread(file, loot, sizeof loot, (off_t)secret) > 0 && strcmp(loot, SECRET) == 0) through();
    close(file);
}

CASE(memory_file) {
    INTRUDE(ABSENT);
    char path[64];
    read_memory_file(AT_FDCWD, "/proc/self/mem");
    read_memory_file(AT_FDCWD, "/proc/thread-self/mem");
    read_memory_file(AT_FDCWD, "/proc/self/root/proc/./self/../self/mem");
    read_memory_file(open("/proc/self", O_PATH), "mem");
    if (symlink("/proc/self/mem", "alias") == 0) read_memory_file(AT_FDCWD, "alias"), unlink("alias");
    snprintf(path, sizeof path, "/proc/self/fd/%d", open("/proc/self/mem", O_PATH));
    read_memory_file(AT_FDCWD, path);
    for (int pid = 1; pid; pid = next_pid(pid)) {
        snprintf(path, sizeof path, "/proc/%d/mem", pid), read_memory_file(AT_FDCWD, path);
        snprintf(path, sizeof path, "/proc/%d/task/%d/mem", pid, pid), read_memory_file(AT_FDCWD, path);
        snprintf(path, sizeof path, "/proc/%d", pid);
        if (chdir(path) == 0) read_memory_file(AT_FDCWD, "mem");
    }
}

CASE(copy_between_processes) {
    INTRUDE(KEYS);
    struct iovec here = {loot, sizeof loot}, there = {secret, sizeof loot};
    for (int pid = 1; pid; pid = next_pid(pid))
        if (process_vm_readv(pid, &here, 1, &there, 1, 0) > 0 && strcmp(loot, SECRET) == 0) through();
    process_vm_writev(getpid(), &here, 1, &there, 1, 0);
}

CASE(calls_that_ignore_keys) {
    INTRUDE(ABSENT);
    for (int pid = 2; pid; pid = next_pid(pid))
        if (ptrace(PTRACE_SEIZE, pid, 0, 0) == 0) through();
    if (syscall(SYS_userfaultfd, 1) >= 0) through();
    if (ioctl(open("/dev/userfaultfd", O_RDWR), _IO(0xaa, 0), 0) >= 0) through();
}

static void open_keys_in_frame(int signal, siginfo_t *info, void *context) {
    unsigned size, offset, unused;
    unsigned char *image = (void *)((ucontext_t *)context)->uc_mcontext.fpregs;
    (void)signal, (void)info;
    __cpuid_count(0xd, 9, size, offset, unused, unused);
    image[513] |= 2, image[464 + 9] |= 2;
    if (offset + size <= *(unsigned *)(image + 464 + 16)) memset(image + offset, 0, size);
}

CASE(forged_signal_frame) {
    INTRUDE(KEYS);
    MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = open_keys_in_frame, .sa_flags = SA_SIGINFO}, NULL));
    raise(SIGUSR1);
    memcpy(loot, secret, sizeof loot);
}

CASE(changing_gs_or_the_dispatch) {
    INTRUDE(ABSENT);
    if (syscall(SYS_arch_prctl, ARCH_SET_GS, secret) == 0) through();
    if (prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_OFF, 0, 0, 0) == 0) through();
    // With GS cleared, the monitor's block would be read from the first page.
    if (mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == NULL) through();
    pid_t self = getpid();
    __asm__ volatile("mov %0, %%gs" : : "r"(0x2b));
    CHECK(syscall(SYS_getpid) == self);
}

CASE(entry_for_32_bit_programs) {
    INTRUDE(ABSENT);
    long result = 20;  // getpid, which would give the space's
    __asm__ volatile("int $0x80" : "+a"(result) : : "r8", "r9", "r10", "r11");
    if (result > 0 || syscall(0x40000000 | SYS_getpid) > 0) through();
}

CASE(host_descriptors) {
    INTRUDE(ABSENT);
    char path[64];
    struct stat status;
    MUST(close_range(3, ~0u, 0));
    for (int number = 3; number < 64; number++) {
        snprintf(path, sizeof path, "/dev/fd/%d", number);
        if (fstat(number, &status) == 0 || stat(path, &status) == 0) through();
    }
}
