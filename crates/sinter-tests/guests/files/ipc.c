// System V semaphores and message queues, and POSIX message queues.
#include "files.h"

#include <mqueue.h>
#include <poll.h>
#include <sys/msg.h>
#include <sys/sem.h>

static int change(int set, short by, short flags) {
    return semop(set, &(struct sembuf){0, by, flags}, 1);
}

HELPER(holds) {
    MUST(change(atoi(getenv("SET")), -1, SEM_UNDO));
    pause();
}

CASE(semaphores) {
    int set = MUST(semget(IPC_PRIVATE, 2, 0600));
    unsigned short values[2] = {1, 5};
    SHOW(semctl(set, 0, SETALL, values)), SHOW(semctl(set, 0, GETALL, BAD_POINTER)), SHOW(change(set, -2, IPC_NOWAIT));
    SHOW(semtimedop(set, &(struct sembuf){0, -2, 0}, 1, &(struct timespec){0, 1000000}));
    pid_t holder = CHILD(setenv("SET", format("%d", set), 1); exec_helper("holds"));
    SHOW(change(set, 0, 0));
    kill(holder, SIGKILL), reap(holder);
    SHOW(semctl(set, 0, GETVAL));
    show_end(CHILD(MUST(change(set, 3, SEM_UNDO)); MUST(change(set, -2, 0))));
    SHOW(semctl(set, 0, GETVAL));
    show_end(CHILD(MUST(change(set, 3, SEM_UNDO)); MUST(semctl(set, 0, SETVAL, 7))));
    SHOW(semctl(set, 0, GETVAL)), SHOW(semctl(set, 0, IPC_RMID)), SHOW(change(set, 1, 0));
}

CASE(messages) {
    int queue = MUST(msgget(IPC_PRIVATE, 0600));
    struct { long type; char text[8]; } message = {2, "hello"};
    struct msqid_ds status;
    SHOW(msgrcv(queue, &message, 8, 0, IPC_NOWAIT)), SHOW(msgsnd(queue, &message, 6, 0));
    pid_t sender = CHILD(sleep_ms(20); message.type = 3; MUST(msgsnd(queue, &message, 2, 0)));
    SHOW(msgrcv(queue, &message, 8, 3, 0)), SHOW(msgrcv(queue, &message, 1, 0, 0)), SHOW(reap(sender));
    SHOW(msgctl(queue, IPC_STAT, &status)), SHOW(status.msg_qnum), SHOW(msgctl(queue, IPC_RMID, NULL));
}

CASE(named_queues) {
    mqd_t queue = mq_open("/q", O_RDWR | O_CREAT, 0600, &(struct mq_attr){.mq_maxmsg = 2, .mq_msgsize = 8});
    if (queue < 0) skip("there are no POSIX message queues");
    char text[8];
    unsigned priority = 0;
    struct pollfd wanted = {queue, POLLIN, 0};
    SHOW(poll(&wanted, 1, 0)), SHOW(mq_timedreceive(queue, text, 8, NULL, &(struct timespec){1, 0}));
    pid_t sender = CHILD(for (int round = 0; round < 2; round++) sleep_ms(20), MUST(mq_send(queue, "ab", 2, 4)));
    SHOW(poll(&wanted, 1, -1)), SHOW(mq_receive(queue, text, 8, &priority)), SHOW(priority), SHOW(mq_receive(queue, text, 8, NULL));
    SHOW(mq_setattr(queue, &(struct mq_attr){.mq_flags = O_NONBLOCK}, NULL)), SHOW(mq_receive(queue, text, 8, NULL));
    SHOW(fcntl(queue, F_GETFL)), SHOW(mq_unlink("/q")), SHOW(reap(sender));
}

HELPER(take_and_be_killed) {
    int set = MUST(semget(7, 2, 0));
    // The child's share is settled when it ends, and the second semaphore stops at zero. Neither may be undone twice.
    reap(CHILD(MUST(semop(set, (struct sembuf[]){{0, -1, SEM_UNDO}, {1, 3, SEM_UNDO}, {1, -2, 0}}, 3))));
    MUST(semop(set, (struct sembuf[]){{0, -1, SEM_UNDO}, {1, 5, 0}}, 2));
    close(MUST(creat("taken", 0600))), pause();
}
CASE(a_killed_pod_gives_its_semaphores_back, outside) {
    int set = MUST(semget(7, 2, IPC_CREAT | 0600));
    MUST(semctl(set, 0, SETVAL, 1));
    pid_t pod = CHILD(execlp("sh", "sh", "-c", "exec $RUN $0 take_and_be_killed", arguments[0], NULL));
    while (access("taken", F_OK) != 0) sleep_ms(1);
    kill(pod, SIGKILL), show_end(pod);
    MUST(semop(set, &(struct sembuf){0, -1, 0}, 1));
    SHOW(semctl(set, 0, GETVAL)), SHOW(semctl(set, 1, GETVAL));
}
