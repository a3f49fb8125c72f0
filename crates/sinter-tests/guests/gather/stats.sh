#!/bin/bash
# case: outside sinter-only needs=jq needs=redis-server needs=redis-benchmark
# Under load from outside, host calls share kernel entries, and sinter stats says so.
. "$GUESTS/cli/cli.bash"

sinter doctor --json | jq -e '.features[] | select(.name == "io_uring") | .available' >/dev/null || skip "no io_uring"
sinter run -- redis-server --save '' >log &
pod=$!
eventually listens 6379
redis-benchmark -c 50 -n 3000 -t incr >/dev/null
expect 3000 "$(redis-cli get counter:__rand_int__)"
sinter stats --json | holds '.counters.host_calls | .io_uring and .calls >= 6000 and .kernel_entries < .calls'
exits 0 sinter stats
has '^ *[0-9]+ +[0-9]+ +[0-9.]+ +in use$' out
kill "$pod"
wait "$pod"
