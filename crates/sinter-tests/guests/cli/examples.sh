#!/bin/bash
# case: outside sinter-only needs=nginx needs=node needs=redis-server needs=haproxy needs=jq needs=curl timeout=90
# The example pods work as they are, with the connections inside a domain off the kernel.
. "$GUESTS/cli/cli.bash"

cp -r "$GUESTS"/../../../examples/* .

sinter up web >log 2>err &
eventually listens 8443
expect "You are visitor 1." "$(curl -sS --cacert web/state/certificate.pem https://localhost:8443/)"
# As root, nginx's worker gives up its rights, and so has a domain of its own.
# shellcheck disable=SC2016
sinter stats web --json | holds '[.processes[] | select(.domain == 0) | .pid] as $fused |
    [.connections[] | select((.accepted | not) and (.pid | IN($fused[]))) | .transport] | unique == ["local"]'
kill $!
wait $!

sinter up sidecar >log 2>>err &
eventually listens 8090
curl -sS http://localhost:8090/hello | holds '.path == "/hello" and (.id | length) == 36'
kill $!
wait $!
has '^proxy +\| .*GET /hello' log
expect "" "$(cat err)"
