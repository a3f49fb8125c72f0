#!/bin/bash
# case: outside sinter-only needs=jq uses=calls/programs
# The examples agree with their plain versions, a round is one kernel entry, and all works with io_uring denied.
. "$GUESTS/cli/cli.bash"

for example in getpid open_close magic disk_usage; do
    cc -Wall -Wextra -Werror -I "$GUESTS/../../../include" "$GUESTS/../../../examples/calls/$example.c" -o $example
done
for file in {1000..1127}; do echo "$file" >"f$file"; done
printf '%s\n' f1* >paths
./magic --plain 101 <paths >want
expect 10 "$(wc -l <want)"
expect "$(cat want)" "$(./magic 101 <paths)"
for style in "./disk_usage --plain" ./disk_usage "sinter run -- ./disk_usage"; do
    expect "$(du --total --block-size 1 f1* | tail -n 1 | cut -f 1)" "$($style <paths)"
done
expect "1024 right answers" "$(sinter run -- ./getpid)"
expect "128 files opened and closed" "$(sinter run -- ./open_close <paths)"

expect "$(cat want)" "$(programs without_io_uring sinter run --stats stats -- ./magic 101 <paths)"
holds '.counters.host_calls | .io_uring == false and .calls == .kernel_entries' stats
programs without_io_uring sinter doctor >out
has '^io_uring +missing' out

expect "$(cat want)" "$(sinter run --stats stats -- ./magic 101 <paths)"
if sinter doctor --json | jq -e '.features[] | select(.name == "io_uring") | .available' >/dev/null; then
    holds '.counters.host_calls | .io_uring and .calls >= 256 and .calls > 32 * .kernel_entries' stats
fi
