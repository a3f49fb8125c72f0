// A burst of getpid: the least that a step can cost.
#include "example.h"

static long results[1024];

static void plainly(void) {
    for (size_t item = 0; item < COUNT(results); item++) results[item] = syscall(SYS_getpid);
}

static void as_program(void) {
    static const struct sinter_step step = {.call = SYS_getpid};
    run((struct sinter_job){.steps = &step, .step_count = 1, .item_count = COUNT(results), .results = results});
}

int main(int count, char **words) {
    if (count < 1 || *take_options(words)) errx(2, "usage: getpid [--plain] [--seconds N]");
    repeat(plain ? plainly : as_program, COUNT(results));
    for (size_t item = 0; item < COUNT(results); item++)
        if (results[item] != getpid()) errx(1, "item %zu got %ld", item, results[item]);
    if (!seconds) printf("%zu right answers\n", COUNT(results));
}
