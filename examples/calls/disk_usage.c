// Prints how many bytes the files named on standard input take on their disks:
//   find /usr/include | ./disk_usage
#include "example.h"

struct file {
    char *path;
    struct stat status;
};
enum { STAT, SUM, STEPS };

static size_t count;
static struct file *files;
static long blocks, (*results)[STEPS];

static void plainly(void) {
    blocks = 0;
    for (size_t item = 0; item < count; item++) {
        results[item][STAT] = lstat(files[item].path, &files[item].status) == 0 ? 0 : -errno;
        if (results[item][STAT] == 0) blocks += files[item].status.st_blocks;
    }
}

static void as_program(void) {
    const struct sinter_step steps[STEPS] = {
        [STAT] = {.call = SYS_newfstatat,
                  .arguments = {SINTER_VALUE(AT_FDCWD), SINTER_FIELD(struct file, path), SINTER_ADDRESS(struct file, status),
                                SINTER_VALUE(AT_SYMLINK_NOFOLLOW)}},
        [SUM] = {.call = SINTER_ADD,
                 .arguments = {SINTER_VALUE(&blocks), SINTER_FIELD(struct file, status.st_blocks)},
                 .condition = SINTER_IF_SUCCEEDED(STAT)},
    };
    blocks = 0;
    run((struct sinter_job){steps, STEPS, files, sizeof *files, count, *results, 0, 0});
}

int main(int word_count, char **words) {
    if (word_count < 1 || *take_options(words)) errx(2, "usage: disk_usage [--plain] [--seconds N] <paths");
    char **paths = read_lines(&count);
    files = allocate(count, sizeof *files);
    results = allocate(count, sizeof *results);
    for (size_t item = 0; item < count; item++) files[item].path = paths[item];
    repeat(plain ? plainly : as_program, count);
    int status = 0;
    for (size_t item = 0; item < count; item++)
        if (results[item][STAT] < 0) warnx("%s: %s", paths[item], strerror(-results[item][STAT])), status = 1;
    if (!seconds) printf("%ld\n", blocks * 512);
    return status;
}
