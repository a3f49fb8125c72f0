#!/bin/bash
# case: outside sinter-only needs=jq
# When the home space is killed, sinter says so and leaves nothing behind.
. "$GUESTS/cli/cli.bash"

sinter run -- sh -c '(touch up; sleep 100; :) & exec sleep 100' 2>said &
eventually test -e up
kill -KILL "$(sinter ps --json | jq 'first(.pods[0].processes[] | select(.space == 0)).space_pid')"
exits 125 wait $!
has '^sinter: .*home space .* was killed by SIGKILL' said
expect "" "$(pgrep 'sinter|sleep')"
