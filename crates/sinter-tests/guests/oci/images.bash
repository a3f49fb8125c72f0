# shellcheck shell=bash
# Roots and images made from this machine's programs, since no registry is asked.

# make_root FOLDER: a root with busybox.
make_root() {
    mkdir -p "$1"/{bin,tmp,etc,proc,sys,dev}
    cp "$(command -v busybox)" "$1/bin/"
    chroot "$1" /bin/busybox --install -s /bin
    chmod 1777 "$1/tmp"
}

# make_image NAME COMMAND [PROGRAM]: writes NAME.tar, as `docker save` would. It has busybox, and the program with its libraries.
make_image() {
    local folder=image-$1
    make_root "$folder/root"
    if [ $# = 3 ]; then
        cp "$(command -v "$3")" "$folder/root/bin/"
        { ldd "$folder/root/bin/$3" 2>/dev/null || true; } | awk -v RS='[ \t\n]' '/^\//' | xargs -r cp --parents -t "$folder/root"
    fi
    echo image >"$folder/root/whose"
    tar -C "$folder/root" -cf "$folder/layer.tar" .
    jq -n --arg layer "sha256:$(sha256sum <"$folder/layer.tar" | cut -d ' ' -f 1)" --arg command "$2" '{
        architecture: "amd64", os: "linux", rootfs: {type: "layers", diff_ids: [$layer]},
        config: {Env: ["PATH=/bin"], Cmd: ($command | split(" "))}}' >"$folder/config.json"
    jq -n --arg name "localhost/$1:1" '[{Config: "config.json", RepoTags: [$name], Layers: ["layer.tar"]}]' >"$folder/manifest.json"
    tar -C "$folder" -cf "$1.tar" manifest.json config.json layer.tar
}
