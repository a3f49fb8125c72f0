#!/bin/bash
# case: outside notices root needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
. "$GUESTS/oci/oci.bash"
fetch() { runtime exec client wget -qO- 127.0.0.1:8080/whose </dev/null; }

launch_sandbox
bundle server 'exec httpd -f -p 8080 -h /' "$MEMBER | .hostname = \"server\"
    | .linux.sysctl[\"kernel.msgmax\"] = \"4096\""
bundle client 'sleep 1000 & wait' "$MEMBER | .process.user.uid = 5"
launch server
launch client
eventually fetch 2>/dev/null

for id in server client; do expect_served $id; done
expect_mode sandbox plain

echo "== requests stay out of the kernel"
seq 300000 >server/rootfs/long
skips_kernel() {
    local pod=sandbox/client transport=shared
    if [ -n "${FUSED:-}" ]; then pod=sandbox transport=local; fi
    runtime exec client wget -qO- 127.0.0.1:8080/long </dev/null | md5sum >sum
    ! is_sinter || sinter stats $pod --json | jq -e ".counters.transports.$transport.bytes_received > 100000" >/dev/null
}
eventually skips_kernel
cat sum

echo "== each has its own view"
for id in server client; do runtime exec $id sh -c 'cat /proc/1/root/whose /proc/1/comm /proc/sys/kernel/msgmax; hostname; id -u' </dev/null; done

echo "== a pid namespace can be shared"
bundle debugger 'cat /proc/1/comm /proc/1/root/whose /whose' "$MEMBER | del(.mounts[] | select(.type == \"cgroup\"))
    | (.linux.namespaces[] | select(.type == \"pid\")).path = \"/proc/$(cat server.pid)/ns/pid\""
run debugger

echo "== one is killed and comes back"
runtime kill --all server 9
eventually has_stopped server
status_of client
runtime delete server
echo again >server/rootfs/whose
launch server
eventually fetch 2>/dev/null

echo "== a limit holds beside containers that have none, and its use is the container's"
bundle hungry 'until [ -e /shared/go ]; do sleep 0.1; done; exec dd if=/dev/zero of=/dev/null bs=200M count=1' "$MEMBER
    | .annotations[\"sinter.own-space\"] = \"true\" | .linux.resources.memory = {limit: 50000000, swap: 50000000}"
launch hungry
expect_served hungry
runtime events --interval 100ms hungry >reports 2>/dev/null &
eventually grep -q stats reports
touch shared/go
eventually has_stopped hungry
setting hungry memory.oom_control memory.events | grep -c '^oom_kill [1-9]'
if is_sinter; then
    wait $!
    grep -q '"type":"oom"' reports || fail "no OOM kill is reported"
fi
runtime delete hungry
served hungry
fetch

echo "== the pod outlasts its sandbox"
runtime delete --force sandbox
fetch
for id in server client; do runtime delete --force $id; done
expect_nothing_left
