#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox needs=cc needs=setcap uses=sinter-runc timeout=60
# As oci/privileges, with fused containers.
FUSED=1
. "$GUESTS/oci/privileges.sh"
