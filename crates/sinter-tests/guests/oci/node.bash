# shellcheck shell=bash
# What scripts/test-node runs, as a unit of the emulated node's systemd.
# shellcheck source-path=SCRIPTDIR/..
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
. "$GUESTS/case.bash"
CGROUP=/sys/fs/cgroup/kubepods.slice/kubepods-pod.slice/cri-box.scope
runtime() { "$RUNTIME" --root "$PWD/state" --systemd-cgroup "$@"; }
inside() { runtime exec box sh -c "$1" </dev/null 2>&1; }
limits() { (cd $CGROUP && cat cpu.max cpuset.cpus memory.max memory.swap.max memory.oom.group pids.max | xargs); }
expect_mode() { [ "$RUNTIME" = runc ] || expect "$1" "$(runtime state box | jq -r .mode)"; }
has_stopped() { [ "$(runtime state box | jq -r .status)" = stopped ]; }

# The first is made as the engines make theirs. The second has a rule that only a real exec meets.
apparmor_parser --replace --skip-cache <<'END'
profile docker-default flags=(attach_disconnected,mediate_deleted) {
    network, capability, file, umount, deny mount, deny /secret r,
    signal (receive) peer=unconfined, signal (send,receive) peer=docker-default,
    ptrace (trace,read,tracedby,readby) peer=docker-default,
}
profile custom flags=(attach_disconnected) { network, capability, file, signal, ptrace, deny /forbidden x, }
END

mkdir -p box/rootfs/bin
cp "$(command -v busybox)" box/rootfs/bin/
cp box/rootfs/bin/busybox box/rootfs/forbidden
chroot box/rootfs /bin/busybox --install -s /bin
echo hidden >box/rootfs/secret
runc spec --bundle box
mv box/config.json usual.json

# launch PROFILE: starts a container as the kubelet has it made.
launch() {
    jq --arg profile "$1" '.process += {terminal: false, args: ["sleep", "1000"], apparmorProfile: $profile}
        | .process.capabilities[] += ["CAP_MKNOD"] | .linux.cgroupsPath = "kubepods-pod.slice:cri:box"
        | .linux.resources += {cpu: {shares: 512, quota: 90000, period: 100000, cpus: "0"}, pids: {limit: 1000},
            memory: {limit: 67108864, swap: 67108864}, unified: {"memory.oom.group": "1"}}' usual.json >box/config.json
    runtime create --bundle box box </dev/null >box.out 2>&1 || fail "$(cat box.out)"
    runtime start box
}

scene() {
    launch docker-default
    expect_mode domain
    echo "== AppArmor and devices"
    inside 'cat /secret; mknod /dev/other c 1 11 && head -c 0 /dev/other; head -c 2 /dev/zero | wc -c'
    sed 's|.*|/proc/&/attr/apparmor/current|' $CGROUP/cgroup.procs | xargs cat 2>/dev/null | sort -u || true

    echo "== limits"
    limits
    runtime pause box
    runtime resume box
    runtime events --stats box | jq -c '[.data.memory.usage.limit, .data.cpu.usage.total > 0]'

    echo "== an OOM kill ends the whole container"
    inside 'dd if=/dev/zero of=/dev/null bs=200M count=1' >/dev/null || true
    eventually has_stopped
    runtime delete box
    eventually test ! -e $CGROUP

    echo "== a profile of its own"
    launch custom
    expect_mode plain
    inside '/forbidden; cat /proc/self/attr/apparmor/current'
    runtime delete --force box
    eventually test ! -e $CGROUP
}

RUNTIME=runc scene | tee linux
RUNTIME=sinter-runc scene | tee sinter
diff linux sinter

# Older releases of runc lose values here, so it is no oracle.
echo "== updates of one value, and a reload"
RUNTIME=sinter-runc
launch docker-default
runtime update --cpu-share 1024 box
runtime update --pids-limit 2000 box
expect "90000 100000 0 67108864 0 1 2000" "$(limits)"
systemctl daemon-reload
expect "90000 100000 0 67108864 0 2000" "$(limits | cut -d ' ' -f 1-5,7)"
runtime delete --force box

echo "== RDMA limits"
modprobe --all dummy rdma_rxe
ip link add wire type dummy
rdma link add card type rxe netdev wire
jq '.linux.resources.rdma.card = {hcaHandles: 3}' usual.json >edited
mv edited usual.json
launch docker-default
expect "card hca_handle=3 hca_object=max" "$(xargs <$CGROUP/rdma.max)"
runtime delete --force box

echo "== without root"
mkdir -m 777 rootless
cd rootless || exit
runc spec --rootless
jq '.process += {terminal: false, args: ["sh", "-c", "id -u; cat /proc/self/uid_map | xargs"]} | .root.path = "../box/rootfs"
    | .linux.uidMappings[0].hostID = 65534 | .linux.gidMappings[0].hostID = 65534' config.json >edited
mv edited config.json
as_nobody() { XDG_RUNTIME_DIR=$PWD setpriv --reuid 65534 --regid 65534 --clear-groups "$(command -v sinter-runc)" "$@"; }
expect "0 0 65534 1" "$(as_nobody run --keep box </dev/null | xargs)"
expect domain "$(as_nobody state box | jq -r .mode)"
as_nobody delete box

echo "sinter-runc does as runc does."
touch /var/tmp/passed
