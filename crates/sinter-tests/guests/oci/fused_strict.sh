#!/bin/bash
# case: outside root keys sinter-only needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# Under its second name the runtime fuses a pod, at the level `strict`, with no leave from the node's settings.
. "$GUESTS/oci/oci.bash"
ln -s "$RUNTIME" sinter-runc-fused
RUNTIME=$PWD/sinter-runc-fused

bundle box 'echo ran; exec sleep 1000' '.annotations["io.kubernetes.cri.sandbox-id"] = "pod"'
launch box
expect_mode box fused
eventually grep -qx ran box.out
expect strict "$(sinter ps pod --json | jq -r '.pods[].isolation')"
runtime delete --force box
expect_nothing_left
