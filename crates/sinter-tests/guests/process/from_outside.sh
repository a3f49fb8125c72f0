#!/bin/bash
# To the rest of the machine, a guest's pid is a process like any other.
# case: outside
. "$GUESTS/case.bash"

$RUN sh -c 'exit 7' || echo "status $?"
seq 50000 | $RUN sh -c 'tac | head -n 2'

cat >program <<'END'
trap 'echo terminated; exit 4' TERM
sleep 100 &
echo $$ $! >pids
wait $!
echo "child: $?"
touch reaped
while :; do sleep 0.02; done
END
$RUN sh program 2>/dev/null &
eventually test -s pids
read -r first child <pids
expect $! "$first"
kill -USR1 "$child"
eventually test -e reaped
eventually gone "$child"
kill "$first"
status wait "$first"
