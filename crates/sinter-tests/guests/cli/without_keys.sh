#!/bin/bash
# case: outside sinter-only
# Isolation that was asked for and is not available is an error. By default it is a warning.
. "$GUESTS/cli/cli.bash"

if grep -qw ospke /proc/cpuinfo; then skip "needs a CPU without protection keys"; fi
for level in keys strict; do
    exits 125 sinter run --isolation $level -- true
    has 'no protection keys' err
done
sinter run -- true 2>err
has 'no protection keys, so programs are not isolated' err
expect "" "$(sinter run --isolation none -- true 2>&1)"
