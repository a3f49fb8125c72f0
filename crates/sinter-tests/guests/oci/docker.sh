#!/bin/bash
# case: outside root needs=dockerd needs=docker needs=runc needs=jq needs=busybox uses=sinter-runc timeout=100
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
PATIENCE=90
. "$GUESTS/oci/engine.bash"
export DOCKER_HOST=unix:///run/docker.sock DOCKER_CONFIG=$PWD/client
start() { docker run --runtime "$(if is_sinter; then echo sinter; else echo runc; fi)" --pull never "$@"; }
image=localhost/box:1

if [ -d /etc/docker ]; then mount -t tmpfs engine /etc/docker; fi
dockerd --config-file "$DEPLOY/docker-daemon.json" --iptables=false --bridge=none --ip-forward=false \
    --storage-driver vfs --exec-opt native.cgroupdriver=cgroupfs >dockerd.log 2>&1 &
daemon=$!
make_image box sh
until docker version >/dev/null 2>&1; do
    if gone $daemon; then fail "$(tail -n 3 dockerd.log)"; fi
    sleep 0.2
done
docker load --quiet --input box.tar

echo "== streams, status, a terminal and an init"
status start --rm --interactive --user 5 --hostname box $image sh -c 'cat; id -u >/dev/stdout; hostname; linux32 -R true; exit 3' <<<typed
start --rm --tty $image tty
status start --rm --init $image sh -c 'echo $PPID; kill $$'
status start --rm $image missing 2>/dev/null
status start --rm --memory 60m --memory-swap 60m $image dd if=/dev/zero of=/dev/null bs=300M count=1 2>/dev/null

echo "== a server"
start --detach --name server $image httpd -f -p 8080 -h / >/dev/null
expect_runtime
eventually docker exec server wget -qO- 127.0.0.1:8080/whose 2>/dev/null
docker top server -o pid,comm | grep -c httpd >/dev/null
docker pause server
docker unpause server
docker update --cpu-shares 512 server
docker restart -t 0 server
eventually docker exec server wget -qO- 127.0.0.1:8080/whose 2>/dev/null
docker kill server
docker wait server
docker rm server
eventually has_no_pod
