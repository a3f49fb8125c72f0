#!/bin/bash
# case: outside sinter-only needs=jq needs=curl
# When the home space is killed, its programs end as if they had been, and nothing is left behind.
. "$GUESTS/cli/cli.bash"

# Waits until the home space sleeps, since a kill in the monitor's own code ends the pod.
kill_home() {
    local space
    space=$(sinter ps --json | jq 'first(.pods[0].processes[] | select(.space == 0)).space_pid')
    until ! grep -qv '^[0-9]* (.*) S ' /proc/"$space"/task/*/stat && sleep 0.1; do sleep 0.05; done
    kill -KILL "$space"
}

# The pod's only space, and then one of two.
for script in ':>up; exec sleep 100' '(touch up; while :; do read -r <never; done) & exec sleep 100'; do
    rm -f up never
    mkfifo never
    sinter run -- sh -c "$script" 2>said &
    eventually test -e up
    kill_home
    exits 137 wait $!
    has '^sinter: .*space .* was killed' said
    expect "" "$(pgrep 'sinter|sleep')"
done

cat >pod.toml <<'POD'
[programs.server]
command = ["sh", "-c", "echo >>runs; exec sleep 100"]
restart = "always"
POD
has_run() { [ "$(wc -l <runs)" = "$1" ]; }
sinter up --metrics 127.0.0.1:9100 2>said &
for runs in 1 2; do
    eventually has_run $runs
    kill_home
done
eventually has_run 3
has 'server was killed by SIGKILL; restarting it' said

# A kill that the monitor does not survive has the supervisor start another.
pkill -KILL -P $! -x sinter-standby
eventually has_run 4
has '^sinter: the pod gets a new monitor, because its standby .* was killed by SIGKILL' said
curl --silent http://127.0.0.1:9100/metrics >page
has '^sinter_program_restarts_total.* 3$' page
has '^sinter_program_last_exit_status.* 137$' page
exits 0 sinter down
wait $!
eventually bash -c '! pgrep "sinter|sleep"'
