#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# As oci/one, with fused containers.
FUSED=1
. "$GUESTS/oci/one.sh"
