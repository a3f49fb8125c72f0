#!/bin/bash
# case: outside sinter-only
# A reader of the output that is slow, stalls or goes away.
. "$GUESTS/cli/cli.bash"

check() {
    printf '[programs.count]\ncommand = "seq 200000"\n' >count.toml
    sinter up "$1" count.toml | (sleep 0.3 && cat) >out
    seq 200000 | sed 's/^/count | /' | cmp - out

    cat >pod.toml <<'POD'
grace = "200ms"
[programs.loud]
command = "yes"
[programs.flapping]
command = ["sh", "-c", "echo >>starts; false"]
restart = "always"
POD
    { sinter up "$1" 2>err || echo $? >code; } | head -n 1 >out
    expect 125 "$(cat code)"
    has "cannot write the programs' output: Broken pipe" err

    rm -f starts
    mkfifo stalled
    exec 3<>stalled
    sinter up "$1" >stalled 2>&1 &
    eventually awk 'END { exit NR < 3 }' starts
    [ "$1" = --plain ] || { sinter ps >out && has loud out; }
    kill $!
    exits 125 wait $!
    exec 3<&-
}
both_ways check
