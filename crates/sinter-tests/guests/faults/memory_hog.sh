#!/bin/bash
# case: outside root needs=redis-server needs=redis-cli
# The OOM killer ends a program that outgrows the pod's cgroup, and not its neighbours.
. "$GUESTS/oci/oci.bash"

group=$(memory_cgroup 200M)
(
    echo 0 >"$group/cgroup.procs"
    # shellcheck disable=SC2016 # The pod's shell expands it.
    $RUN bash -c '. "$GUESTS/case.bash"
        redis-server --save "" >log &
        eventually redis-cli set kept value
        status dd if=/dev/zero of=/dev/null bs=400M count=1
        redis-cli get kept
        redis-cli shutdown
        wait' 2>/dev/null
)
