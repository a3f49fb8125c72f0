#!/bin/bash
# case: outside sinter-only needs=redis-server needs=redis-cli
# A program that listens only after it has become a daemon passes its check.
. "$GUESTS/cli/cli.bash"

check() {
    cat >pod.toml <<'POD'
[programs.daemon]
command = ["sh", "-c", "(sleep 0.3; exec redis-server --save '') &"]
ready = { tcp = 6379 }
[programs.client]
command = "redis-cli ping"
after = ["daemon"]
POD
    exits 0 sinter up "$1"
    has '^client \| PONG$' out
}
both_ways check
