#!/bin/bash
# With --local=all a connection to the machine's own address is local, unless a NAT rule diverts it.
# case: outside root needs=nft needs=ip needs=python3
. "$GUESTS/case.bash"

ip address add 192.0.2.1/32 dev lo
nft -f - 2>/dev/null <<'END' || skip "the kernel has no NAT"
table ip mesh {
    chain out {
        type nat hook output priority -100
        tcp dport 2001 redirect to :2002
    }
}
END

cat >program.py <<'END'
import select, socket, struct

def segments():
    names, values = (line.split() for line in open("/proc/net/snmp") if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])

listeners = [socket.create_server(("", port)) for port in (2000, 2001, 2002)]
for port in 2000, 2000, 2001, 2001:
    client = socket.create_connection(("192.0.2.1", port))
    (listener,), _, _ = select.select(listeners, [], [])
    server, _ = listener.accept()
    before = segments()
    client.send(b"hello")
    print(port, "reached", listener.getsockname()[1], server.recv(9), select.select(listeners, [], [], 0)[0])
    print("local" if segments() == before else "kernel", file=open("routes", "a"))
    if port == 2001:
        print("original port", struct.unpack("!2xH12x", server.getsockopt(socket.SOL_IP, 80, 16)))
END
if [ "$RUN" = env ]; then
    python3 program.py
    expect "kernel kernel kernel kernel" "$(xargs <routes)"
else
    ${RUN% --} --local=all -- python3 program.py
    expect "local local kernel kernel" "$(xargs <routes)"
fi
