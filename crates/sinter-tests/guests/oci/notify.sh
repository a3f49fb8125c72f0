#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox uses=sinter-runc uses=oci/agent timeout=60
# A seccomp agent gets the filter of each process, and answers its calls.
. "$GUESTS/oci/oci.bash"

agent serve >messages &
eventually test -S agent
bundle box 'rmdir /shared; exec sleep 1000' '.linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", listenerMetadata: "note",
    listenerPath: "'"$PWD/agent"'", syscalls: [{names: ["rmdir"], action: "SCMP_ACT_NOTIFY"}]}'
launch box
expect_mode box plain
eventually grep space box.out
status runtime exec box rmdir /tmp </dev/null 2>&1
jq -c --argjson first "$(cat box.pid)" '[.fds, .metadata, .state.id, .pid == $first, .state.pid == $first]' messages
runtime delete --force box
expect_nothing_left
