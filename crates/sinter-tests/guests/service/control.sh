#!/bin/bash
# case: outside sinter-only needs=jq timeout=120
# up -d, start, stop, restart and down each touch what they name, and return when that is done.
. "$GUESTS/service/service.bash"

check() {
    write_server
    {
        server front 'after = ["back"]' 'restart = "always"'
        server back
    } >pod.toml
    # It keeps none of the caller's descriptors, or this would never return.
    expect "" "$(sinter up -d --name shop "$1" 2>&1 3>&1)"
    happened "back starts,front starts"
    exits 125 sinter up -d --name shop "$1"
    has 'a pod named shop is running already' err
    front=$(field front .pid)

    exits 0 sinter restart back
    happened "back stops,back starts"
    expect "$front running 0" "$(field front '"\(.pid) \(.state) \(.restarts)"')"
    expect "running 1 0" "$(field back '"\(.state) \(.restarts) \(.last_exit.status)"')"
    exits 0 sinter restart --pod shop front back
    happened "front stops,back stops,back starts,front starts"

    # The pod outlasts a stop of all its programs.
    exits 0 sinter stop back front
    happened "front stops,back stops"
    exits 0 sinter ps
    has '^shop +front +- .* stopped +1 +status 0$' out
    exits 0 sinter start front
    exits 0 sinter start front
    has 'front is running already' err
    happened "front starts"
    expect stopped "$(field back .state)"

    exits 125 sinter stop front bakc
    has 'no program .bakc.; did you mean .back.' err
    # A start that fails is the command's failure, and not the pod's.
    mv serve aside
    echo 'exit 4' >serve
    exits 4 sinter start back
    has 'back exited with status 4 before it was ready' err
    expect "failed running" "$(field back .state) $(field front .state)"
    mv aside serve
    exits 0 sinter start back
    exits 0 sinter down
    happened "back starts,front stops,back stops"
    exits 125 sinter down
    has 'no pod is running' err

    # A stop reaches what a shell has started, and kills what will not end.
    cat >pod.toml <<'POD'
[programs.wrapped]
command = ["sh", "-c", "sh serve inner; true"]
ready = { command = "test -e inner.up" }
stop = { grace = "1h" }
[programs.deaf]
command = ["sh", "-c", "trap '' TERM; touch deaf; exec sleep 1000"]
ready = { command = "test -e deaf" }
stop = { grace = "10ms" }
POD
    sinter up "$1" >/dev/null 2>&1 &
    eventually sinter stop deaf wrapped
    happened "inner starts,inner stops"
    expect SIGKILL "$(field deaf .last_exit.signal)"
    exits 0 sinter down $!
    wait $!

    printf '[programs.a]\ncommand = ["sh", "-c", "echo why; exit 3"]\nready = { tcp = 9 }' >pod.toml
    exits 3 sinter up -d "$1"
    has '^    why$' err
    sinter ps --json | holds '.pods == []'
}
both_ways check

sinter run --name lone -- sh -c 'touch lone; exec sleep 1000' &
eventually test -e lone
exits 125 sinter stop sleep
has 'pod lone was not started by .sinter up.' err
exits 0 sinter down lone
exits 143 wait $!
