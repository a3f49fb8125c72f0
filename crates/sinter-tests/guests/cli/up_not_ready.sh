#!/bin/bash
# case: outside sinter-only
# A program that never becomes ready ends the pod with its last lines.
. "$GUESTS/cli/cli.bash"

check() {
    cat >pod.toml <<'POD'
[programs.first]
command = ["sh", "-c", "seq 30; touch printed; exec sleep 100"]
ready = { command = "test -e printed" }
log = "log"
[programs.mute]
command = ["sh", "-c", "seq 30; exit 3"]
after = ["first"]
ready = { tcp = 9, timeout = "20s" }
[programs.never]
command = "touch never"
after = ["mute"]
POD
    exits 3 sinter up "$1"
    has 'mute exited with status 3 before it was ready' err
    expect "$(seq 21 30)" "$(tail -n +2 err | tr -d ' ')"
    test ! -e never

    printf '[programs.a]\ncommand="sleep 100"\nready={unix="none",timeout="100ms"}' >slow.toml
    exits 1 sinter up "$1" slow.toml
    has 'a is not ready after 100ms of waiting for a listener on .*/none; it printed nothing' err
}
both_ways check
