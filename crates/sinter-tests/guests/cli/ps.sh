#!/bin/bash
# case: outside sinter-only needs=jq
# sinter ps shows pods and why a process is not fused, and a restarted program is fused again.
. "$GUESTS/cli/cli.bash"

cat >pod.toml <<'POD'
name = "a\"\u001b\npod"
[programs]
again = { command = ["sh", "-c", "echo $$ >>pids; exec sleep 100"], restart = "always" }
apart = { command = ["sh", "-c", "touch apart; exec sleep 100"], fuse = false }
POD
sinter up 2>/dev/null &
up=$!
asleep() { sinter ps --json | jq -e '[.pods[].processes[] | select(.name == "sleep")] | length == 2' >/dev/null; }
eventually asleep
kill "$(cat pids)"
eventually awk 'END { exit NR < 2 }' pids
eventually asleep

sinter ps --json >json
holds '.version == 1 and .pods[0].name == "a\"\u001b\npod" and .pods[0].pid == '$up json
holds '.pods[0].processes[] | select(.program == "again") | .pid == '"$(tail -n 1 pids)"' and .space == 0
    and .not_fused == null and .command == ["sleep", "100"] and .memory_bytes > 100000 and .cpu_ns > 0' json
exits 0 sinter ps $up
expect 3 "$(wc -l <out)"
has 'apart .* no: .*fuse' out
sinter stats --prometheus >metrics
has '^sinter_process_fused\{pod="a\\"\\\\u\{1b\}\\\\npod",program="apart",pid="[0-9]+"\} 0$' metrics

sinter run --name other -- sleep 100 &
eventually sinter ps other >/dev/null 2>&1
exits 125 sinter stats
has '2 pods could be meant' err
exits 125 sinter stats othre
has 'did you mean .other.' err

# What a killed pod leaves does no harm.
kill -KILL $!
wait $! || true
exits 0 sinter stats
kill $up
wait $up
sinter ps --json | holds '.pods == []'
