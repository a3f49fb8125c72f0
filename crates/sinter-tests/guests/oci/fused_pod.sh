#!/bin/bash
# case: outside notices root needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# As oci/pod, with fused containers.
FUSED=1
. "$GUESTS/oci/pod.sh"
