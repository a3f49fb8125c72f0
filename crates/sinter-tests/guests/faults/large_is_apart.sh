#!/bin/bash
# case: outside sinter-only needs=jq uses=faults/large
# Memory that a program can write to moves it to a space of its own. What it has only reserved does not.
. "$GUESTS/cli/cli.bash"

# place WAY: prints why a program that grows in that way is not fused.
place() {
    sinter run -- large grows "$1" >"$1.out" 2>/dev/null &
    eventually test -s "$1.out"
    sinter ps --json $! | jq -r '.pods[0].processes[0].not_fused'
    kill $!
    wait $! || true
}

for way in mmap steps shared brk mprotect mremap; do expect "$way: it has grown large" "$way: $(place $way)"; done
for way in reserve reuse threads; do expect "$way: null" "$way: $(place $way)"; done
