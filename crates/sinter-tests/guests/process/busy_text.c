// ETXTBSY: a program's file is either written or run.
#include "case.h"

#include <grp.h>

static void copy_program(const char *path) {
    char command[64];
    snprintf(command, sizeof command, "cp %s program", path);
    CHECK(system(command) == 0), MUST(chmod(".", 0755));
}

static void try_to_run(const char *path) { show_end(CHILD(SHOW(execl(path, "name", NULL)))); }

CASE(a_file_that_is_open_for_writing_does_not_run) {
    copy_program("/bin/false");
    int script = MUST(open("script", O_WRONLY | O_CREAT | O_CLOEXEC, 0755));
    MUST(write(script, "#!./program\n", 12)), try_to_run("./script"), MUST(close(script)), try_to_run("./script");
    int file = MUST(open("program", O_RDWR | O_CLOEXEC));
    try_to_run("./program"), try_to_run("./script");
    // A mapping keeps the file open.
    void *mapped = MUST(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0));
    MUST(close(file)), try_to_run("./program"), MUST(munmap(mapped, 4096)), try_to_run("./program");
}

CASE(a_file_runs_once_its_writer_has_ended) {
    copy_program("/bin/false");
    for (int round = 0; round < 40; round++) {
        reap(CHILD(MUST(mmap(NULL, 4096, PROT_WRITE, round % 2 ? MAP_SHARED : MAP_PRIVATE, MUST(open("program", O_RDWR)), 0))));
        CHECK(reap(CHILD(execl("./program", "name", NULL))) == 1 << 8);
    }
}

CASE(a_file_in_memory_runs_while_it_is_open) {
    int file = MUST(memfd_create("program", 0));
    MUST(write(file, "#!/bin/false\n", 13)), show_end(CHILD(SHOW(fexecve(file, (char *[]){"name", NULL}, environ))));
}

static void write_while_it_runs(bool as_nobody) {
    int input[2], output[2];
    copy_program("/bin/cat"), MUST(pipe2(input, O_CLOEXEC)), MUST(pipe2(output, O_CLOEXEC));
    pid_t child = CHILD({
        if (as_nobody) MUST(setgroups(0, NULL)), MUST(setgid(65534)), MUST(setuid(65534));
        dup2(input[0], 0), dup2(output[1], 1), MUST(execl("./program", "cat", NULL));
    });
    MUST(write(input[1], "x", 1)), MUST(read(output[0], &(char){0}, 1));
    SHOW(open("program", O_WRONLY)), SHOW(open("program", O_RDWR | O_TRUNC)), SHOW(truncate("program", 0));
    MUST(close(input[1])), show_end(child), SHOW(truncate("program", 0));
}

CASE(a_running_program_is_not_written) { write_while_it_runs(false); }

CASE(nor_is_that_of_another_user, root) { write_while_it_runs(true); }
