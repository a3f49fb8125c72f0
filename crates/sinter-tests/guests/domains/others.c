// What a process learns of those that have other rights, and what it can do to them.
// case: root option=--isolation=domains
#include <dirent.h>
#include <sys/uio.h>

#include "case.h"

static char *text_of(pid_t pid, const char *name) {
    char path[96], *text = calloc(1, 4096);
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    int file = MUST(open(path, O_RDONLY));
    MUST(read(file, text, 4095));
    close(file);
    return text;
}

static void show_line(const char *text, const char *key) {
    const char *line = strstr(text, key);
    printf("%.*s\n", (int)strcspn(line, "\n"), line);
}

static void describe(pid_t pid) {
    puts(text_of(pid, "cmdline"));
    char *status = text_of(pid, "status");
    show_line(status, "Uid:");
    show_line(status, "Threads:");
    long resident, threads = 0;
    unsigned long stack;
    CHECK(sscanf(text_of(pid, "statm"), "%*d %ld", &resident) == 1);
    SHOW(resident >= 4096);
    char *field = strrchr(text_of(pid, "stat"), ')');
    for (int number = 3; number <= 28; number++) {
        field = strchr(field, ' ') + 1;
        if (number == 20) threads = atol(field);
        stack = strtoul(field, NULL, 10);
    }
    SHOW(threads);
    if (getuid()) SHOW(stack);
}

static void *rest(void *unused) { return pause(), unused; }

static void take_title(const char *title) {
    strcpy(arguments[0], title);
    memset(MUST(mmap(NULL, 16 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)), 1, 16 << 20);
    start_thread(rest, NULL);
}

// Starts a child of that user, which waits for a signal.
static pid_t start_as(uid_t user, const char *title) {
    int ready[2];
    MUST(pipe(ready));
    pid_t child = CHILD(MUST(setuid(user)); take_title(title); close(ready[1]); pause());
    close(ready[1]);
    MUST(read(ready[0], &(char){0}, 1));
    close(ready[0]);
    return child;
}

CASE(what_ps_reads) {
    pid_t worker = start_as(1, "worker");
    describe(worker);
    show_end(CHILD(MUST(setuid(2)); describe(worker)));
    pid_t master = start_as(0, "master");
    show_end(CHILD(MUST(setuid(2)); describe(master)));
    kill(worker, SIGKILL), kill(master, SIGKILL);
    show_end(worker), show_end(master);
}

static void show_link(pid_t pid, const char *name) {
    char path[64], text[256] = "";
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    printf("%s: %s\n", name, readlink(path, text, sizeof text - 1) < 0 ? errno_name(errno) : text);
}

static void look_into(pid_t pid) {
    char path[64];
    for (const char **name = (const char *[]){"exe", "cwd", "fd/7", "fd/8", NULL}; *name; name++) show_link(pid, *name);
    for (const char **name = (const char *[]){"fd", "task", "task/../fdinfo", NULL}; *name; name++) {
        snprintf(path, sizeof path, "/proc/%d/%s", pid, *name);
        struct dirent **entries;
        int count = SHOW(scandir(path, &entries, NULL, alphasort));
        for (int index = 2; index < count && strcmp(*name, "task") == 0; index++) {
            snprintf(path, sizeof path, "task/%.10s/comm", entries[index]->d_name);
            printf("%s", text_of(pid, path));
        }
    }
    snprintf(path, sizeof path, "/proc/%d/maps", pid);
    if (SHOW(open(path, O_RDONLY) >= 0)) {
        SHOW(strstr(text_of(pid, "maps"), arguments[0]) != NULL);
        SHOW(strcmp(text_of(pid, "environ"), text_of(getpid(), "environ")));
        show_line(text_of(pid, "fdinfo/7"), "pos:");
        printf("%s\n", text_of(pid, "cwd/held"));
    }
}

CASE(what_lsof_reads) {
    int file = MUST(open("held", O_CREAT | O_RDWR, 0644));
    MUST(write(file, "text", 4)), MUST(dup2(file, 7)), close(file);
    pid_t worker = start_as(1, strdup(arguments[0]));
    look_into(worker);
    show_end(CHILD(MUST(setuid(2)); look_into(worker)));
    kill(worker, SIGKILL);
    show_end(worker);
}

CASE(kill_all_of_a_user) {
    pid_t first = start_as(1, "first"), second = start_as(1, "second"), other = start_as(2, "other");
    show_end(CHILD(MUST(setuid(1)); SHOW(kill(-1, SIGTERM))));
    show_end(first), show_end(second);
    kill(other, SIGKILL);
    show_end(other);
}

// Keeps a secret, and writes where to descriptor 9.
HELPER(keeper) {
    static volatile long secret;
    secret = 0x5ec2e7L * getpid();
    MUST(write(9, &(long[]){(long)&secret, getpid()}, 2 * sizeof(long)));
    pause();
}

// It starts fused with the keeper.
HELPER(intruder) {
    long told[2], copy;
    MUST(read(8, told, sizeof told));
    MUST(setuid(65534));
    char path[32];
    snprintf(path, sizeof path, "/proc/%ld/mem", told[1]);
    SHOW(setuid(0));
    SHOW(kill(told[1], SIGKILL));
    SHOW(open(path, O_RDONLY));
    CHECK(process_vm_readv(told[1], &(struct iovec){&copy, 8}, 1, &(struct iovec){(void *)told[0], 8}, 1, 0) == -1);
    signal(SIGSEGV, _exit);
    _exit(*(volatile long *)told[0] == 0x5ec2e7L * told[1] ? 1 : SIGSEGV);
}

CASE(rights_stay_given_up) {
    int ends[2];
    MUST(pipe(ends));
    dup2(ends[0], 8), dup2(ends[1], 9);
    pid_t keeper = CHILD(exec_helper("keeper"));
    show_end(CHILD(exec_helper("intruder")));
    kill(keeper, SIGKILL);
    show_end(keeper);
}
