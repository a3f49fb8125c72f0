#!/bin/bash
# Limits and stops that are aimed at a container's processes from the node, where their pids are others.
# case: outside root needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# shellcheck disable=SC2016 # The quoted script is for the container.
. "$GUESTS/oci/oci.bash"

says() { [ "$(cat "shared/$1")" = "$2" ]; }
is_still() { : >"shared/$1" && sleep 0.5 && [ ! -s "shared/$1" ]; }

bundle box 'report() { while :; do ulimit -n >/shared/$1; sleep 0.05; done; }; report child & report first'
launch box
eventually test -s shared/child
declare -A pids=([first]=$(cat box.pid))
pids[child]=$(pgrep --oldest --exact sh --parent "${pids[first]}")
for name in first child; do
    prlimit --pid "${pids[$name]}" --nofile=77:77
    eventually says $name 77
    kill -STOP "${pids[$name]}"
    eventually is_still $name
    kill -CONT "${pids[$name]}"
    eventually says $name 77
done
runtime delete --force box
expect_nothing_left
