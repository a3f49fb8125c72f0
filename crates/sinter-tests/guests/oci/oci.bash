# shellcheck shell=bash
# For cases that drive an OCI runtime: runc on Linux's side, and sinter-runc on Sinter's.
# Sourcing this runs the case again, in pid and cgroup namespaces of its own, and removes its cgroups afterwards.
# shellcheck source-path=SCRIPTDIR/..
. "$GUESTS/case.bash"
. "$GUESTS/oci/images.bash"

CGROUPS=/sys/fs/cgroup
is_unified() { [ -e $CGROUPS/cgroup.controllers ]; }

# Prints a mount point, its type and options, and this process's cgroup there, for each hierarchy.
hierarchies() {
    local controllers path
    while IFS=: read -r _ controllers path; do
        if is_unified; then
            # A cgroup that has processes cannot give controllers to its children.
            echo "$CGROUPS cgroup2 rw /"
        elif [ -n "$controllers" ] && [ -d "$CGROUPS/${controllers#name=}" ]; then
            echo "$CGROUPS/${controllers#name=} cgroup ${controllers/name=/none,name=} $path"
        fi
    done </proc/self/cgroup
}

confine() {
    local point path group groups=() code=0 name=sinter-test-$SRANDOM
    HIERARCHIES=$(hierarchies)
    while read -r point _ _ path; do
        [ -w "$point$path" ] || skip "needs cgroups that can be changed"
        groups+=("$point$path/$name")
    done <<<"$HIERARCHIES"
    mkdir "${groups[@]}"
    for group in "${groups[@]}"; do
        if ! is_unified && [ -e "$group/cpuset.cpus" ]; then
            cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
            cat "$group/../cpuset.mems" >"$group/cpuset.mems"
        fi
    done
    export HIERARCHIES
    # Only processes of the new pid namespace enter the groups, so that it can move them all on. Its first shell is only
    # there to reap orphans.
    # shellcheck disable=SC2016
    timeout --signal KILL $((${PATIENCE:-50} * ${SINTER_TEST_SLOWNESS:-1})) unshare --pid --mount-proc --kill-child \
        bash -ec 'for group; do echo 0 >"$group/cgroup.procs"; done; unshare --cgroup bash "$0"; exit' "$0" "${groups[@]}" &
    wait $! 2>/dev/null || code=$?
    for group in "${groups[@]}"; do
        eventually find "$group" -depth -type d -exec rmdir {} + 2>/dev/null
    done
    exit $code
}

mount_own_cgroups() {
    local point type options
    umount --recursive $CGROUPS
    mount -t tmpfs cgroups $CGROUPS
    while read -r point type options _; do
        mkdir -p "$point"
        mount -t "$type" -o "$options" cgroup "$point"
    done <<<"$HIERARCHIES"
    if is_unified; then
        mkdir $CGROUPS/shell
        for pid in 1 $$; do echo "$pid" >$CGROUPS/shell/cgroup.procs; done
    fi
}

[ -n "${HIERARCHIES:-}" ] || confine
mount_own_cgroups

# Makes a cgroup with this much memory and no swap, and prints its path.
memory_cgroup() {
    local group=$CGROUPS/memory/small limit=memory.limit_in_bytes swap=memory.swappiness
    if is_unified; then
        echo +memory >$CGROUPS/cgroup.subtree_control
        group=$CGROUPS/small limit=memory.max swap=memory.swap.max
    fi
    mkdir $group && echo "$1" >$group/$limit || return
    [ ! -e $group/$swap ] || echo 0 >$group/$swap
    echo $group
}

is_sinter() { [ "$RUN" != env ]; }
RUNTIME=$(if is_sinter; then command -v sinter-runc; else command -v runc; fi)
OPTIONS=(--root "$PWD/state")
runtime() { "$RUNTIME" "${OPTIONS[@]}" "$@"; }

# A case that sets FUSED has its containers fused. The node allows the level that needs no protection keys.
if [ -n "${FUSED:-}" ] && is_sinter; then
    printf 'allow-weak-isolation = true\nallow-nic = true\n' >settings.toml
    OPTIONS+=(--config "$PWD/settings.toml")
fi

# bundle ID SCRIPT [JQ-EDIT]: a bundle whose root has the file /whose, and /shared in common with all others.
bundle() {
    make_root "$1/rootfs"
    mkdir -p -m 1777 shared
    echo "$1" >"$1/rootfs/whose"
    runc spec --bundle "$1"
    jq --arg id "$1" --arg script "$2" --arg shared "$PWD/shared" --arg fused "${FUSED:-}" '
        .process.terminal = false | .process.args = ["sh", "-c", $script] | .linux.cgroupsPath = "/pod/" + $id
        | .mounts += [{destination: "/shared", source: $shared, options: ["bind"]}]
        | if $fused != "" then .annotations["sinter.isolation"] = "none" else . end
        | def allow(capability): .process.capabilities[] += ["CAP_" + capability]; '"${3:-.}" "$1/config.json" >"$1/edited"
    mv "$1/edited" "$1/config.json"
}

# run ID: runs a bundle to its end, and prints its status.
run() { status runtime run --bundle "$1" "$1" </dev/null; }

# launch ID: starts a bundle in the background, with its output in ID.out and its pid in ID.pid.
launch() {
    runtime create --bundle "$1" --pid-file "$PWD/$1.pid" "$1" </dev/null >"$1.out" 2>&1 || fail "$(cat "$1.out")"
    runtime start "$1"
}

status_of() { runtime state "$1" | jq -r .status; }

# expect_mode ID MODE: on Sinter's side, fails unless the container runs so.
expect_mode() { if is_sinter; then expect "$2" "$(runtime state "$1" | jq -r .mode)"; fi; }
expect_served() { expect_mode "$1" "$(if [ -n "${FUSED:-}" ]; then echo fused; else echo domain; fi)"; }

# served ID: as `run`, and on Sinter's side a monitor must have served it.
served() {
    status runtime run --keep --bundle "$1" "$1" </dev/null
    expect_served "$1"
    runtime delete "$1"
}

# setting ID V1-FILE V2-FILE: prints a file of a cgroup below /pod.
setting() { if is_unified; then cat "$CGROUPS/pod/$1/$3"; else cat "$CGROUPS/${2%%.*}/pod/$1/$2"; fi; }

has_stopped() { [ "$(status_of "$1")" = stopped ]; }

# Starts a sandbox, and sets MEMBER to the edit that puts a bundle in its pod.
launch_sandbox() {
    local cri='.annotations["io.kubernetes.cri.sandbox-id"] = "sandbox" | .annotations["io.kubernetes.cri.container-type"]'
    bundle sandbox 'exec sleep 1000' "$cri = \"sandbox\""
    launch sandbox
    # shellcheck disable=SC2034 # The cases use it.
    MEMBER="$cri = \"container\" | (.linux.namespaces[] | select(.type == \"network\")).path = \"/proc/$(cat sandbox.pid)/ns/net\""
}

# in_network PID COMMAND...: runs a command on Linux, in that process's network namespace.
in_network() { nsenter --target "$1" --net "${@:2}"; }

# expect_local COUNT: on Sinter's side, fails unless the pod has made that many local connections so far.
expect_local() {
    if is_sinter; then expect "$1" "$(sinter stats --json | jq .counters.transports.local.connections)"; fi
}

has_no_pod() { ! grep -qs '^sinter-' /proc/[0-9]*/comm; }

# Fails if any state, cgroup or process of a container or a pod is left.
expect_nothing_left() {
    expect "" "$(ls -A state 2>/dev/null)"
    expect "" "$(find /run -name 'container-*' -o -name 'sinter-runc-mounts-*')"
    expect "" "$(find $CGROUPS -type d -path '*/pod/*')"
    eventually has_no_pod
}
