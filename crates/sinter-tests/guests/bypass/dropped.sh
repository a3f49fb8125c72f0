#!/bin/bash
# nginx's workers give up root and serve on the link, also after a reload, though their monitors have nothing of it.
# case: outside sinter-only root needs=ip needs=ethtool needs=nginx needs=busybox needs=curl needs=jq needs=setpriv needs=python3
. "$GUESTS/case.bash"
. "$GUESTS/bypass/link.bash"

serves() { [ "$(far curl -sf "192.0.2.1:$1/page")" = "$2" ]; }
workers() { sinter ps --json | jq '.pods[0].processes[] | select(.domain > 0) | .space_pid'; }
has_workers() { [ "$(workers | wc -l)" = 2 ]; }

# holdings PID: how many BPF objects, packet or XDP sockets, and mappings of sockets a host process has.
holdings() {
    python3 - "$1" <<'END'
import os, sys
root = f"/proc/{sys.argv[1]}"
def is_of_link(path):
    try:
        target = os.readlink(path)
        return "bpf" in target or "socket" in target and os.getxattr(path, "system.sockprotoname") in (b"XDP\0", b"PACKET\0")
    except FileNotFoundError:
        return False
print(sum(is_of_link(f"{root}/fd/{fd}") for fd in os.listdir(f"{root}/fd")) + open(f"{root}/maps").read().count("socket:"))
END
}

# With protection keys the default is strict, which nobody has to leave.
options=()
if sinter run --isolation=strict -- true 2>/dev/null; then options=(--isolation=domains); fi

join_far
echo hello >page
cat >nginx.conf <<END
daemon off; worker_processes 2; pid nginx.pid; events {}
http {
    $(for kind in client_body proxy fastcgi uwsgi scgi; do echo "${kind}_temp_path $kind;"; done)
    access_log off;
    server { listen 80; return 200 \$remote_addr; }
}
END
sinter run --nic near0 "${options[@]}" -- sh -c 'busybox httpd -p 81; exec nginx -p . -c nginx.conf -e stderr' 2>log &
eventually has_workers
serves 80 192.0.2.2
serves 81 hello
old=$(workers | sort)
kill -HUP $!
is_renewed() { has_workers && [ -z "$(comm -12 <(echo "$old") <(workers | sort))" ]; }
eventually is_renewed
serves 80 192.0.2.2
sinter stats --json >json
jq -e '.counters | .nic.kernel_ports == [] and .transports.bypass.connections == 3' json >/dev/null || fail "$(jq .counters json)"
expect 0 "$(awk '/^Tcp: [0-9]/ { print $11 }' /proc/net/snmp)"
for space in $(workers); do
    expect 0 "$(holdings "$space")"
    expect 'Uid: 65534 65534 65534 65534 CapPrm: 0000000000000000' "$(grep -E '^(Uid|CapPrm):' "/proc/$space/status" | xargs)"
done
[ "$(holdings "$(sinter ps --json | jq '[.pods[0].processes[] | select(.domain == 0)][0].space_pid')")" -gt 0 ]
kill $!
wait $!
! grep link log || fail 'the pod has complained'

# Domains that can share no memory serve through the kernel, and say so.
(ulimit -v $((64 << 20)) && exec sinter run --nic near0 "${options[@]}" -- nginx -p . -c nginx.conf -e stderr) 2>log &
eventually has_workers
serves 80 192.0.2.2
grep -q 'cannot use the link' log || fail "$(cat log)"
kill $!
wait $!

sinter run --nic memif-server:link --address 192.0.2.1/24 "${options[@]}" -- nginx -p . -c nginx.conf -e stderr &
eventually has_workers
expect 192.0.2.2 "$(sinter run --nic memif:link --address 192.0.2.2/24 "${options[@]}" -- setpriv --reuid=65534 curl -sf 192.0.2.1)"
kill $!
wait $!
