#!/bin/bash
# New queues, or filter rules that come after the start, send all of the pod's traffic through the kernel.
# case: outside sinter-only root needs=ip needs=ethtool needs=nft needs=python3 needs=jq
. "$GUESTS/case.bash"
. "$GUESTS/bypass/link.bash"

cat >server.py <<'END'
import os, socketserver as servers, sys, threading
class Stream(servers.StreamRequestHandler):
    def handle(self):
        self.wfile.writelines(self.rfile)
class Datagram(servers.DatagramRequestHandler, Stream):
    pass
servers.ThreadingTCPServer.allow_reuse_address = True
all = [servers.ThreadingTCPServer(("", port), Stream) for port in (80, 81)] + [servers.UDPServer(("", 81), Datagram)]
if sys.argv[1:]:
    os.setuid(65534)
for server in all:
    threading.Thread(target=server.serve_forever).start()
print("ready", flush=True)
END
# Connects, runs the command, and says what answers once the pod has told of the change.
cat >client.py <<'END'
import socket, subprocess, sys, time
def dial(port, kind=socket.SOCK_STREAM):
    peer = socket.socket(type=kind)
    peer.connect(("192.0.2.1", port))
    return peer
def ping(make):
    try:
        peer = make()
        peer.send(b"open\n")
        return peer.recv(5).decode().strip()
    except ConnectionError:
        return "closed"
old = [dial(80), dial(81), dial(81, socket.SOCK_DGRAM)]
assert [ping(lambda: peer) for peer in old] == ["open"] * 3
subprocess.run(sys.argv[1:], check=True)
while "from now on:" not in open("log").read():
    time.sleep(0.05)
print(*(ping(lambda: peer) for peer in old), *(ping(lambda: dial(port)) for port in (80, 81)))
END

# after REASON ANSWERS COMMAND...: the command runs beside the pod.
after() {
    sinter run --nic near0 "${program[@]}" >log 2>&1 &
    eventually grep -qs ready log
    expect "$2" "$(far python3 client.py nsenter --net=/proc/$$/ns/net "${@:3}")"
    sinter stats --json >json
    jq -e --arg reason "$1" '.counters | (.nic.withdrawn | test($reason)) and .transports.bypass.connections == 2' json \
        >/dev/null || fail "$(jq -c .counters json)"
    kill $!
    wait $! || true
    eventually is_free
    rm log
}

is_quiet() { [ -z "$(ss --no-header --tcp state connected exclude time-wait)" ]; }

join_far
# The second time, the server is in a later domain.
for words in '-- python3 server.py' '--isolation=domains -- python3 server.py as-nobody'; do
    read -ra program <<<"$words"
    after 'from 1 queues to 4' 'open open open open open' bash -c ". $GUESTS/bypass/link.bash; four_queues"
    eventually is_quiet
    after 'firewall.*"guard"' 'open closed closed open closed' nft 'add table ip guard;
        add chain ip guard in { type filter hook input priority 0; };
        add rule ip guard in tcp dport 81 reject with tcp reset; add rule ip guard in udp dport 81 reject'
    nft flush ruleset
    eventually is_quiet
    ethtool -L near0 rx 1 tx 1
    far ethtool -L far0 rx 1 tx 1
done
