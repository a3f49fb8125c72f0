# shellcheck shell=bash
# Makes the emulated machine a node of the cluster, as a unit of its systemd. It then runs the commands that come to port 23.
# shellcheck source-path=SCRIPTDIR/../..
. "$GUESTS/case.bash"
. "$GUESTS/oci/images.bash"

modprobe --all virtio_net veth
ip address add 192.0.2.2/24 dev eth0
ip link set eth0 up
ip route add default via 192.0.2.1
for folder in /var/lib /var/log /etc/containerd /etc/cni/net.d /opt/cni/bin; do mount --mkdir -t tmpfs node $folder; done
mount --make-rshared /

# Baseline forbids an init container that sets firewall rules, so meshes leave that to a network plug-in.
cp /usr/lib/cni/{ptp,host-local,loopback} /opt/cni/bin/
cat >/opt/cni/bin/redirect <<'END'
#!/bin/sh -e
[ "$CNI_COMMAND" = ADD ] || exit 0
nsenter --net="$CNI_NETNS" iptables -t nat -A PREROUTING -p tcp --dport 8080 -j REDIRECT --to-ports 15006
jq .prevResult
END
chmod +x /opt/cni/bin/redirect
jq -n '{cniVersion: "0.4.0", name: "pods", plugins: [{type: "ptp", ipam: {type: "host-local", subnet: "198.51.100.0/24",
    routes: [{dst: "0.0.0.0/0"}]}}, {type: "redirect"}]}' >/etc/cni/net.d/pods.conflist

cat >/etc/containerd/config.toml <<'END'
version = 3
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "localhost/pause:1"
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = true }
END
sinter-runc setup --yes >setup.log || fail "$(cat setup.log)"

# serve NAME ARGUMENT...: starts a daemon as its package's unit does.
serve() {
    systemd-run --quiet --unit "$1" --setenv PATH --property={DefaultDependencies=no,Delegate=yes,OOMScoreAdjust=-999} \
        --property=StandardOutput=file:"$PWD/$1.log" "$(command -v "$1")" "${@:2}"
}
serve containerd
make_image box sh haproxy
make_image pause 'catatonit -P' catatonit
for name in box pause; do ctr --connect-timeout 5m --namespace k8s.io image import $name.tar >/dev/null; done

cat >kubelet.yaml <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: systemd
resolvConf: ""
runtimeRequestTimeout: 10m
END
serve kubelet --config "$PWD/kubelet.yaml" --kubeconfig "$GUESTS/oci/cluster/kubeconfig.yaml" \
    --hostname-override node --node-ip 192.0.2.2 --node-labels sinter=true
busybox nc -ll -p 23 -e bash
