// Call programs: a few syscalls, run for each of many items. See docs/call-programs.md.
//
// In a Sinter pod the monitor runs a program, with one kernel entry for a step of 64 items. Anywhere else this header
// runs it with ordinary syscalls, in the same order and with the same results. x86-64 Linux; nothing to link.
// Needs _DEFAULT_SOURCE or _GNU_SOURCE. Names that end in an underscore are private.
//
// SPDX-License-Identifier: MIT OR Apache-2.0
#ifndef SINTER_CALLS_H
#define SINTER_CALLS_H

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SINTER_MAX_STEPS = 16, SINTER_MAX_ITEMS = 1 << 24, SINTER_MAX_BYTES = 64, SINTER_GROUP = 64 };
enum { SINTER_MAX_REPEATS = 1024 };
// Steps that are no syscalls. SINTER_ADD takes the address of a long, and a number to add to it. SINTER_REPEAT takes two
// constants: it runs the steps from the first on again while its condition holds, at most as many times as the second says.
enum { SINTER_ADD = -1, SINTER_REPEAT = -2 };
// The result of a step that did not run.
#define SINTER_SKIPPED (-ECANCELED)

// An argument: a constant, a long or pointer in the item, the address of a member of the item, or an earlier step's
// result. A step is skipped if a step whose result it takes has failed or was skipped.
struct sinter_argument { size_t source, value; };
#define SINTER_VALUE(value) {0, (size_t)(value)}
#define SINTER_FIELD(type, member) {1, offsetof(type, member)}
#define SINTER_ADDRESS(type, member) {2, offsetof(type, member)}
#define SINTER_RESULT(step) {3, (step)}

// A step is skipped unless its condition holds. None holds of a step that was skipped.
struct sinter_condition { size_t test, step; const void *bytes; size_t length; };
#define SINTER_IF_SUCCEEDED(step) {1, (step), NULL, 0}
#define SINTER_IF_FAILED(step) {2, (step), NULL, 0}
// A read succeeded, and what it read starts with these bytes, or does not.
#define SINTER_IF_READ(step, bytes, length) {3, (step), (bytes), (length)}
#define SINTER_IF_READ_OTHER(step, bytes, length) {4, (step), (bytes), (length)}
// Its result is above 0, as that of a read before the end.
#define SINTER_IF_POSITIVE(step) {5, (step), NULL, 0}

struct sinter_step {
    long call;
    struct sinter_argument arguments[4];
    struct sinter_condition condition;
};

enum sinter_reason {
    SINTER_SIZE = 1, SINTER_UNKNOWN_CALL, SINTER_MALFORMED, SINTER_NOT_EARLIER,
    SINTER_OUTSIDE_ITEM, SINTER_FOREIGN_MEMORY, SINTER_NOT_A_POINTER, SINTER_NOT_A_READ,
};

struct sinter_job {
    const struct sinter_step *steps;
    size_t step_count;
    void *items;
    size_t item_size, item_count;
    // Gets results[item * step_count + step]: the call's value, minus an errno, or SINTER_SKIPPED.
    long *results;
    // Set by a refusal. The step is -1 if the job as a whole is at fault.
    int refused_step, reason;
};

static inline const char *sinter_reason_text(int reason) {
    switch (reason) {
    case SINTER_SIZE: return "a count or a length is out of bounds";
    case SINTER_UNKNOWN_CALL: return "programs may not make this call";
    case SINTER_MALFORMED: return "an argument or a condition is not one that the call takes";
    case SINTER_NOT_EARLIER: return "it refers to a step that is not an earlier one";
    case SINTER_OUTSIDE_ITEM: return "it reaches outside the item";
    case SINTER_FOREIGN_MEMORY: return "it points outside the caller's memory";
    case SINTER_NOT_A_POINTER: return "it uses a result as a pointer";
    case SINTER_NOT_A_READ: return "it tests the bytes of a step that reads none";
    default: return "unknown reason";
    }
}

// A letter for each argument: number, constant, path, buffer (its length is next), stat, total.
static inline const char *sinter_uses_(long call) {
    switch (call) {
    case SINTER_ADD: return "tn";
    case SINTER_REPEAT: return "cc";
    case SYS_getpid: return "";
    case SYS_close: return "n";
    case SYS_fstat: return "ns";
    case SYS_lseek: return "nnn";
    case SYS_read: case SYS_write: return "nbn";
    case SYS_pread64: case SYS_pwrite64: return "nbnn";
    case SYS_openat: return "npnn";
    case SYS_newfstatat: return "npsn";
    default: return NULL;
    }
}

// With MS_ASYNC, msync only checks that a range is mapped.
static inline int sinter_mapped_(size_t address, size_t length) {
    const size_t user_end = (size_t)1 << 47;
    if (length == 0) return 1;
    return address < user_end && length < user_end &&
           syscall(SYS_msync, address & ~(size_t)4095, length + (address & 4095), MS_ASYNC) == 0;
}

static inline int sinter_in_item_(const struct sinter_job *job, size_t offset, size_t length) {
    return offset <= job->item_size && length <= job->item_size - offset;
}

static inline int sinter_check_arguments_(const struct sinter_job *job, size_t index) {
    const struct sinter_argument *given = job->steps[index].arguments;
    const char *uses = sinter_uses_(job->steps[index].call);
    if (!uses) return SINTER_UNKNOWN_CALL;
    for (size_t at = 0; at < 4; at++) {
        size_t source = given[at].source, value = given[at].value;
        if (source > 3 || (at >= strlen(uses) && (source | value))) return SINTER_MALFORMED;
        if (source == 1 && !sinter_in_item_(job, value, sizeof(long))) return SINTER_OUTSIDE_ITEM;
        if (source == 3 && value >= index) return SINTER_NOT_EARLIER;
    }
    for (size_t at = 0; uses[at]; at++) {
        size_t source = given[at].source, value = given[at].value, length = 1;
        if (uses[at] == 'n' && source == 2) return SINTER_MALFORMED;
        if ((uses[at] == 'c' && source != 0) || (uses[at] == 't' && source == 1)) return SINTER_MALFORMED;
        if (uses[at] == 'n' || uses[at] == 'c') continue;
        if (uses[at] == 't') length = sizeof(long);
        if (uses[at] == 's') length = sizeof(struct stat);
        if (uses[at] == 'b' && given[at + 1].source == 0) length = given[at + 1].value;
        if (source == 0 && !sinter_mapped_(value, length)) return SINTER_FOREIGN_MEMORY;
        if (source == 2 && !sinter_in_item_(job, value, length)) return SINTER_OUTSIDE_ITEM;
        if (source == 3) return SINTER_NOT_A_POINTER;
    }
    return 0;
}

static inline int sinter_check_loop_(const struct sinter_job *job, size_t index) {
    const struct sinter_argument *given = job->steps[index].arguments;
    if (job->steps[index].call != SINTER_REPEAT) return 0;
    if (given[0].value >= index) return SINTER_NOT_EARLIER;
    if (given[1].value > SINTER_MAX_REPEATS) return SINTER_SIZE;
    for (size_t step = given[0].value; step < index; step++)
        if (job->steps[step].call == SINTER_REPEAT) return SINTER_MALFORMED;
    return 0;
}

static inline int sinter_check_condition_(const struct sinter_job *job, size_t index) {
    const struct sinter_condition *condition = &job->steps[index].condition;
    if (condition->test > 5) return SINTER_MALFORMED;
    if (condition->test > 0 && condition->step >= index) return SINTER_NOT_EARLIER;
    if (condition->test < 3 || condition->test == 5) return 0;
    long call = job->steps[condition->step].call;
    if (call != SYS_read && call != SYS_pread64) return SINTER_NOT_A_READ;
    if (condition->length < 1 || condition->length > SINTER_MAX_BYTES) return SINTER_SIZE;
    return sinter_mapped_((size_t)condition->bytes, condition->length) ? 0 : SINTER_FOREIGN_MEMORY;
}

// Gives the reason for a refusal, or 0.
static inline int sinter_verify_(struct sinter_job *job) {
    size_t steps = job->step_count, items = job->item_count;
    job->refused_step = -1;
    if (steps < 1 || steps > SINTER_MAX_STEPS || items > SINTER_MAX_ITEMS) return SINTER_SIZE;
    if (items && job->item_size > (size_t)-1 / items) return SINTER_SIZE;
    if (!sinter_mapped_((size_t)job->steps, steps * sizeof *job->steps) ||
        !sinter_mapped_((size_t)job->items, items * job->item_size) ||
        !sinter_mapped_((size_t)job->results, items * steps * sizeof(long)))
        return SINTER_FOREIGN_MEMORY;
    for (size_t index = 0; index < steps; index++) {
        int reason = sinter_check_arguments_(job, index);
        if (!reason) reason = sinter_check_loop_(job, index);
        if (!reason) reason = sinter_check_condition_(job, index);
        if (reason) return job->refused_step = (int)index, reason;
    }
    return 0;
}

static inline long sinter_argument_(struct sinter_argument argument, size_t item, const long *results) {
    long value = (long)argument.value;
    if (argument.source == 1) memcpy(&value, (const void *)(item + argument.value), sizeof value);
    return argument.source == 2 ? (long)(item + argument.value) : argument.source == 3 ? results[value] : value;
}

static inline int sinter_holds_(const struct sinter_job *job, struct sinter_condition is, size_t item,
                                const long *results) {
    if (is.test == 0) return 1;
    long result = results[is.step];
    if (is.test == 2) return result < 0 && result != SINTER_SKIPPED;
    if (is.test == 5) return result > 0;
    if (is.test == 1 || result < 0) return result >= 0;
    const void *found = (const void *)sinter_argument_(job->steps[is.step].arguments[1], item, results);
    return ((size_t)result >= is.length && memcmp(found, is.bytes, is.length) == 0) == (is.test == 3);
}

static inline long sinter_step_(const struct sinter_job *job, const struct sinter_step *step, size_t index) {
    const long *results = job->results + index * job->step_count;
    size_t item = (size_t)job->items + index * job->item_size;
    long values[4];
    if (!sinter_holds_(job, step->condition, item, results)) return SINTER_SKIPPED;
    for (int at = 0; at < 4; at++) {
        values[at] = sinter_argument_(step->arguments[at], item, results);
        if (step->arguments[at].source == 3 && values[at] < 0) return SINTER_SKIPPED;
    }
    if (step->call == SINTER_ADD) {
        unsigned long total;
        memcpy(&total, (void *)values[0], sizeof total);
        total += (unsigned long)values[1];
        memcpy((void *)values[0], &total, sizeof total);
        return 0;
    }
    if (step->call == SYS_openat) values[2] |= O_NONBLOCK | O_NOCTTY;
    long result = syscall(step->call, values[0], values[1], values[2], values[3]);
    return result == -1 ? -errno : result;
}

// Runs a step for the `count` items from `first` on. The result of SINTER_REPEAT counts the item's turns.
static inline void sinter_round_(const struct sinter_job *job, size_t index, size_t first, size_t count) {
    const struct sinter_step *step = &job->steps[index];
    const size_t stride = job->step_count, end = first + count;
    for (size_t item = first; item < end; item++)
        job->results[item * stride + index] = step->call == SINTER_REPEAT ? 0 : sinter_step_(job, step, item);
    int goes_on = step->call == SINTER_REPEAT;
    for (long turn = 0; goes_on && turn < (long)step->arguments[1].value; turn++) {
        goes_on = 0;
        for (size_t item = first; item < end; item++) {
            long *results = job->results + item * stride;
            if (results[index] == turn && sinter_holds_(job, step->condition, (size_t)job->items + item * job->item_size, results))
                results[index]++, goes_on = 1;
        }
        for (size_t again = step->arguments[0].value; again < index; again++)
            for (size_t item = first; item < end; item++)
                if (job->results[item * stride + index] > turn)
                    job->results[item * stride + again] = sinter_step_(job, &job->steps[again], item);
    }
}

// Like sinter_run, always with ordinary syscalls.
static inline int sinter_run_plainly(struct sinter_job *job) {
    if ((job->reason = sinter_verify_(job))) return errno = ENOEXEC, -1;
    for (size_t first = 0, left = job->item_count, count; left; first += count, left -= count) {
        count = left < SINTER_GROUP ? left : (size_t)SINTER_GROUP;
        for (size_t step = 0; step < job->step_count; step++) sinter_round_(job, step, first, count);
    }
    return 0;
}

// Runs every step for every item, and gives 0 whatever their results are. Gives -1 with errno ENOEXEC if the program is
// refused: then none of it has run, and refused_step and reason say why.
static inline int sinter_run(struct sinter_job *job) {
    const long option = 0x53494e54, version = 1;
    struct sinter_job rest = *job;
    for (;;) {
        long done = syscall(SYS_prctl, option, version, &rest, 0L, 0L);
        if (done == -1 && errno != ENOEXEC && errno != EFAULT) return sinter_run_plainly(job);
        if (done == -1) return job->refused_step = rest.refused_step, job->reason = rest.reason, -1;
        // A signal ends the call early, so that its handler runs.
        if ((rest.item_count -= (size_t)done) == 0) return 0;
        rest.items = (void *)((size_t)rest.items + (size_t)done * rest.item_size);
        rest.results += (size_t)done * rest.step_count;
    }
}

#endif
