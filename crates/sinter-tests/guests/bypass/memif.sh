#!/bin/bash
# Two pods with no kernel between them, in both families, asleep and polling.
# case: outside sinter-only bypass needs=redis-server
. "$GUESTS/case.bash"

seq 300000 >value
for family in '192.0.2. 24 sleep' '2001:db8:: 64 poll'; do
    read -r network prefix idle <<<"$family"
    client() { sinter run --idle "$idle" --nic memif:link --address "${network}2/$prefix" -- redis-cli -h "${network}1" "$@"; }
    sinter run --nic memif-server:link --address "${network}1/$prefix" -- redis-server --protected-mode no --save '' >log &
    eventually grep -qs 'Ready to accept' log
    expect OK "$(client -x set key <value)"
    expect "$(cat value)" "$(client get key)"
    client shutdown
    wait $!
    rm log
done
