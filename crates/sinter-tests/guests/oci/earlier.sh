#!/bin/bash
# case: outside root sinter-only needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# Containers whose records are as version 0.1.0 wrote them can be queried, killed and deleted, with no word to their monitor.
FUSED=1
. "$GUESTS/oci/oci.bash"

for id in first second; do
    bundle $id 'exec sleep 1000' '.annotations["io.kubernetes.cri.sandbox-id"] = "pod" | .linux.namespaces -= [{type: "network"}]'
    launch $id
done
for id in first second; do
    jq '{version, pod, init, cgroup, rootfs, fuse}' state/$id/sinter.json >record
    mv record state/$id/sinter.json
done
rm state/@pod/socket

expect "first running fused second running fused" "$(runtime list --format json | jq -r 'map(.id, .status, .mode) | join(" ")')"
expect "[$(cat first.pid)]" "$(runtime ps --format json first)"
if runtime exec first true 2>errors; then fail "exec succeeded"; fi
grep -q "restart its pod" errors
runtime kill first KILL
eventually has_stopped first
runtime delete first
expect running "$(status_of second)"
runtime delete --force second
expect_nothing_left
