#!/bin/bash
# case: outside sinter-only
# Isolation that was asked for and is not available is an error. The default needs no keys.
. "$GUESTS/cli/cli.bash"

if grep -qw ospke /proc/cpuinfo; then skip "needs a CPU without protection keys"; fi
for level in keys strict; do
    exits 125 sinter run --isolation $level -- true
    has 'no protection keys' err
done
expect "" "$(sinter run -- true 2>&1)"
expect "" "$(sinter run --isolation none -- true 2>&1)"
