#!/bin/bash
# case: outside sinter-only
# Restarts back off, an essential program ends the pod, and what will not stop is killed.
. "$GUESTS/cli/cli.bash"

check() {
    cat >pod.toml <<'POD'
grace = "200ms"
[programs.flaky]
command = ["sh", "-c", "echo >>runs; [ $(wc -l <runs) = 3 ]"]
restart = "on-failure"
ready = { exit = true }
[programs.deaf]
command = ["sh", "-c", "trap '' TERM; touch deaf; exec sleep 100"]
ready = { command = "test -e deaf" }
[programs.job]
command = ["sh", "-c", "setsid sleep 100 & exit 7"]
after = ["flaky", "deaf"]
essential = true
POD
    exits 7 sinter up "$1"
    has 'flaky exited with status 1; restarting it in 100ms' err
    has 'flaky exited with status 1; restarting it in 200ms' err
    has 'deaf did not stop in 200ms' err
    has '1 process is left' err
    expect "" "$(pgrep -x sleep)"
}
both_ways check
