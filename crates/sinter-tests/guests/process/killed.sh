#!/bin/bash
# When `sinter` is killed, no process of the pod is left.
# case: outside sinter-only
. "$GUESTS/case.bash"

# Only init and this script.
alone() {
    local processes=(/proc/[0-9]*)
    [ ${#processes[@]} = 2 ]
}

$RUN sh -c 'sleep 100 & setsid sleep 100 & (while :; do :; done) & (touch ready; sleep 100; :) & wait' &
eventually test -e ready
kill -KILL $!
wait $! || expect 137 $?
eventually alone
