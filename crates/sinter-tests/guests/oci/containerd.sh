#!/bin/bash
# case: outside root needs=containerd needs=ctr needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
. "$GUESTS/oci/engine.bash"
image=localhost/box:1
start() { ctr run --snapshotter native --runc-binary "$RUNTIME" "$@"; }
task() { ctr task list | awk -v id="$1" -v column="$2" '$1 == id { print $column }'; }
is() { [ "$(task "$1" 3)" = "$2" ]; }

printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >containerd.toml
start_containerd containerd.toml
make_image box sh
ctr image import --snapshotter native box.tar >/dev/null

echo "== streams, status and the default seccomp profile"
status start --rm --seccomp $image once sh -c 'echo $$; cat /whose; grep Seccomp: /proc/1/status; linux32 -R true; echo error >&2; exit 3' </dev/null
status start --rm $image missing missing 2>&1 </dev/null | grep -o 'executable file not found'

echo "== a pod"
pod=(--detach --annotation io.kubernetes.cri.sandbox-id=sandbox)
start "${pod[@]}" --annotation io.kubernetes.cri.container-type=sandbox $image sandbox sleep 1000
member=("${pod[@]}" --with-ns "network:/proc/$(task sandbox 2)/ns/net" "$image")
start "${member[@]}" server httpd -f -p 8080 -h /
start --seccomp "${member[@]}" client sleep 1000
are_served() { [ "$(sinter ps --json | jq -r '[.pods[].name] | join(" ")')" = "sandbox/client sandbox/server" ]; }
if is_sinter; then eventually are_served; fi
expect_runtime
fetch() { ctr task exec --exec-id $RANDOM client wget -qO- 127.0.0.1:8080/whose </dev/null; }
eventually fetch 2>/dev/null
ctr task ps client | wc -l

echo "== pause, kill and restart"
ctr task pause server
task server 3
ctr task resume server
ctr task kill --signal 9 server
eventually is server STOPPED
status ctr task delete server 2>/dev/null
ctr task start --detach server
eventually fetch 2>/dev/null
for id in server client sandbox; do ctr task delete --force $id 2>/dev/null || true; done
ctr task list --quiet
eventually has_no_pod
