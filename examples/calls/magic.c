// Lists those of the files named on standard input that start with the given bytes:
//   find /usr/bin -type f | ./magic $'\x7fELF'
#include "example.h"

struct file {
    char *path;
    char head[SINTER_MAX_BYTES];
};
enum { OPEN, READ, CLOSE, STEPS };

static const char *magic;
static size_t length, count;
static struct file *files;
static long (*results)[STEPS];

static void plainly(void) {
    for (size_t item = 0; item < count; item++) {
        int fd = open(files[item].path, O_RDONLY | O_NONBLOCK);
        results[item][OPEN] = fd < 0 ? -errno : fd;
        results[item][READ] = fd < 0 ? SINTER_SKIPPED : read(fd, files[item].head, length);
        if (fd >= 0) close(fd);
    }
}

static void as_program(void) {
    const struct sinter_step steps[STEPS] = {
        [OPEN] = {.call = SYS_openat,
                  .arguments = {SINTER_VALUE(AT_FDCWD), SINTER_FIELD(struct file, path), SINTER_VALUE(O_RDONLY)}},
        [READ] = {.call = SYS_read,
                  .arguments = {SINTER_RESULT(OPEN), SINTER_ADDRESS(struct file, head), SINTER_VALUE(length)}},
        [CLOSE] = {.call = SYS_close, .arguments = {SINTER_RESULT(OPEN)}},
    };
    run((struct sinter_job){steps, STEPS, files, sizeof *files, count, *results, 0, 0});
}

int main(int word_count, char **words) {
    if (word_count < 2 || !(magic = *take_options(words)) || (length = strlen(magic)) < 1 || length > SINTER_MAX_BYTES)
        errx(2, "usage: magic [--plain] [--seconds N] BYTES <paths");
    char **paths = read_lines(&count);
    files = allocate(count, sizeof *files);
    results = allocate(count, sizeof *results);
    for (size_t item = 0; item < count; item++) files[item].path = paths[item];
    repeat(plain ? plainly : as_program, count);
    int status = 0;
    for (size_t item = 0; item < count; item++) {
        bool matches = results[item][READ] == (long)length && memcmp(files[item].head, magic, length) == 0;
        if (results[item][OPEN] < 0) warnx("%s: %s", paths[item], strerror(-results[item][OPEN])), status = 1;
        if (matches && !seconds) puts(paths[item]);
    }
    return status;
}
