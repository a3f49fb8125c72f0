// harden CALL... -- PROGRAM [ARG...]: runs a program as systemd does with `RestrictSUIDSGID=yes`, with a
// `SystemCallFilter=` that kills at the calls with these numbers, and if $DENY_CODE is set with `MemoryDenyWriteExecute=yes`.
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct sock_filter rules[1024];
static unsigned short count;

static void add(unsigned short code, unsigned value, unsigned char skip_if_not) {
    rules[count++] = (struct sock_filter){code, 0, skip_if_not, value};
}

static void refuse_protection(unsigned call, unsigned bits) {
    add(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr), 0);
    add(BPF_JMP | BPF_JEQ, call, 4);
    add(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2]), 0);
    add(BPF_ALU | BPF_AND, bits, 0);
    add(BPF_JMP | BPF_JEQ, bits, 1);
    add(BPF_RET, SECCOMP_RET_ERRNO | EPERM, 0);
}

int main(int word_count, char **words) {
    (void)word_count;
    add(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr), 0);
    while (strcmp(*++words, "--")) {
        add(BPF_JMP | BPF_JEQ, atoi(*words), 1);
        add(BPF_RET, SECCOMP_RET_KILL_PROCESS, 0);
    }
    add(BPF_JMP | BPF_JEQ, SYS_openat2, 1);
    add(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS, 0);
    if (getenv("DENY_CODE")) {
        refuse_protection(SYS_mmap, PROT_WRITE | PROT_EXEC);
        refuse_protection(SYS_mprotect, PROT_EXEC);
        refuse_protection(SYS_pkey_mprotect, PROT_EXEC);
    }
    add(BPF_RET, SECCOMP_RET_ALLOW, 0);
    if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){count, rules}))
        execvp(words[1], words + 1);
    perror("harden");
    return 1;
}
