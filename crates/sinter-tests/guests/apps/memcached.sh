#!/bin/bash
# Memcached with its four threads, under several clients.
# case: needs=memcached bypass strict drops-root
. "$GUESTS/apps/apps.bash"

ask() {
    exec 3<>/dev/tcp/127.0.0.1/11211
    printf '%s\r\n' "$@" quit >&3
    tr -d '\r' <&3
}

memcached -u nobody -l 127.0.0.1 &
server=$!
eventually listens 11211
ask 'set counter 0 0 1' 0
mapfile -t increments < <(yes 'incr counter 1' | head -n 500)
clients=()
for _ in 1 2 3 4; do
    ask "${increments[@]}" >/dev/null &
    clients+=($!)
done
wait "${clients[@]}"
ask 'get counter'
kill "$server"
status wait "$server"
