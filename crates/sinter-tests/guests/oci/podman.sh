#!/bin/bash
# case: outside root needs=podman needs=catatonit needs=runc needs=jq needs=busybox uses=sinter-runc timeout=100
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
PATIENCE=90
. "$GUESTS/oci/engine.bash"
printf '[containers]\ndefault_ulimits = []\n[engine]\ninfra_image = "localhost/pause:1"\nlock_type = "file"\n' >containers.conf
export CONTAINERS_CONF=$PWD/containers.conf
engine() { podman --runtime "$RUNTIME" --cgroup-manager cgroupfs --storage-driver vfs --events-backend none "$@"; }
start() { engine run --pull never "$@"; }
image=localhost/box:1

make_image box sh
make_image pause 'catatonit -P' catatonit
for name in box pause; do engine load --quiet --input $name.tar; done

echo "== streams and status"
status start --rm --interactive --network none $image sh -c 'cat; echo $$; exit 3' <<<typed
start --rm --tty --network none $image tty

echo "== a pod"
engine pod create --name web --network none >/dev/null
start --detach --pod web --name server $image httpd -f -p 8080 -h / >/dev/null
start --detach --pod web --name client $image sleep 1000 >/dev/null
are_listed() { [ "$(sinter ps | grep -c -e 'httpd -f' -e 'sleep 1000')" = 2 ]; }
if is_sinter; then eventually are_listed; fi
eventually engine exec client wget -qO- 127.0.0.1:8080/whose 2>/dev/null
engine restart --time 0 server >/dev/null
eventually engine exec client wget -qO- 127.0.0.1:8080/whose 2>/dev/null
engine pod rm --force --time 0 web >/dev/null
eventually has_no_pod
