# shellcheck shell=bash
# For cases that drive a container engine. Its state is in the case's own /tmp and /run, and it sees no registry.
# shellcheck source-path=SCRIPTDIR/..
. "$GUESTS/oci/oci.bash"
DEPLOY=$GUESTS/../../../deploy
export DEPLOY

# Engines write to these whatever they are told.
for folder in /var/lib /var/log /opt; do
    if [ -d $folder ]; then mount -t tmpfs engine $folder; fi
done

start_containerd() {
    containerd --config "$1" >containerd.log 2>&1 &
    eventually test -S /run/containerd/containerd.sock
}

has_pod() { ! has_no_pod; }

# On Sinter's side, waits for a monitor. There is none if the engine has taken runc, or the container runs on plain Linux.
expect_runtime() { if is_sinter; then eventually has_pod; fi; }
