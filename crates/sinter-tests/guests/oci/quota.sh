#!/bin/bash
# case: outside sinter-only root needs=jq needs=busybox
# A pod runs as many workers as its cgroup's quota pays for.
. "$GUESTS/oci/oci.bash"

# workers MICROSECONDS: prints the workers of a pod that may run for so long in every 100 ms.
workers() (
    if is_unified; then
        echo +cpu >$CGROUPS/cgroup.subtree_control
        group=$CGROUPS/quota-$1 limit=cpu.max
    else
        group=$(echo "$HIERARCHIES" | awk '$3 ~ /(^|,)cpu(,|$)/ { print $1 }')/quota-$1 limit=cpu.cfs_quota_us
    fi
    mkdir "$group"
    echo "$1" >"$group/$limit"
    echo 0 >"$group/cgroup.procs"
    sinter run -- sh -c "touch up-$1; exec sleep 100" &
    eventually test -e "up-$1"
    sinter ps --json $! | jq '.pods[0].workers'
    kill $!
    wait $! || true
)

expect "1 1 $(($(nproc) > 1 ? 2 : 1))" "$(workers 20000) $(workers 150000) $(workers 200000)"
