#!/bin/bash
# A port that the firewall has closed opens only to the peers that --nic-allow names. The rest meet the firewall.
# case: outside sinter-only root needs=ip needs=ethtool needs=nft needs=busybox needs=curl needs=jq
. "$GUESTS/case.bash"
. "$GUESTS/bypass/link.bash"

fetch_from() { far curl -s --interface "$1" 192.0.2.1/page; }
serves() { [ "$(fetch_from "$1")" = hello ]; }

join_far
far ip address add 192.0.2.3/24 dev far0
echo hello >page
nft 'add table ip guard; add chain ip guard in { type filter hook input priority 0; };
    add rule ip guard in tcp dport 80 reject with tcp reset'
expect 'status 125' "$(status sinter run --nic near0 -- true 2>error)"
grep -q 'firewall.*"guard".*--nic-allow' error || fail "$(cat error)"
expect 'status 1' "$(status sinter doctor --nic near0 | tee report | tail -n 1)"
grep -q 'nic: .*firewall' report || fail "$(cat report)"

cat >pod.toml <<'END'
nic = "near0"
nic-allow = ["192.0.2.2", "2001:db8::/64"]
stats = "counters"
[programs.web]
command = ["busybox", "httpd", "-f", "-p", "80"]
END
sinter up >log 2>&1 &
eventually serves 192.0.2.2
expect 'status 7' "$(status fetch_from 192.0.2.3)"
nft flush ruleset
serves 192.0.2.3
kill $!
wait $! || true
jq -e '.counters.transports | .bypass.connections >= 1 and .host.connections == 1' counters >/dev/null || fail "$(cat counters)"
