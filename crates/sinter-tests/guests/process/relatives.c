// What one process sees of another, and keeps from it.
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/uio.h>

#include "case.h"

enum { PAGE = 4096 };

CASE(a_parent_reaches_its_childs_memory) {
    static char far[200000], near[sizeof far];
    int go[2];
    char *pages = MUST(mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    MUST(munmap(pages + PAGE, PAGE)), MUST(pipe(go));
    memset(far, 'c', sizeof far);
    pid_t child = CHILD(MUST(read(go[0], near, 1)); _exit(far[sizeof far - 1]));
    memset(far, 'p', sizeof far);
    struct iovec here = {near, sizeof near}, there = {far, sizeof far};
    SHOW(process_vm_readv(child, &here, 1, &there, 1, 0));
    SHOW(near[0] == 'c' && near[sizeof near - 1] == 'c');
    SHOW(process_vm_readv(child, &here, 1, &(struct iovec){pages + 96, 2 * PAGE}, 1, 0));
    SHOW(process_vm_readv(child, &here, 1, &(struct iovec){pages + PAGE, 1}, 1, 0));
    SHOW(process_vm_writev(child, &there, 1, &there, 1, 0));
    MUST(write(go[1], "", 1));
    show_end(child);
    SHOW(process_vm_readv(child, &here, 1, &there, 1, 0));
}

static int ready[2];

static void *make_child(void *unused) {
    pid_t child = CHILD(MUST(prctl(PR_SET_PDEATHSIG, SIGTERM)); MUST(write(ready[1], "", 1)); pause());
    MUST(read(ready[0], &unused, 1));
    return (void *)(long)child;
}

static void *do_nothing(void *unused) { return unused; }

CASE(the_death_signal_follows_the_thread_that_forked) {
    MUST(pipe(ready));
    pid_t own = (long)make_child(NULL);
    join_thread(start_thread(do_nothing, NULL));
    show_end((long)join_thread(start_thread(make_child, NULL)));
    kill(own, SIGKILL);
    show_end(own);
}

CASE(system_v_records_name_processes) {
    int segment = MUST(shmget(IPC_PRIVATE, PAGE, 0600)), set = MUST(semget(IPC_PRIVATE, 2, 0600));
    int queue = MUST(msgget(IPC_PRIVATE, 0600));
    long message[2] = {1, 1};
    MUST(semctl(set, 1, SETVAL, 1));
    pid_t child = CHILD(MUST(shmdt(MUST(shmat(segment, NULL, 0)))); MUST(semop(set, &(struct sembuf){0, 1, 0}, 1));
                        MUST(msgsnd(queue, message, 8, 0)));
    reap(child);
    MUST(msgrcv(queue, message, 8, 0, 0));
    struct shmid_ds memory;
    struct msqid_ds messages;
    MUST(shmctl(segment, IPC_STAT, &memory)), MUST(msgctl(queue, IPC_STAT, &messages));
    SHOW(memory.shm_cpid == getpid() && memory.shm_lpid == child);
    SHOW(messages.msg_lspid == child && messages.msg_lrpid == getpid());
    SHOW(semctl(set, 0, GETPID) == child && semctl(set, 1, GETPID) == getpid());
}

CASE(a_running_program_cannot_be_written) {
    int input[2], output[2];
    struct stat before, after;
    CHECK(system("cp /bin/cat cat") == 0);
    MUST(pipe(input)), MUST(pipe(output)), MUST(stat("cat", &before));
    pid_t child = CHILD(dup2(input[0], 0); dup2(output[1], 1); close(input[1]); execl("./cat", "cat", NULL));
    MUST(write(input[1], "", 1)), MUST(read(output[0], &(char){0}, 1));
    SHOW(open("cat", O_WRONLY));
    SHOW(open("cat", O_RDWR | O_CREAT | O_TRUNC, 0755));
    SHOW(open("cat", O_RDONLY | O_TRUNC));
    SHOW(truncate("cat", 0));
    SHOW(stat("cat", &after) == 0 && after.st_size == before.st_size);
    close(input[1]);
    show_end(child);
    SHOW(open("cat", O_WRONLY | O_TRUNC) >= 0);
}

CASE(a_pidfd_takes_only_a_siginfo_of_its_signal) {
    int own = MUST(syscall(SYS_pidfd_open, getpid(), 0));
    SHOW(syscall(SYS_pidfd_send_signal, own, SIGTERM, &(siginfo_t){.si_signo = SIGHUP, .si_code = SI_QUEUE}, 0));
}
