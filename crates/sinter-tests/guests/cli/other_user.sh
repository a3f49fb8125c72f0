#!/bin/bash
# case: outside sinter-only root needs=setpriv needs=python3
# Another user cannot reach a pod, even if its socket is laid open.
. "$GUESTS/cli/cli.bash"

cp "$(command -v sinter)" /tmp/sinter
nobody() { setpriv --reuid nobody --regid nogroup --clear-groups "$@"; }
sinter run -- sleep 100 &
eventually sinter ps sleep >/dev/null 2>&1
exits 125 nobody /tmp/sinter exec -- true
expect 700 "$(stat -c %a /run/sinter)"

chmod 777 /run/sinter /run/sinter/*
exits 0 nobody python3 -c '
import socket, sys
control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
control.connect(sys.argv[1])
assert control.recv(1) == b""' /run/sinter/*
kill $!

# Root sees another user's pod.
nobody /tmp/sinter run --name theirs -- sleep 100 &
eventually sinter ps theirs >/dev/null 2>&1
exits 125 sinter exec theirs -- true
has 'belongs to user 65534' err
