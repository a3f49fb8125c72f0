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

# make_image NAME COMMAND: writes NAME.tar, an image with busybox, as `docker save` would.
make_image() {
    local folder=image-$1
    make_root "$folder/root"
    if command -v catatonit >/dev/null; then cp "$(command -v catatonit)" "$folder/root/bin/"; fi
    echo image >"$folder/root/whose"
    tar -C "$folder/root" -cf "$folder/layer.tar" .
    jq -n --arg layer "sha256:$(sha256sum <"$folder/layer.tar" | cut -d ' ' -f 1)" --arg command "$2" '{
        architecture: "amd64", os: "linux", rootfs: {type: "layers", diff_ids: [$layer]},
        config: {Env: ["PATH=/bin"], Cmd: ($command | split(" "))}}' >"$folder/config.json"
    jq -n --arg name "localhost/$1:1" '[{Config: "config.json", RepoTags: [$name], Layers: ["layer.tar"]}]' >"$folder/manifest.json"
    tar -C "$folder" -cf "$1.tar" manifest.json config.json layer.tar
}

start_containerd() {
    containerd --config "$1" >containerd.log 2>&1 &
    eventually test -S /run/containerd/containerd.sock
}

# Fails if the engine has taken runc on Sinter's side.
expect_runtime() { if is_sinter && has_no_pod; then fail "no pod is running"; fi; }
