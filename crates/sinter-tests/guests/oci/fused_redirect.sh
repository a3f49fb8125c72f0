#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox needs=iptables needs=haproxy needs=curl uses=sinter-runc timeout=60
# As oci/redirect, with fused containers.
FUSED=1
. "$GUESTS/oci/redirect.sh"
