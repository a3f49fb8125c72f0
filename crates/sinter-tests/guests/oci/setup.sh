#!/bin/bash
# case: outside sinter-only needs=containerd needs=jq uses=sinter-runc
# `setup` shows its change, makes it only when told to, and `--undo` leaves the node as it was.
. "$GUESTS/case.bash"
setup() { sinter-runc setup --prefix node "$@" </dev/null; }
# fails WORDS ARGUMENT...
fails() {
    if setup "${@:2}" >out 2>errors; then fail "setup ${*:2} succeeded"; fi
    grep -qF -- "$1" errors || fail "$(cat errors)"
}
config=node/etc/containerd/config.toml

mkdir -p node/{usr/bin,usr/local/bin,etc/{containerd,docker,crio/crio.conf.d}}
fails "found no containerd"
touch node/usr/bin/{containerd,crio,dockerd}
containerd config default | sed 's/SystemdCgroup = false/SystemdCgroup = true/' >$config
jq -n '{debug: true}' >node/etc/docker/daemon.json
printf '[crio.runtime.runtimes.crun]\nmonitor_path = "/opt/conmon"\n' >node/etc/crio/crio.conf.d/10-crio.conf
cp -a node before

fails "nothing was changed"
grep -q '^+BinaryName' out
fails "is not as" --check
diff -r before node

setup --yes >out
setup --check >out
containerd --config $config config dump >dumped
expect 3 "$(grep -c 'SystemdCgroup = true' dumped)"
grep -qF 'runtimes.sinter-fused]' dumped
expect "$(realpath "$(command -v sinter-runc)")" "$(jq -r .runtimes.sinter.path node/etc/docker/daemon.json)"
expect 2 "$(grep -c /opt/conmon node/etc/crio/crio.conf.d/90-sinter.conf)"
setup --undo --yes containerd >out
node/usr/local/bin/sinter-runc-fused --version >out
setup --undo --yes >out
diff -r before node

rm $config
setup --yes containerd >out
containerd --config $config config dump >dumped
expect 3 "$(grep -cE 'runtimes\.(runc|sinter|sinter-fused)]' dumped)"
setup --undo --yes containerd >out
[ ! -e $config ] || fail "an empty file is left"

echo 'version = 3' >$config
setup --yes containerd >out
grep -qF '[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.sinter]' $config

cp "$GUESTS/../../../deploy/containerd.toml" $config
fails "added by hand" --yes
echo '[' >$config
fails "bad TOML" --yes
