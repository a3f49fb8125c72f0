#!/bin/bash
# A pod runs under `ulimit -v`, and names that limit where it cannot.
# case: outside sinter-only
# shellcheck disable=SC2016,SC2086 # The single quotes are meant, and $RUN is several words.
. "$GUESTS/case.bash"

job='echo $(ulimit -v) | cat'
for kib in 4000000 500000 100000; do
    expect $kib "$(ulimit -v $kib && $RUN sh -c "$job")"
done
if [ "$(ulimit -Hs)" = unlimited ]; then
    expect 500000 "$(ulimit -s unlimited -v 500000 && $RUN sh -c "$job")"
fi

# The monitor's memory does not count against a program's soft limit.
expect 40000 "$(ulimit -Sv 40000 && $RUN sh -c "$job")"

expect 'sinter: the monitor cannot start: there is no room for its memory; `ulimit -v` is 60000 KiB
status 125' "$(ulimit -v 60000 && status $RUN true 2>&1)"
