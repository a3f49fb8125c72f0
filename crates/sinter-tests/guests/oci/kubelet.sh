#!/bin/bash
# case: outside root sinter-only needs=kubelet needs=containerd needs=catatonit needs=curl needs=jq needs=busybox uses=sinter-runc timeout=200
PATIENCE=190
. "$GUESTS/oci/engine.bash"
[ -x /usr/lib/cni/ptp ] || skip "needs the ptp network plug-in"

# The kubelet would set these for the whole machine. It finds them set, and could not write to them anyway.
for folder in /proc/sys/vm /proc/sys/kernel; do mount --bind -o ro $folder $folder; done
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    echo "${setting#*=}" >"${setting//[\/=]/-}"
    mount --bind "${setting//[\/=]/-}" "/proc/sys/${setting%=*}"
done
mount --make-rshared /
ip address add 192.0.2.1/32 dev lo

# A kubelet on its own knows no RuntimeClass, so the shipped runtime is made the default.
mkdir cni pods
sed -e "s|/usr/bin/sinter-runc|$RUNTIME|" -e '/^SystemdCgroup/s/true/false/' "$DEPLOY/containerd.toml" >containerd.toml
cat >>containerd.toml <<END
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "sinter"
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "$PWD/cni"
END
jq -n '{cniVersion: "0.4.0", name: "pods", plugins: [{type: "ptp", ipam: {type: "host-local", subnet: "198.51.100.0/24",
    routes: [{dst: "0.0.0.0/0"}]}}]}' >cni/pods.conflist
start_containerd containerd.toml
make_image box sh
make_image pause 'catatonit -P' catatonit
for name in box pause; do ctr --namespace k8s.io image import --snapshotter native $name.tar >/dev/null; done

cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: $PWD/pods
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
enableServer: false
address: 127.0.0.1
readOnlyPort: 10255
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
evictionHard: {memory.available: "1Mi"}
imageGCHighThresholdPercent: 100
featureGates: {KubeletInUserNamespace: true}
END
cat >pods/web.yaml <<'END'
apiVersion: v1
kind: Pod
metadata:
  name: web
  annotations: {sinter.workers: "1"}
spec:
  terminationGracePeriodSeconds: 1
  securityContext: {seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: server
      image: localhost/box:1
      imagePullPolicy: Never
      command: [sh, -c, 'touch /tmp/well; exec httpd -f -p 8080 -h /']
      readinessProbe: {httpGet: {path: /whose, port: 8080}, periodSeconds: 1, timeoutSeconds: 5}
      livenessProbe: {exec: {command: [test, -e, /tmp/well]}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 2}
    - name: client
      image: localhost/box:1
      imagePullPolicy: Never
      command: [sleep, "1000"]
      securityContext: {runAsUser: 5}
      readinessProbe: {exec: {command: [wget, -qO-, "127.0.0.1:8080/whose"]}, periodSeconds: 1, timeoutSeconds: 5}
END
kubelet --config kubelet.yaml --hostname-override node --node-ip 192.0.2.1 >kubelet.log 2>&1 &

pods() { curl -s 127.0.0.1:10255/pods | jq -e "$1" >/dev/null; }
is_ready_after() { pods "[.items[0].status.containerStatuses[]? | [.name, .ready, .restartCount]] == [[\"client\", true, 0], [\"server\", true, $1]]"; }
patiently() {
    local deadline=$((SECONDS + 40))
    until "$@"; do
        ((SECONDS < deadline)) || fail "$*: $(grep -h -e '^[EF]' -e level=error kubelet.log containerd.log | tail -n 8)"
        sleep 0.5
    done
}

patiently is_ready_after 0
expect 2 "$(sinter ps --json | jq '.pods | length')"

# The liveness probe fails, and the server alone starts again, in the same pod.
rm /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/rootfs/tmp/well
patiently is_ready_after 1

rm pods/web.yaml
patiently has_no_pod
