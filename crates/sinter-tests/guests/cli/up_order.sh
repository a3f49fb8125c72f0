#!/bin/bash
# case: outside sinter-only
# Programs start when those before them are ready, and stop in reverse order.
. "$GUESTS/cli/cli.bash"

check() {
    cat >serve <<'SCRIPT'
trap 'echo "$1 stops" >>events; exit' TERM USR1
echo "$1 starts" >>events
printf 'hello from\n%s' "$1"
touch "$1.up"
while :; do sleep 0.05; done
SCRIPT
    cat >pod.toml <<'POD'
[programs.front]
command = "sh serve front"
after = ["back"]
stop = { signal = "USR1" }
log = "front.log"
[programs.back]
command = "sh serve back"
after = ["set\nup"]
ready = { command = "test -e back.up" }
[programs."set\nup"]
command = ["sh", "-c", "sleep 0.1; echo set up >>events; echo $WORD in ${PWD##*/} >&2"]
env = { WORD = "done" }
ready = { exit = true }
POD
    sinter up "$1" >out 2>err &
    eventually test -e front.up
    kill $!
    wait $!
    expect "set up,back starts,front starts,front stops,back stops" "$(paste -sd , events)"
    expect "set\\nup | done in $1,back    | hello from,back    | back" "$(paste -sd , out)"
    expect $'hello from\nfront' "$(cat front.log)"
    expect "" "$(cat err)"
}
both_ways check
