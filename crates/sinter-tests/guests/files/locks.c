// Record locks, open-file-description locks and flock.
#include "files.h"

#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/socket.h>

static int lock(int file, int command, short type, off_t start, off_t length) {
    return fcntl(file, command, &(struct flock){.l_type = type, .l_start = start, .l_len = length});
}

static void show_conflict(int file, int command, off_t start) {
    struct flock found = {.l_type = F_WRLCK, .l_start = start, .l_len = 1};
    MUST(fcntl(file, command, &found));
    const char *holder = found.l_pid == getppid() ? "parent" : found.l_pid == -1 ? "description" : "nobody";
    printf("type %d at %ld for %ld by %s\n", found.l_type, (long)found.l_start, (long)found.l_len, holder);
}

CASE(belong_to_a_process) {
    int file = make_file("f", "0123456789"), other = MUST(open("f", O_RDONLY));
    SHOW(lock(file, F_SETLK, F_WRLCK, 0, 4)), SHOW(lock(other, F_SETLK, F_RDLCK, 2, 4)), SHOW(lock(other, F_SETLK, F_WRLCK, 0, 1));
    MUST(lseek(file, 8, SEEK_SET));
    SHOW(lockf(file, F_TLOCK, 0));
    show_conflict(file, F_GETLK, 0);
    show_end(CHILD({
        for (int start = 0; start < 12; start += 3) show_conflict(file, F_GETLK, start);
        SHOW(lock(file, F_SETLK, F_RDLCK, 0, 1)), SHOW(lock(file, F_SETLK, F_RDLCK, 3, 1));
        close(file);
    }));
    show_end(CHILD(show_conflict(file, F_GETLK, 0)));
    close(other);
    show_end(CHILD(show_conflict(file, F_GETLK, 0)));
}

HELPER(still_holds) {
    show_end(CHILD(show_conflict(3, F_GETLK, 0)));
}

CASE(outlast_exec) {
    MUST(lock(make_file("f", ""), F_SETLK, F_WRLCK, 0, 0));
    exec_helper("still_holds");
}

CASE(waiting_and_deadlock) {
    int file = make_file("f", ""), ready[2];
    MUST(pipe(ready)), MUST(lock(file, F_SETLK, F_WRLCK, 0, 1));
    pid_t child = CHILD({
        MUST(lock(file, F_SETLK, F_WRLCK, 1, 1)), MUST(write(ready[1], "x", 1));
        _exit(lock(file, F_SETLKW, F_WRLCK, 0, 1) ? errno : 0);
    });
    MUST(read(ready[0], &(char){0}, 1));
    int own = lock(file, F_SETLKW, F_WRLCK, 1, 1) ? errno : 0;
    close(file);
    // Whoever comes second is refused.
    SHOW(own + WEXITSTATUS(reap(child)) == EDEADLK);
}

CASE(belong_to_a_description) {
    int file = make_file("f", ""), other = MUST(open("f", O_RDWR));
    SHOW(lock(file, F_OFD_SETLK, F_WRLCK, 0, 2)), SHOW(lock(other, F_OFD_SETLK, F_RDLCK, 1, 1)), SHOW(lock(file, F_SETLK, F_RDLCK, 0, 1));
    show_conflict(other, F_OFD_GETLK, 0);
    SHOW(flock(file, LOCK_EX)), SHOW(flock(other, LOCK_SH | LOCK_NB)), SHOW(flock(file, 0));
    pid_t waiter = CHILD(close(file); MUST(flock(other, LOCK_SH)); MUST(lock(other, F_OFD_SETLKW, F_WRLCK, 0, 0)));
    sleep_ms(20);
    close(file);
    show_end(waiter);
}

CASE(whole_pipes) {
    int ends[2], other[2];
    MUST(pipe(ends) | pipe(other));
    int again = MUST(open(format("/proc/self/fd/%d", ends[1]), O_WRONLY)), copy = MUST(dup(ends[1]));
    SHOW(flock(ends[1], LOCK_EX)), SHOW(flock(copy, LOCK_EX | LOCK_NB)), SHOW(flock(other[1], LOCK_EX | LOCK_NB));
    SHOW(flock(again, LOCK_SH | LOCK_NB)), SHOW(flock(ends[0], LOCK_SH | LOCK_NB));
    close(ends[1]);
    SHOW(flock(again, LOCK_SH | LOCK_NB));
    pid_t waiter = CHILD(close(copy); SHOW(flock(again, LOCK_EX)));
    sleep_ms(50), puts("closing"), close(copy);
    show_end(waiter);
    SHOW(flock(ends[0], LOCK_SH | LOCK_NB));
}

CASE(records_of_pipes_and_sockets) {
    int ends[2];
    MUST(pipe(ends));
    int files[] = {ends[1], MUST(socket(AF_UNIX, SOCK_STREAM, 0)), MUST(socket(AF_INET, SOCK_DGRAM, 0))};
    struct flock all = {.l_type = F_WRLCK}, found = all;
    SHOW(fcntl(ends[0], F_SETLK, &all));
    for (int i = 0; i < 3; i++) {
        SHOW(fcntl(files[i], F_SETLK, &all)), SHOW(fcntl(files[i], F_OFD_SETLK, &all));
        show_end(CHILD(SHOW(fcntl(files[i], F_SETLK, &all)); MUST(fcntl(files[i], F_GETLK, &found));
                       SHOW(found.l_pid == getppid())));
        pid_t waiter = CHILD(SHOW(fcntl(files[i], F_SETLKW, &all)));
        sleep_ms(50), puts("closing"), close(i == 0 ? ends[0] : dup(files[i]));
        show_end(waiter);
    }
}

// The first player waits for a byte of the parent's and one of the second's, who waits for the first's.
CASE(a_cycle_behind_a_third_holder) {
    int file = make_file("f", ""), ready[2], go[2];
    pid_t players[2];
    MUST(pipe(ready) | pipe(go)), MUST(lock(file, F_SETLK, F_WRLCK, 0, 1));
    for (int player = 0; player < 2; player++) {
        players[player] = CHILD({
            MUST(lock(file, F_SETLK, F_WRLCK, player ? 1 : 5, 1)), MUST(write(ready[1], "x", 1));
            MUST(read(go[0], &(char){0}, 1)), sleep_ms(20 * player);
            _exit(lock(file, F_SETLKW, F_WRLCK, player ? 5 : 0, 2) ? errno : 0);
        });
        MUST(read(ready[0], &(char){0}, 1));
    }
    MUST(write(go[1], "xx", 2)), sleep_ms(80), close(file);
    SHOW(WEXITSTATUS(reap(players[0])) + WEXITSTATUS(reap(players[1])) == EDEADLK);
}

CASE(ranges_split_and_join) {
    int file = make_file("f", "0123456789abcdef");
    srand(1);
    for (int round = 0; round < 12; round++) {
        for (int change = 0; change < 5; change++) {
            short type = rand() % 3, whence = rand() % 2 ? SEEK_SET : SEEK_END;
            off_t start = rand() % 16 - (whence == SEEK_END ? 16 : 0);
            SHOW(fcntl(file, F_SETLK, &(struct flock){type, whence, start, rand() % 9 - 3, 0}));
        }
        reap(CHILD(for (int start = 0; start < 18; start++) show_conflict(file, F_GETLK, start)));
    }
}

CASE(a_read_lock_is_no_write) {
    CHECK(system("cp /bin/true f") == 0);
    int reader = MUST(open("f", O_RDONLY)), watch = MUST(inotify_init1(IN_NONBLOCK));
    MUST(inotify_add_watch(watch, "f", IN_CLOSE_WRITE));
    MUST(lock(reader, F_SETLK, F_RDLCK, 0, 1)), close(reader);
    SHOW(read(watch, &(struct inotify_event){0}, sizeof(struct inotify_event)));
    // A write lock through another descriptor then joins the read lock.
    reader = MUST(open("f", O_RDONLY));
    MUST(lock(reader, F_SETLK, F_RDLCK, 0, 4)), MUST(lock(MUST(open("f", O_WRONLY)), F_SETLK, F_WRLCK, 2, 4));
    show_end(CHILD(show_conflict(reader, F_GETLK, 0), show_conflict(reader, F_GETLK, 3)));
    MUST(lock(reader, F_SETLK, F_UNLCK, 0, 0));
    show_end(CHILD(show_conflict(reader, F_GETLK, 0)));
}

// The monitor cannot open a FIFO again for each process without becoming its reader or writer.
CASE(exclusive_on_one_open_file) {
    MUST(mkfifo("f", 0600));
    int file = MUST(open("f", O_RDWR)), ready[2];
    MUST(pipe(ready)), MUST(lock(file, F_SETLK, F_WRLCK, 0, 1));
    pid_t child = CHILD({
        SHOW(lock(file, F_SETLK, F_WRLCK, 0, 1)), show_conflict(file, F_GETLK, 0);
        MUST(write(ready[1], "x", 1)), SHOW(lock(file, F_SETLKW, F_WRLCK, 0, 1));
    });
    MUST(read(ready[0], &(char){0}, 1)), sleep_ms(10), puts("unlocking");
    MUST(lock(file, F_SETLK, F_UNLCK, 0, 1)), show_end(child);
}
