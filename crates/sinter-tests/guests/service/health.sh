#!/bin/bash
# case: outside sinter-only needs=jq needs=python3 timeout=120
# A program is ready at a 2xx reply, and is restarted when it keeps failing its live check.
. "$GUESTS/service/service.bash"

check() {
    # It refuses its first two requests, and then answers as long as no file says otherwise.
    cat >server.py <<'SCRIPT'
import contextlib, os, socket
server = socket.create_server(("127.0.0.1", 8080))
count = 0
while True:
    with contextlib.suppress(OSError), server.accept()[0] as client:
        if not client.recv(4096).startswith(b"GET /health?deep=1 HTTP/1.1\r\nHost: localhost:8080\r\n"):
            continue
        count += 1
        is_sick = count <= 2 or os.path.exists(f"sick-{os.getpid()}")
        print("sick" if is_sick else "well", flush=True)
        client.sendall(b"HTTP/1.1 %d \r\n\r\n" % (503 if is_sick else 204))
SCRIPT
    cat >pod.toml <<'POD'
[programs.web]
command = "python3 -S server.py"
ready = { http = "http://localhost:8080/health?deep=1", timeout = "100s" }
live = { http = "http://localhost:8080/health?deep=1", interval = "20ms", timeout = "100s", failures = 2 }
[programs.hung]
command = "sleep 1000"
live = { command = "sleep 1000", interval = "20ms", timeout = "20ms", failures = 1, start-period = "0s" }
[programs.slow]
command = "sleep 1000"
live = { command = ["sh", "-c", "echo >>tries; false"], interval = "20ms", failures = 1, start-period = "1h" }
POD
    sinter up -d "$1" 2>/dev/null
    expect "web | sick,web | sick,web | well" "$(sinter logs web | sed -n 1,3p | paste -sd ,)"
    touch "sick-$(field web .pid)"
    eventually is web '.restarts == 1 and .state == "running"'
    logged 'web has failed its live check 2 times in a row \(the reply had status 503\); restarting it'
    eventually is hung '.restarts > 0'
    logged 'hung has failed its live check \(there was no answer in time\)'
    eventually awk 'END { exit NR < 3 }' tries
    expect 0 "$(field slow .restarts)"
    sinter down

    printf '[programs.a]\ncommand = "sleep 1000"\nready = { http = "http://127.0.0.1:9", timeout = "50ms" }' >pod.toml
    exits 1 sinter up "$1"
    has 'a is not ready after 50ms of waiting for a 2xx reply from http://127.0.0.1:9/' err
}
both_ways check
