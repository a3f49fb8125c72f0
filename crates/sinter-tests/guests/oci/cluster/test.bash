# shellcheck shell=bash
# Runs one pod spec under runc and under Sinter, in a cluster whose node is emulated. It has a network namespace to itself.
# shellcheck source-path=SCRIPTDIR/../..
# shellcheck disable=SC2016 # The quoted scripts are for the node and the containers.
. "$GUESTS/case.bash"
HERE=$GUESTS/oci/cluster ROOT=$GUESTS/../../..
export KUBECONFIG=$HERE/kubeconfig.yaml KUBECACHEDIR=$PWD/cache

on_node() { printf '%s\nexit\n' "$1" | busybox nc 192.0.2.2 23; }

patiently() {
    local deadline=$((SECONDS + 900))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "$*: $(kubectl get events; on_node 'grep -h -e ^E -e level=error ./*.log | tail -n 20')"
        sleep 2
    done
}

# has POD JQ-TEST: `container(NAME)` there is that container's status.
has() { kubectl get pod "$1" --output json | jq -e 'def container(name): .status.containerStatuses[] | select(.name == name); '"$2"; }
is_ready() { has "$1" '.status.conditions[] | select(.type == "Ready").status == "True"'; }
restarts() { has "$1" '[.status.containerStatuses[].restartCount]' | jq -c; }
inside() { kubectl exec "$1" --container "$2" -- sh -c "$3"; }
create() { kubectl create --dry-run=client --filename "$HERE/pod.yaml" --output json | jq ".metadata.name = \"$1\" | $2" | kubectl create --filename -; }

# both CHECK: it must print the same for the two pods.
both() {
    echo "== $1"
    "$1" runc >"$1.runc" &
    "$1" sinter | tee "$1.sinter"
    wait $!
    diff "$1.runc" "$1.sinter"
}

ip link set lo up
ip tuntap add node mode tap
ip address add 192.0.2.1/24 dev node
ip link set node up
SINTER_EMULATED_DEVICES='-netdev tap,id=net,ifname=node,script=no -device virtio-net-pci,netdev=net' \
    "$ROOT/scripts/emulate" "$ROOT/scripts/test-node" --boot "$HERE/node.bash" &

echo test,test,test,system:masters >tokens
openssl genrsa -out accounts.key 2048
etcd --unsafe-no-fsync >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 192.0.2.1 --cert-dir . --token-auth-file tokens \
    --service-account-{key-file=accounts.key,signing-key-file=accounts.key,issuer=test} --disable-admission-plugins ServiceAccount \
    --service-cluster-ip-range 203.0.113.0/24 --kubelet-preferred-address-types InternalIP >apiserver.log 2>&1 &
patiently kubectl label namespace default pod-security.kubernetes.io/enforce=baseline
kubectl create --filename "$ROOT/deploy/runtime-class.yaml"
patiently kubectl wait node/node --for condition=Ready
kubectl get node --output custom-columns=KUBELET:.status.nodeInfo.kubeletVersion,ENGINE:.status.nodeInfo.containerRuntimeVersion

if create privileged '.spec.containers[0].securityContext.capabilities.add = ["NET_ADMIN"]' 2>/dev/null; then fail "Baseline is not enforced"; fi
create runc .
create sinter '.spec.runtimeClassName = "sinter"'

sidecar() {
    patiently is_ready "$1"
    on_node "curl -sS -w '%header{asked-for}\n' $(has "$1" .status.podIP):8080"
}
both sidecar
served() { on_node 'sinter ps --json' | jq -r '[.pods[].name] | sort | join(" ")'; }
expect "sinter/app sinter/load sinter/sidecar" "$(served)"

exec_and_logs() {
    kubectl logs "$1" --container app
    echo input | status kubectl exec --stdin "$1" --container sidecar -- sh -c 'cat; id -u; exit 3' 2>/dev/null
    inside "$1" app 'cat /proc/1/attr/apparmor/current /proc/1/oom_score_adj; grep -e ^Seccomp: -e ^CapEff /proc/1/status'
}
both exec_and_logs

limits() { inside "$1" app 'cd /sys/fs/cgroup; cat cpu.max memory.max memory.swap.max memory.oom.group' | xargs; }
both limits

echo "== the kubelet's figures"
figures() {
    kubectl get --raw /api/v1/nodes/node/proxy/stats/summary | jq '[.pods[] | {key: .podRef.name,
        value: .containers[] | select(.name == "load") | {memory: .memory.workingSetBytes, cpu: .cpu.usageCoreNanoSeconds,
            time: (.cpu.time | fromdate)}}] | from_entries'
}
has_filled() { figures | jq -e '[.runc, .sinter] | all(.memory > 64 * 1024 * 1024)'; }
patiently has_filled
{ figures && sleep 90 && figures; } | jq --slurp --exit-status '
    def cpu(pod): (.[1][pod].cpu - .[0][pod].cpu) / (.[1][pod].time - .[0][pod].time);
    {cpu: (cpu("sinter") / cpu("runc")), memory: (.[1].sinter.memory / .[1].runc.memory)} | ., all(.[]; . > 0.9 and . < 1.1)'

oom_kill() {
    inside "$1" load 'dd if=/dev/zero of=/dev/null bs=200M count=1' >/dev/null 2>&1 || true
    patiently has "$1" 'container("load") | .restartCount == 1'
    has "$1" 'container("load").lastState.terminated | [.reason, .exitCode]' | jq -c
    restarts "$1"
}
both oom_kill

liveness() {
    inside "$1" app 'rm /tmp/well'
    patiently has "$1" 'container("app") | .restartCount == 1 and .ready'
    restarts "$1"
}
both liveness

resize() {
    kubectl patch pod "$1" --subresource resize \
        --patch '{"spec": {"containers": [{"name": "app", "resources": {"limits": {"cpu": "800m", "memory": "96Mi"}}}]}}' >/dev/null
    patiently has "$1" 'container("app").resources.limits.memory == "96Mi"'
    limits "$1"
    restarts "$1"
}
both resize

echo "== deletion"
kubectl delete pod runc sinter
has_nothing_left() {
    [ "$(on_node 'find /sys/fs/cgroup -name "kubepods-*-pod*"; ls /run/containerd/runc/k8s.io; pgrep sinter
        systemctl list-units --all --quiet "cri-*"; echo asked')" = asked ]
}
patiently has_nothing_left

# Debian 12's runc is too old for this, so it is no oracle.
echo "== a user namespace, with id-mapped volumes"
create mapped '.spec += {runtimeClassName: "sinter", hostUsers: false}'
expect "hello 8080" "$(sidecar mapped | xargs)"
expect "mapped/app mapped/load mapped/sidecar" "$(served)"
expect "0 65536" "$(inside mapped app 'stat -c %u /site/index.html; awk "{ print \$3 }" /proc/self/uid_map' | xargs)"
kubectl delete pod mapped
patiently has_nothing_left

echo "The pod does under Sinter as under runc."
