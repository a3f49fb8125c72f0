#!/bin/bash
# case: outside sinter-only needs=jq uses=process/prefork
# A prefork server's worker is fused in its master's place. Any other fork leaves the parent where it is.
. "$GUESTS/cli/cli.bash"

# places KIND LIST: the list has whether each process is fused, or why not, from the oldest on.
places() {
    sinter run -- prefork server "$1" >"forked-$1" 2>/dev/null &
    eventually test -s "forked-$1"
    sinter ps --json $! | holds "[.pods[0].processes | sort_by(.pid)[] | .not_fused // \"fused\"] == $2"
    kill $!
    wait $! || true
}

places master '["left its place to a child", "fused"]'
places daemon '["left its place to a child", "left its place to a child", "fused"]'
places accepting '["fused", "forked without exec"]'
places any-port '["fused", "forked without exec"]'
