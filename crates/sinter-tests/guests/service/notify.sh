#!/bin/bash
# case: outside sinter-only needs=python3 timeout=120
# The service manager hears when every program is ready, and when the pod stops. Programs do not get its socket.
. "$GUESTS/service/service.bash"

check() {
    write_server
    cat >manager.py <<'SCRIPT'
import os, socket
manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
manager.bind("manager")
for _ in range(2):
    print(manager.recv(99).decode(), os.path.exists("seen"), flush=True)
SCRIPT
    python3 -S manager.py >heard &
    eventually test -e manager
    {
        server a
        printf '[programs.b]\ncommand = ["sh", "-c", "env >seen"]\nafter = ["a"]\nready = { exit = true }\n'
    } >pod.toml
    NOTIFY_SOCKET=$PWD/manager sinter up -d "$1"
    sinter down
    wait
    expect "READY=1 True,STOPPING=1 True" "$(paste -sd , heard)"
    if grep NOTIFY_SOCKET seen; then fail "a program has the socket"; fi
}
both_ways check
