#!/bin/bash
# case: outside sinter-only needs=jq timeout=120
# A reload touches only what has changed, and a bad file changes nothing.
. "$GUESTS/service/service.bash"

check() {
    write_server
    echo WORD=old >vars
    {
        server same
        server changed 'env-file = "vars"' 'after = ["same"]'
        server removed 'after = ["changed"]'
    } >pod.toml
    sinter up -d "$1"
    happened "same starts,changed starts,removed starts"
    exits 0 sinter reload
    has 'nothing has changed' err

    echo WORD=new >vars
    {
        server added 'after = ["changed"]'
        server changed 'env-file = "vars"' 'after = ["same"]'
        server same 'restart = "always"'
    } >good
    # refused PATTERN: the file on standard input is refused so.
    refused() {
        cat >pod.toml
        exits 125 sinter reload
        has "$1" err
    }
    echo 'clas = "batch"' | cat good - | refused '^sinter: pod.toml:14: unknown key .clas.'
    echo 'log = "/proc/version/x"' | cat good - | refused 'no folder /proc/version'
    echo 'log = "/proc/self/none"' | cat good - | refused 'cannot write /proc/self/none'
    echo 'workers = 7' | cat - good | refused '^sinter: pod.toml:1: .workers. cannot change while the pod runs'
    happened ""

    cp good pod.toml
    (cd / && sinter reload) 2>err
    expect "updated same,changed changed,removed removed,added added" "$(cut -d ' ' -f 2- err | paste -sd ,)"
    happened "removed stops,changed stops,changed starts,added starts"
    logged 'I am changed with new' changed
    expect "0 1 0" "$(field same .restarts) $(field changed .restarts) $(field added .restarts)"
    expect "" "$(field removed .state)"

    # The new `restart` holds for the process that was left running.
    kill "$(field same .pid)"
    eventually is same '.restarts == 1 and .state == "running"'

    # A check that is removed is no longer awaited.
    echo 'sleep 1000' >serve
    kill "$(field same .pid)"
    eventually is same '.restarts == 2'
    sed -i '/same.up/d' pod.toml
    exits 0 sinter reload
    eventually is same '.state == "running"'
    sinter down
}
both_ways check
