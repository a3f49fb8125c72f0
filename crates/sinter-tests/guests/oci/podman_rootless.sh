#!/bin/bash
# case: outside root needs=podman needs=newuidmap needs=catatonit needs=runc needs=jq needs=busybox uses=sinter-runc timeout=100
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
PATIENCE=90
. "$GUESTS/oci/engine.bash"
is_unified || skip "needs cgroup v2"
echo nobody:100000:65536 >ranges
for file in /etc/sub{u,g}id; do mount --bind ranges "$file"; done
mount --make-rshared /
chmod 755 /run
install -d -o nobody -m 700 /run/nobody
install -d /run/programs
cp "$RUNTIME" "$(command -v sinter || echo /bin/true)" /run/programs/
printf '[containers]\ndefault_ulimits = []\n' >containers.conf
as_nobody() {
    HOME=/run/nobody XDG_RUNTIME_DIR=/run/nobody CONTAINERS_CONF=$PWD/containers.conf \
        setpriv --reuid nobody --regid nogroup --clear-groups "$@"
}
engine() {
    as_nobody podman --runtime "/run/programs/${RUNTIME##*/}" --cgroup-manager cgroupfs --storage-driver vfs --events-backend none "$@"
}

make_image box sh
engine load --quiet --input box.tar
status engine run --pull never --rm --interactive --network none localhost/box:1 sh -c 'cat; id -u; exit 3' <<<typed

engine run --pull never --detach --network none --name server localhost/box:1 httpd -f -p 8080 -u 5 -h / >/dev/null
eventually engine exec server wget -qO- 127.0.0.1:8080/whose
engine exec --user 7 server sh -c 'id -u; xargs </proc/self/uid_map'
if is_sinter; then
    as_nobody /run/programs/sinter ps >listed
    grep -q "httpd -f" listed || fail "$(cat listed)"
fi
engine rm --force --time 0 server >/dev/null
eventually has_no_pod
