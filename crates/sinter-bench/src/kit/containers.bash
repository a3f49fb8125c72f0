# shellcheck shell=bash
# Runs servers as the containers of one pod: under runc on Linux's side, and under the sinter-runc beside sinter.

runtime() {
    local program=(runc)
    if [ -n "$SINTER" ]; then
        echo 'allow-weak-isolation = true' >settings.toml
        program=("$SINTER-runc" --config settings.toml)
    fi
    "${program[@]}" --root "$PWD/state" "$@"
}

# container NAME TYPE COMMAND...: starts a member of the pod on the pod's cores. It has the machine's programs and this
# folder, and a seccomp profile. Sinter's options become its annotations.
container() {
    mkdir -p "$1/rootfs"
    runc spec --bundle "$1"
    jq --arg pod "$POD" --arg name "$1" --arg type "$2" --arg work "$PWD" --arg cpus "$NEAR" --arg options "$OPTIONS" \
        --arg network "$(if [ "$2" != sandbox ]; then echo "/proc/$(cat sandbox.pid)/ns/net"; fi)" '
        .process += {terminal: false, args: $ARGS.positional, cwd: $work, rlimits: []}
        | .process.capabilities[] += ["CAP_SETUID", "CAP_SETGID", "CAP_CHOWN", "CAP_DAC_OVERRIDE"]
        | .mounts += [("/usr", "/bin", "/lib", "/lib64", "/etc", $work) | {destination: ., source: ., options: ["rbind"]}]
        | .linux += {cgroupsPath: "/\($pod)-\($name)", resources: {cpu: {cpus: $cpus}}}
        | .linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", syscalls: [{names: ["keyctl"], action: "SCMP_ACT_ERRNO"}]}
        | (.linux.namespaces[] | select(.type == "network" and $network != "")).path = $network
        | .annotations = {"io.kubernetes.cri.sandbox-id": $pod, "io.kubernetes.cri.container-type": $type}
        | .annotations += ([$options | scan("--([a-z]+)=(\\S+)") | {key: "sinter.\(.[0])", value: .[1]}] | from_entries)
    ' "$1/config.json" --args -- "${@:3}" >"$1/edited"
    mv "$1/edited" "$1/config.json"
    runtime run --detach --bundle "$1" --pid-file "$1.pid" "$1" </dev/null >&2
}

delete_containers() {
    for name in $(runtime list --quiet); do runtime delete --force "$name"; done
}

# mesh SCRIPT: nginx with HAProxy as its sidecar, at 192.0.2.2. The script runs outside the pod, on the other cores.
mesh() {
    POD=sinter-bench-$SRANDOM
    trap delete_containers EXIT
    taskset -cp "$NEAR" $$ >/dev/null
    container sandbox sandbox sleep infinity
    ip link add node type veth peer name eth0 netns "$(cat sandbox.pid)"
    ip address add 192.0.2.1/24 dev node
    ip link set node up
    nsenter --target "$(cat sandbox.pid)" --net sh -ec 'ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up
        iptables -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 8002'
    container application container bash -c '. ./kit.bash; start_nginx; touch application.ready; sleep infinity'
    container sidecar container bash -c '. ./kit.bash; start_haproxy; touch sidecar.ready; sleep infinity'
    until [ -e application.ready ] && [ -e sidecar.ready ]; do sleep 0.02; done
    far "$1"
}
