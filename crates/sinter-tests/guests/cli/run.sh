#!/bin/bash
# case: outside sinter-only needs=jq
# The options of sinter run, and what it does when the first program ends.
. "$GUESTS/cli/cli.bash"

exits 0 sinter run --stats stats.json --name 'a"b' -- true
expect "" "$(cat out err)"
holds '.version == 1 and .pod == "a\"b" and .counters.syscalls.trapped > 0' stats.json

exits 3 sinter run --grace 100ms -- sh -c 'trap "" TERM; sleep 100 & exit 3'
expect "sinter: 1 process is left: sending SIGTERM, and SIGKILL after 100ms (--wait-all waits instead)" "$(cat err)"
exits 3 sinter run --wait-all -- sh -c '{ sleep 0.2; echo late; } & exit 3'
expect late "$(cat out err)"

# A daemon gets the signals that come after its parent has ended.
sinter run --wait-all -- sh -c '(trap "echo told; exit" HUP; touch alone; while :; do sleep 0.05; done) &' >out &
eventually test -e alone
eventually sh -c "kill -HUP $!; sleep 0.1; test -s out"
wait $!

echo 'echo "no interpreter line" "$@"' >bare
exits 126 sinter run -- ./bare
chmod +x bare
exits 0 sinter run -- ./bare x
expect "no interpreter line x" "$(cat out)"
expect "" "$(pgrep sinter)"

exits 126 sinter run --name inner -- sh -c 'sinter exec inner -- true; exit'
has 'true: the caller is in that pod already' err
