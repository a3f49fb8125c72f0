#!/bin/bash
# After more deaths than a space has keys, a new program is still fused.
# case: sinter-only keys needs=jq
. "$GUESTS/case.bash"
ulimit -c 0
for signal in KILL SEGV ABRT; do
    for _ in {1..6}; do
        status sh -c "kill -$signal \$\$"
    done
done
expect null "$(sinter ps --json | jq '.pods[0].processes[] | select(.name == "sinter") | .not_fused')"
