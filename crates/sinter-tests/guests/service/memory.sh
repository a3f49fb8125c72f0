#!/bin/bash
# case: outside sinter-only root needs=jq needs=setpriv timeout=120
# A program that goes over its memory limit is killed with its children, and no other is.
. "$GUESTS/service/service.bash"

printf '[programs.a]\ncommand = "true"\nmemory = "64M"\n' >pod.toml
if ! sinter up --plain 2>err; then
    has 'a: .memory. needs a cgroup' err
    skip "needs cgroups that can be changed"
fi

are_ready() { sinter ps --json | jq --exit-status '[.pods[].programs[].state] == ["running", "running", "running"]' >/dev/null; }
has_settled() {
    grep -q 'killed inside the monitor' said ||
        { grep -q 'greedy was killed' said && is greedy '.state == "failed" and .processes == 0'; }
}

check() {
    mkfifo go
    cat >pod.toml <<'POD'
[programs.greedy]
command = ["sh", "-c", "setsid sleep 1001 & read -r word <go; dd if=/dev/zero of=/dev/null bs=400M count=1; exec sleep 1001"]
memory = "64M"
[programs.modest]
command = ["sh", "-c", "dd if=/dev/zero of=/dev/null bs=8M count=1 && cat /proc/self/cgroup >cgroups && exec sleep 1000"]
memory = "64M"
ready = { command = "test -s cgroups" }
[programs.free]
command = ["sh", "-c", "dd if=/dev/zero of=/dev/null bs=100M count=1 && touch free && exec sleep 1000"]
ready = { command = "test -e free" }
POD
    sinter up "$1" 2>said &
    eventually are_ready
    echo >go
    eventually has_settled
    if grep -q 'killed inside the monitor' said; then
        # As docs/faults.md says, every program dies if the kernel's kill finds a worker there.
        if wait $!; then fail "a pod whose programs were killed has succeeded"; fi
        rm go cgroups free
        check "$1"
        return
    fi
    expect "SIGKILL true" "$(field greedy '"\(.last_exit.signal) \(.last_exit.out_of_memory)"')"
    has 'greedy has gone over its memory limit' said
    eventually bash -c '! pgrep -fx "sleep 1001"'
    expect "running running" "$(field modest .state) $(field free .state)"
    has "/sinter-[0-9]+-[0-9]+$" cgroups
    sinter down
    exits 137 wait $!
}
both_ways check

cp "$(command -v sinter)" /tmp/sinter
exits 125 setpriv --reuid=65534 --regid=65534 --clear-groups /tmp/sinter up
has '^sinter: a: .memory. needs a cgroup: .*Permission denied; run it as root or with a delegated cgroup' err
