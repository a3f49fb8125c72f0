#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox needs=iptables needs=haproxy needs=curl uses=sinter-runc timeout=60
. "$GUESTS/oci/oci.bash"

launch_sandbox
pod=$(cat sandbox.pid)
ip link add node type veth peer name eth0 netns "$pod"
ip address add 192.0.2.1/24 dev node
ip link set node up
in_network "$pod" sh -c 'ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up; ip route add default via 192.0.2.1'

# As in Istio: the sidecar takes inbound connections on 15006, and reaches the application from 127.0.0.6.
cat >haproxy.cfg <<'END'
defaults
    mode http
    timeout connect 10s
    timeout client 10s
    timeout server 10s
listen inbound
    bind :15006
    http-after-response set-header Sidecar inbound
    server application 0.0.0.0 source 127.0.0.6
listen outbound
    bind :15001
    http-request return status 200 content-type text/plain lf-string "the sidecar, for %[dst]:%[dst_port]\n"
END
bundle application 'exec httpd -f -p 8080 -h /' "$MEMBER"
bundle sidecar 'exec /usr/sbin/haproxy -q -f /shared/haproxy.cfg' "$MEMBER | .process.user.uid = 1337
    | .mounts += [(\"/usr\", \"/lib\", \"/lib64\") | {destination: ., source: ., options: [\"rbind\", \"ro\"]}]"
mv haproxy.cfg shared
launch application
launch sidecar
fetch() { runtime exec "${@:3}" application sh -c "for i in \$(seq $1); do wget -qO- $2; done 2>&1 | uniq -c" </dev/null; }
eventually in_network "$pod" curl -so /dev/null 127.0.0.1:8080/whose
eventually in_network "$pod" curl -so /dev/null 127.0.0.1:15001

echo "== without rules"
fetch 2 127.0.0.1:8080/whose

nat() { in_network "$pod" iptables -t nat -A "$@"; }
nat PREROUTING -p tcp -j REDIRECT --to-ports 15006
nat OUTPUT -m owner --uid-owner 1337 -j RETURN
nat OUTPUT -p tcp -m owner --uid-owner 9 -j REDIRECT --to-ports 9
nat OUTPUT -p tcp -j REDIRECT --to-ports 15001

echo "== from outside"
curl -sD - 192.0.2.2:8080/whose | grep -i -e ^sidecar -e ^application
curl -s '192.0.2.2:8080/whose?[1-30]' | uniq -c
[ -z "${FUSED:-}" ] || expect_local 33

echo "== from inside"
fetch 20 127.0.0.1:8080/whose
fetch 20 198.51.100.7:81
[ -z "${FUSED:-}" ] || expect_local 73

echo "== as the sidecar's user, and as one whose sidecar is down"
fetch 2 127.0.0.1:8080/whose --user 1337
fetch 2 127.0.0.1:8080/whose --user 9

for id in sidecar application sandbox; do runtime delete --force $id; done
expect_nothing_left
