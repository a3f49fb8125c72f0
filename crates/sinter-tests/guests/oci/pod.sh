#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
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

echo "== requests stay out of the kernel"
runtime exec client sh -c 'for i in $(seq 20); do wget -qO- 127.0.0.1:8080/whose; done | uniq -c' </dev/null
expect_local 21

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

echo "== a limit holds for a container with a space of its own"
bundle hungry 'exec awk "BEGIN { for (text = 1; length(text) < 2e8;) text = text text }"' "$MEMBER
    | .annotations[\"sinter.own-space\"] = \"true\" | .linux.resources.memory = {limit: 50000000, swap: 50000000}"
run hungry
fetch

echo "== the pod outlasts its sandbox"
runtime delete --force sandbox
fetch
for id in server client; do runtime delete --force $id; done
expect_nothing_left
