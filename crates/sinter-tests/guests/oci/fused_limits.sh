#!/bin/bash
# case: outside root sinter-only needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# Fused containers pool their limits, and one whose limits would be lost in the pool gets a monitor of its own.
FUSED=1
. "$GUESTS/oci/oci.bash"
MIB=1048576
pool() { echo "$(($(setting sinter-sandbox memory.limit_in_bytes memory.max) / MIB))" "$(setting sinter-sandbox cpu.cfs_quota_us cpu.max | cut -d ' ' -f 1)"; }
processes() { sinter ps sandbox --json | jq -e "[.pods[].processes[] | [.program, .class]] | sort == $1" >/dev/null; }

# member NAME [JQ-EDIT]
member() {
    bundle "$1" 'exec sleep 1000' "$MEMBER | .annotations = {\"io.kubernetes.cri.sandbox-id\": \"sandbox\",
        \"io.kubernetes.cri.container-name\": \$id, \"sinter.class\": \"second=batch\"} | ${2:-.}"
    launch "$1"
}
limited() { echo ".linux.resources += {memory: {limit: $(($1 * MIB))}, cpu: {quota: $2, period: $3}}"; }

launch_sandbox
member first "$(limited 100 50000 100000)"
member second "$(limited 60 15000 50000)"
member unlimited
expect_mode first fused
expect_mode second fused
expect_mode unlimited domain
expect "160 80000" "$(pool)"
eventually processes '[["first", "normal"], ["second", "batch"]]'

runtime update --memory 200m first
expect "260 80000" "$(pool)"
if runtime update --memory -1 first 2>errors; then fail "a pooled limit was dropped"; fi
grep -q "must all have a limit" errors
runtime delete --force first
expect "60 30000" "$(pool)"
for id in second unlimited sandbox; do runtime delete --force $id; done
expect_nothing_left
