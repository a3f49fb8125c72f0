// Machine code that a case writes for itself.
#pragma once

#include "case.h"

enum { PAGE = 4096, HOT = 2000 };

typedef long (*routine)(long, long, long);

// Puts code at an offset in fresh pages, which end up with this protection.
static inline unsigned char *install(const void *code, size_t size, size_t offset, int protection) {
    unsigned char *pages = MUST(mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    memset(pages, 0xcc, 2 * PAGE);
    memcpy(pages + offset, code, size);
    MUST(mprotect(pages, 2 * PAGE, protection));
    return pages + offset;
}

static inline long run(const void *code, long first) {
    return ((routine)code)(first, 0, 0);
}

// Runs code often enough to have its syscall patched. It must give the same result every time.
static inline void heat(const void *code, long first, long result) {
    for (int round = 0; round < HOT; round++) CHECK(run(code, first) == result);
}
