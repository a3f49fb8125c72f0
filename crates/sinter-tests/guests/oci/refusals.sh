#!/bin/bash
# case: outside root sinter-only needs=runc needs=jq needs=busybox needs=iptables uses=sinter-runc timeout=60
. "$GUESTS/oci/oci.bash"

# refused WORDS JQ-EDIT: `create` fails, logs those words and leaves nothing.
refused() {
    jq "$2" good.json >bad/config.json
    rm -f log
    if runtime --log log --log-format json create --bundle bad --pid-file pid bad </dev/null 2>errors; then fail "$2 is accepted"; fi
    jq -r 'select(.level == "error").msg' log | grep -qF "$1" || fail "$2: $(cat errors)"
    [ ! -e pid ] || fail "$2 leaves a pid file"
    expect_nothing_left
}

bundle bad true
cp bad/config.json good.json
refused "must allow sendmsg" '.linux.seccomp = {defaultAction: "SCMP_ACT_NOTIFY"}'
refused "seccomp agent at /nowhere" '.linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", listenerPath: "/nowhere",
    syscalls: [{names: ["rmdir"], action: "SCMP_ACT_NOTIFY"}]}'
refused "needs uidMappings" '.mounts += [{destination: "/x", source: "/tmp", options: ["bind", "idmap"]}]'
refused "did you mean sinter.workers" '.annotations["sinter.worker"] = "1"'
refused sinter.idle '.annotations["sinter.idle"] = "spin"'
refused sinter.cpu '.annotations["sinter.cpu"] = "half"'
refused "for a fused pod" '.annotations["sinter.class"] = "batch"'
refused "allow-weak-isolation = true" '.annotations["sinter.isolation"] = "none"'
refused "allow-weak-isolation = true" '.annotations["sinter.isolation"] = "keys"'
refused "allow-nic = true" '.annotations["sinter.nic"] = "lo"'
grep -qw ospke /proc/cpuinfo || refused "needs protection keys" '.annotations["sinter.isolation"] = "strict"'
refused "is for the systemd driver" '.linux.cgroupsPath = "kubepods.slice:cri-containerd:bad"'
OPTIONS+=(--systemd-cgroup)
refused "is for the cgroupfs driver" .
unset 'OPTIONS[-1]'
refused "executable file not found" '.process.args = ["missing"]'
refused /nowhere '.mounts += [{destination: "/x", source: "/nowhere", options: ["bind"]}]'
refused hook '.hooks.prestart = [{path: "/bin/false"}]'
refused "config.json" '.process.user.uid = "me"'

OPTIONS+=(--config settings.toml)
echo 'allow-nics = true' >settings.toml
refused allow-nics .
printf 'allow-weak-isolation = true\nallow-nic = true\n' >settings.toml
refused nowhere0 '.annotations += {"sinter.nic": "nowhere0", "sinter.isolation": "none"}'
iptables -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006
refused "NAT rules" '.linux.namespaces -= [{type: "network"}]
    | .annotations += {"sinter.nic": "memif-server:/tmp/link", "sinter.address": "192.0.2.1/24", "sinter.isolation": "none"}'
