#!/bin/bash
# case: outside sinter-only needs=jq needs=redis-server
# sinter exec joins a pod, and stats and top tell which way each connection went.
. "$GUESTS/cli/cli.bash"

redis_pod
expect OK "$(head -c 100000 /dev/zero | sinter exec -- redis-cli -x set key)"
exits 5 sinter exec store -- sh -c 'exit 5'
exits 127 sinter exec -- no-such
sinter exec -- redis-cli blpop never 0 2>/dev/null &
redis-cli blpop never 0 2>/dev/null &
blocked() { sinter stats --json | jq -e '.counters.transports | .local.open == 1 and .host.open == 1' >/dev/null; }
eventually blocked

sinter stats --json >json
holds '.version == 1 and .counters.syscalls.trapped > 0' json
holds '.counters.transports | .local.connections == 2 and .local.bytes_sent > 100000 and .host.connections == 1' json
exits 0 sinter stats
has '^redis-cli +redis-server 127.0.0.1:6379 +tcp +1 .* local$' out
has '^127.0.0.1 +redis-server 127.0.0.1:6379 +tcp +1 .* host +.*outside' out
exits 0 sinter stats --prometheus
has '^sinter_connections_total\{pod="store",transport="local"\} 2$' out

exits 0 sinter top --count 2 --interval 10ms
expect 2 "$(grep -c '^redis-cli  *redis-server.* local$' out)"
sinter top --count 1 --interval 10ms --json | holds '.version == 1 and .pod == "store"'
# On a terminal it takes the alternate screen, and gives it back after `q`.
# shellcheck disable=SC2094 # The key is typed once the view is there.
{ eventually grep -qs TRANSPORT screen; printf q; } | TERM=xterm script --quiet --return --command 'sinter top' /dev/null >screen
has $'\e\\[\\?1049l' screen
kill "$pod"
wait "$pod"

sinter run --local off --stats off.json -- sh -c 'redis-server --save "" >/dev/null &
    until redis-cli shutdown 2>/dev/null; do sleep 0.05; done; wait'
holds '.counters | .transports.local.connections == 0 and (.host_reasons | keys) == ["local connections are turned off"]' off.json
