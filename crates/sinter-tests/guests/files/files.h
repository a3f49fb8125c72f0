// Helpers for the cases about files.
#pragma once

#include "case.h"

#include <dirent.h>
#include <limits.h>

#define NOBODY 65534

// Makes a file that holds `text`, and gives a descriptor for reading and writing it from the start.
static inline int make_file(const char *path, const char *text) {
    int file = MUST(open(path, O_RDWR | O_CREAT | O_TRUNC, 0644));
    CHECK(pwrite(file, text, strlen(text), 0) == (ssize_t)strlen(text));
    return file;
}

// What a file holds. The next call overwrites it.
static inline char *text_of(const char *path) {
    static char text[1 << 16];
    int file = MUST(open(path, O_RDONLY));
    size_t length = 0;
    for (ssize_t count; (count = MUST(read(file, text + length, sizeof text - 1 - length))) > 0;) length += count;
    close(file);
    text[length] = 0;
    return text;
}

// What a link reads, or the name of the error. The next call overwrites it.
static inline const char *link_of(const char *path) {
    static char text[PATH_MAX];
    ssize_t length = readlink(path, text, sizeof text - 1);
    if (length < 0) return errno_name(errno);
    text[length] = 0;
    return text;
}

// A formatted string that lasts for three more calls.
__attribute__((format(printf, 1, 2))) static inline char *format(const char *pattern, ...) {
    static char texts[4][PATH_MAX];
    static unsigned next;
    char *text = texts[next++ % 4];
    __builtin_va_list values;
    __builtin_va_start(values, pattern);
    vsnprintf(text, PATH_MAX, pattern, values);
    __builtin_va_end(values);
    return text;
}

static inline void show_entries(const char *path) {
    struct dirent **entries;
    int count = MUST(scandir(path, &entries, NULL, alphasort));
    for (int index = 0; index < count; index++) printf("%s/%d ", entries[index]->d_name, entries[index]->d_type);
    puts("");
}

// Prints the line of a status file that starts with `key`.
static inline void show_line(const char *path, const char *key) {
    const char *text = text_of(path), *line = strncmp(text, key, strlen(key)) ? strstr(text, format("\n%s", key)) : text;
    CHECK(line);
    line += *line == '\n';
    printf("%.*s\n", (int)strcspn(line, "\n"), line);
}

// Prints what one read gives.
static inline void show_read(int file) {
    char text[64];
    ssize_t count = read(file, text, sizeof text);
    if (count < 0) printf("read: %s\n", errno_name(errno));
    else printf("read \"%.*s\"\n", (int)count, text);
}

// Whether an open succeeds: 0, or -1 with errno.
static inline int opens(const char *path, int flags) {
    int file = open(path, flags, 0644);
    return file < 0 ? -1 : close(file);
}

static inline int mode_of(const char *path) {
    struct stat status;
    return lstat(path, &status) ? -1 : (int)status.st_mode;
}
