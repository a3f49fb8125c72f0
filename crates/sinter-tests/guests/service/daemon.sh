#!/bin/bash
# case: outside sinter-only needs=jq timeout=120
# A daemon in a session of its own still belongs to its program: it is shown, checked, stopped and restarted as that.
. "$GUESTS/service/service.bash"

# daemon NAME [KEY...]: as `server`.
daemon() {
    server "$@" | sed 's/"sh serve/"setsid --fork sh serve/'
}

check() {
    write_server
    # shellcheck disable=SC2016 # The server's shell expands it.
    sed -i 's/ TERM$/ USR1; echo $$ >"$1.pid"/' serve
    {
        daemon back 'stop = { signal = "USR1", grace = "1h" }' 'live = { command = "test -e back.up", interval = "50ms" }'
        daemon front 'stop = { signal = "USR1", grace = "1h" }' 'after = ["back"]'
    } >pod.toml
    sinter up -d "$1"
    happened "back starts,front starts"
    eventually is back '.pid == null'
    is back '.state == "running" and .processes > 0'
    exits 0 sinter start back
    has 'back is running already' err
    exits 0 sinter restart back
    happened "back stops,back starts"
    eventually is back '.pid == null'
    eventually is front '.pid == null'
    exits 0 sinter stop front
    happened "front stops"
    is front '.state == "stopped" and .processes == 0'
    exits 0 sinter start front
    eventually is front '.pid == null'
    sinter down
    happened "front starts,front stops,back stops"

    # With --wait-all a pod in the foreground lasts as long as its daemons, and takes commands meanwhile.
    daemon back 'stop = { signal = "USR1" }' >pod.toml
    sinter up --wait-all "$1" >/dev/null &
    eventually is back '.pid == null and .state == "running"'
    exits 0 sinter restart back
    eventually is back '.pid == null'
    kill -USR1 "$(cat back.pid)"
    wait $!
    happened "back starts,back stops,back starts,back stops"

    # `live` brings a daemon back. It has passed a check since its parent ended, which shows that it is one.
    cat >pod.toml <<'POD'
[programs.back]
command = "setsid --fork sh serve back"
stop = { signal = "USR1" }
live = { command = ["sh", "-c", "test -e back.up && echo >>passed"], interval = "20ms" }
POD
    sinter up -d "$1"
    eventually is back '.pid == null'
    : >passed
    eventually awk 'END { exit NR < 2 }' passed
    kill -USR1 "$(cat back.pid)"
    eventually is back '.restarts == 1 and .pid == null'
    eventually test -e back.up
    sinter down
    happened "back starts,back stops,back starts,back stops"

    # A program that signals its parent reaches `sinter up`.
    # shellcheck disable=SC2016 # The program's shell expands it.
    printf '[programs.a]\ncommand = ["sh", "-c", "kill $PPID; exec sleep 1000"]\n' >pod.toml
    exits 0 sinter up "$1"
}
both_ways check
