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
refused "user namespace" '.linux.namespaces += [{type: "user"}]'
refused AppArmor '.process.apparmorProfile = "strict"'
refused SCMP_ACT_NOTIFY '.linux.seccomp = {defaultAction: "SCMP_ACT_NOTIFY"}'
refused "did you mean sinter.workers" '.annotations["sinter.worker"] = "1"'
refused sinter.idle '.annotations["sinter.idle"] = "spin"'
refused nowhere0 '.annotations["sinter.nic"] = "nowhere0"'
refused "executable file not found" '.process.args = ["missing"]'
refused /nowhere '.mounts += [{destination: "/x", source: "/nowhere", options: ["bind"]}]'
refused hook '.hooks.prestart = [{path: "/bin/false"}]'
refused "config.json" '.process.user.uid = "me"'
iptables -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006
refused "NAT rules" '.linux.namespaces -= [{type: "network"}]
    | .annotations += {"sinter.nic": "memif-server:/tmp/link", "sinter.address": "192.0.2.1/24"}'
runtime features | jq -e '.linux.seccomp.enabled and (.linux.namespaces | index("user") | not)' >/dev/null
