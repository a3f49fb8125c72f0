#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# No host process of a container has more than the container was given.
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
. "$GUESTS/oci/oci.bash"

# Prints each different description of the host processes in a container's cgroup.
describe() {
    local pid
    for pid in $(find $CGROUPS -path "*/pod/$1/cgroup.procs" -exec cat {} + | sort -u); do
        {
            grep -E '^(Uid|Gid|Groups|Cap...|NoNewPrivs|Seccomp):' "/proc/$pid/status"
            cat "/proc/$pid/"{oom_score_adj,root/whose}
            for kind in mnt pid net ipc uts; do
                [ "/proc/$pid/ns/$kind" -ef "/proc/$(cat "$1.pid")/ns/$kind" ] || echo "another $kind namespace"
            done
            grep -ac ENGINE_SECRET "/proc/$pid/environ" || true
            find -L "/proc/$pid/fd" -mindepth 1 -maxdepth 1 -type d -exec test {}/../../../../../../../etc/passwd -ef /etc/passwd \; -print 2>/dev/null || true
        } | xargs
    done | sort -u
}

echo "== its rights"
bundle box ': >/shared/up; read line </shared/never' '.process.user = {uid: 1234, gid: 1234} | .process.oomScoreAdj = 900
    | .linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", syscalls: [{names: ["io_uring_setup", "pkey_alloc", "pkey_free", "pkey_mprotect"], action: "SCMP_ACT_ERRNO"}]}'
mkfifo -m 666 shared/never
ENGINE_SECRET=1 launch box
expect_mode box domain
eventually test -e shared/up
describe box

echo "== a process with other rights"
runtime exec --user 0 --cap CAP_CHOWN box sh -c 'id -u; grep -E "^(CapEff|Seccomp):" /proc/self/status; cat /proc/self/oom_score_adj' </dev/null

if is_sinter; then
    expect "$(cat box.pid) domains" "$(sinter ps box --json | jq -r '.pods[] | "\(.pid) \(.isolation)"')"
    if sinter exec box -- true 2>errors; then fail "the node's root was handed to a container"; fi
    grep -q "inside a container" errors
    # Once nothing runs from it, only its mount keeps the runtime's file from being written.
    exec 3<"/proc/$(cat box.pid)/exe"
    if touch -c /proc/self/fd/3 2>errors; then fail "the runtime's file can be changed"; fi
    grep -q Read-only errors
    exec 3<&-
fi
runtime delete --force box

echo "== the profile holds for calls that the kernel never sees, also once root is given up"
bundle dropping 'linux32 true; su user -c "id -u; rmdir /shared/a; grep ^Seccomp: /proc/self/status"' 'allow("SETUID") | allow("SETGID")
    | .linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", syscalls: [{names: ["rmdir"], action: "SCMP_ACT_ERRNO", errnoRet: 28},
        {names: ["personality"], action: "SCMP_ACT_ERRNO", args: [{index: 0, value: 8, op: "SCMP_CMP_EQ"}]}]}'
echo user:x:5:5::/:/bin/sh >dropping/rootfs/etc/passwd
served dropping

echo "== a user namespace"
bundle mapped 'id -u; exec sleep 1000' '.linux.namespaces += [{type: "user"}] | del(.mounts[] | select(.destination == "/shared"))
    | .linux.uidMappings = [{containerID: 0, hostID: 100000, size: 65536}] | .linux.gidMappings = .linux.uidMappings'
chown -R 100000:100000 mapped/rootfs
launch mapped
expect_mode mapped domain
eventually grep -x 0 mapped.out
grep ^Uid "/proc/$(cat mapped.pid)/status"
for user in 0 5; do runtime exec --user $user mapped sh -c 'id -u; cat /proc/self/uid_map' </dev/null; done
runtime delete --force mapped

echo "== mounts below a read-only one"
mkdir -p volume/below
mount -t tmpfs below volume/below
bundle readonly 'touch /volume/below/file' '.mounts += [{destination: "/volume", source: "../volume", options: ["rbind", "rro"]}]'
served readonly
runtime features | jq '.mountOptions | index("rro") != null'

# Not every runc knows time namespaces.
if is_sinter && [ -e /proc/self/ns/time ]; then
    bundle clocks 'sleep 0.01; cut -d . -f 1 /proc/uptime' '.linux.namespaces += [{type: "time"}]
        | .linux.timeOffsets.boottime.secs = 1000000000'
    served clocks >uptime
    (($(head -n 1 uptime) >= 1000000000)) || fail "the offset is lost: $(cat uptime)"
fi
expect_nothing_left
