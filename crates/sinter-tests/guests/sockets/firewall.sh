#!/bin/bash
# Rules on loopback apply inside the pod, from the moment at which a program of the pod has set them.
# case: root needs=nft needs=ip needs=python3 timeout=60
. "$GUESTS/case.bash"

nft 'add table inet wall; add chain inet wall nat { type nat hook output priority -100; }' 2>/dev/null ||
    skip "the kernel has no NAT"
nft 'add chain inet wall out { type filter hook output priority 0; }'
nft 'add chain inet wall in { type filter hook input priority 0; }'

cat >program.py <<'END'
import errno, os, select, socket, subprocess

listeners = [socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True) for port in (2000, 2001)]

def client(user=0, family=socket.AF_INET, source=None, service=0):
    os.seteuid(user)
    made = socket.socket(family)
    os.seteuid(0)
    made.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, service)
    if source:
        made.bind(source)
    return made

def knock(made, patience=20):
    made.settimeout(patience)
    try:
        made.connect(("127.0.0.1" if made.family == socket.AF_INET else "::1", 2000))
    except OSError as error:
        return errno.errorcode.get(error.errno, "no answer")
    (listener,), _, _ = select.select(listeners, [], [])
    server, peer = listener.accept()
    assert not select.select(listeners, [], [], 0)[0]
    return f"{peer[0]} at {server.getsockname()[1]}"

def under(rule, *clients, patience=20):
    assert knock(client()).endswith("2000")
    subprocess.run(["nft", f"add rule inet wall {rule}"], check=True)
    print(rule, [knock(client(**how), patience) for how in clients for _ in range(2)])
    subprocess.run(["nft", "flush table inet wall"], check=True)

REJECT = "tcp dport 2000 reject with tcp reset"
under(f"out meta skuid 9 {REJECT}", {}, {"user": 9}, {})
under(f"in ip saddr 127.0.0.9 {REJECT}", {}, {"source": ("127.0.0.9", 0)})
under(f"in tcp sport 3000 {REJECT}", {"source": ("127.0.0.1", 0)}, {"source": ("127.0.0.1", 3000)})
under(f"in ip dscp cs1 {REJECT}", {}, {"service": 32})
under(f"in meta nfproto ipv6 {REJECT}", {}, {"family": socket.AF_INET6})
under("in tcp dport 2000 drop", {}, patience=0.05)
under("in tcp sport 2000 drop", {}, patience=0.05)
under("nat tcp dport 2000 redirect to :2001", {})

print(knock(client()))
subprocess.run("ip link set lo down".split(), check=True)
print("loopback is down:", knock(client(), 0.05))
END
python3 program.py
