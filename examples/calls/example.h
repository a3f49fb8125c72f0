// What the examples share: their options, and timing. Build one with
//   cc -O2 -I ../../include magic.c -o magic
#pragma once

#include <err.h>
#include <sinter_calls.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

// --plain: do the work as a program without the header would.
static bool plain;
// --seconds N: repeat the work for that long, and print only the items done in a second.
static int seconds;

// Takes the options, and gives the words after them.
static inline char **take_options(char **words) {
    for (words++; *words && strncmp(*words, "--", 2) == 0; words++) {
        if (strcmp(*words, "--plain") == 0) plain = true;
        else if (strcmp(*words, "--seconds") != 0 || !words[1] || (seconds = atoi(*++words)) < 1)
            errx(2, "the options are --plain and --seconds N");
    }
    return words;
}

static inline void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) err(1, "calloc");
    return memory;
}

// The lines of standard input, without their line ends.
static inline char **read_lines(size_t *count) {
    char **lines = NULL, *line = NULL;
    *count = 0;
    for (size_t room = 0; getline(&line, &room, stdin) > 0; line = NULL, room = 0) {
        if (!(lines = reallocarray(lines, *count + 1, sizeof *lines))) err(1, "reallocarray");
        line[strcspn(line, "\n")] = 0;
        lines[(*count)++] = line;
    }
    return lines;
}

static inline void run(struct sinter_job job) {
    if (sinter_run(&job) == 0) return;
    if (errno != ENOEXEC) err(1, "sinter_run");
    errx(1, "step %d is refused: %s", job.refused_step, sinter_reason_text(job.reason));
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// Does the work once, or for --seconds.
static inline void repeat(void (*work)(void), size_t items) {
    double start = now(), done = 0;
    do work(), done += items;
    while (now() < start + seconds);
    if (seconds) printf("%.0f\n", done / (now() - start));
}
