#!/bin/bash
# Writers whose peers do not read are made to wait before the cgroup runs out, even if programs fill most of it.
# case: outside root needs=python3 timeout=60
. "$GUESTS/oci/oci.bash"

group=$(memory_cgroup 160M)

cat >program.py <<'END'
import contextlib, socket

ballast, block = b"x" * (80 << 20), bytes(4 << 20)
listener = socket.create_server(("127.0.0.1", 0))
pairs = [(socket.create_connection(listener.getsockname()), listener.accept()[0]) for _ in range(100)]
counts = [0] * len(pairs)
for index, (client, _) in enumerate(pairs):
    with contextlib.suppress(BlockingIOError):
        while True:
            counts[index] += client.send(block, socket.MSG_DONTWAIT)
for count, (client, server) in zip(counts, pairs):
    client.close()
    assert sum(map(len, iter(lambda: server.recv(1 << 20), b""))) == count
print("all arrived")
END
(
    echo 0 >"$group/cgroup.procs"
    exec $RUN python3 program.py
)
