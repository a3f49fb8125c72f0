#!/bin/bash
# case: outside sinter-only root
# A program runs as its user, and can reopen its output.
. "$GUESTS/cli/cli.bash"

check() {
    cat >pod.toml <<'POD'
[programs.a]
command = ["sh", "-c", "echo $(id -un) $(id -G) $USER >/dev/stderr; cat /etc/shadow"]
user = "nobody"
POD
    exits 1 sinter up "$1"
    has '^a \| nobody 65534 nobody$' out
    has 'Permission denied' out
}
both_ways check
