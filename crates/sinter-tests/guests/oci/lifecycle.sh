#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
. "$GUESTS/oci/oci.bash"
refuses() { if runtime "$@" 2>/dev/null; then fail "$* succeeded"; fi; }
counts_beyond() { [ "$(wc -c <shared/count)" -gt "$1" ]; }

hook='{path: "/bin/sh", args: ["sh", "-c", "jq -r .id >>" + $shared + "/hooks"], env: ["PATH=/usr/bin:/bin"]}'
bundle box 'trap "echo leaving; exit 4" TERM; sleep 1000 & while :; do echo >>/shared/count; done' "
    .hooks = {prestart: [$hook], poststop: [$hook]}"
touch shared/count
runtime create --bundle box --pid-file box.pid box </dev/null >box.out
status_of box
expect "$(cat box.pid)" "$(runtime state box | jq .pid)"
refuses create --bundle box box
runtime start box
refuses start box
refuses delete box
eventually counts_beyond 0
runtime list --format json | jq -c 'map({id, status})'
runtime ps --format json box | jq length

echo "== exec"
status runtime exec --user 5:6 --env A=b --cwd /tmp box sh -c 'id; echo $A $PWD $PPID; cat /whose -; exit 9' <<<typed
refuses exec box missing

echo "== pause"
runtime pause box
status_of box
before=$(wc -c <shared/count)
refuses exec box true
runtime state box >/dev/null
expect "$before" "$(wc -c <shared/count)"
runtime resume box
eventually counts_beyond "$before"

echo "== update"
echo '{"pids": {"limit": 77}}' | runtime update --resources - box
find $CGROUPS -path '*/box/pids.max' -exec cat {} +

echo "== events"
runtime events --stats box | jq -c '[.type, .id, .data.pids.limit, .data.memory.usage.usage > 0, .data.cpu.usage.total > 0]'

echo "== kill"
runtime kill box
eventually has_stopped box
refuses kill box
runtime kill --all box 9
runtime delete box
runtime delete --force box
refuses state box
cat box.out shared/hooks

echo "== deleting one that never started, and one that is paused"
runtime create --bundle box box </dev/null >/dev/null
runtime delete box
launch box
runtime pause box
runtime delete --force box
expect_nothing_left
