// Vector open and close: opens all the files that standard input names, then closes them all.
#include "example.h"

struct name { char *path; };
struct opened { long fd; };

static char **paths;
static size_t count;
static long *descriptors, *closed;

static void plainly(void) {
    for (size_t item = 0; item < count; item++)
        if ((descriptors[item] = open(paths[item], O_RDONLY)) < 0) descriptors[item] = -errno;
    for (size_t item = 0; item < count; item++) closed[item] = close(descriptors[item]);
}

static void as_program(void) {
    static const struct sinter_step open_step = {
        .call = SYS_openat,
        .arguments = {SINTER_VALUE(AT_FDCWD), SINTER_FIELD(struct name, path), SINTER_VALUE(O_RDONLY)},
    };
    static const struct sinter_step close_step = {.call = SYS_close, .arguments = {SINTER_FIELD(struct opened, fd)}};
    run((struct sinter_job){&open_step, 1, paths, sizeof(struct name), count, descriptors, 0, 0});
    run((struct sinter_job){&close_step, 1, descriptors, sizeof(struct opened), count, closed, 0, 0});
}

int main(int word_count, char **words) {
    if (word_count < 1 || *take_options(words)) errx(2, "usage: open_close [--plain] [--seconds N] <paths");
    paths = read_lines(&count);
    descriptors = allocate(count, sizeof(long));
    closed = allocate(count, sizeof(long));
    repeat(plain ? plainly : as_program, count);
    for (size_t item = 0; item < count; item++) {
        if (descriptors[item] < 0) errx(1, "%s: %s", paths[item], strerror(-descriptors[item]));
        if (closed[item] != 0) errx(1, "%s was not closed", paths[item]);
    }
    if (!seconds) printf("%zu files opened and closed\n", count);
}
