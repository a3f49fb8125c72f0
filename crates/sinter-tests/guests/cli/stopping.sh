#!/bin/bash
# case: outside sinter-only
# Whoever started sinter sees its program stop and continue.
. "$GUESTS/cli/cli.bash"

state() { [ "$(ps -o state= -p "$1")" = "$2" ]; }

sinter run -- sh -c 'kill -STOP $$; echo continued' >out &
eventually state $! T
kill -CONT $!
wait $!
expect continued "$(cat out)"

# From inside the pod, too.
exits 0 sinter run -- sh -c '(until grep -q "^State:.T" /proc/$$/status; do sleep 0.02; done; kill -CONT $$) & kill -STOP $$; wait'
