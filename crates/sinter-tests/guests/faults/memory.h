// For cases that weigh a pod with many connections.
#pragma once

#include "case.h"

#include <dirent.h>
#include <sys/resource.h>

// The memory of all processes that the case has started, with shared pages counted once.
static inline long memory_kib(void) {
    long total = 0, value;
    DIR *processes = opendir("/proc");
    for (struct dirent *entry; (entry = readdir(processes));) {
        char path[300], line[200];
        snprintf(path, sizeof path, "/proc/%s/smaps_rollup", entry->d_name);
        FILE *file = atoi(entry->d_name) > getpid() ? fopen(path, "r") : NULL;
        while (file && fgets(line, sizeof line, file))
            if (sscanf(line, "Pss_Anon: %ld", &value) == 1 || sscanf(line, "Pss_Shmem: %ld", &value) == 1) total += value;
        if (file) fclose(file);
    }
    closedir(processes);
    return total;
}

// Raises the limit on descriptors as far as it goes, and skips the case if that is below `count`.
static inline void allow_descriptors(rlim_t count) {
    struct rlimit limit;
    MUST(getrlimit(RLIMIT_NOFILE, &limit));
    if (limit.rlim_max < count) skip("needs a higher hard limit on descriptors");
    limit.rlim_cur = limit.rlim_max;
    MUST(setrlimit(RLIMIT_NOFILE, &limit));
}
