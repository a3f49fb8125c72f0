#!/bin/bash
# Redis as a daemon: a snapshot, a rewrite of the append-only file, and a restart from each.
# case: needs=redis-server needs=redis-benchmark bypass timeout=60 strict
. "$GUESTS/apps/apps.bash"

reports() { redis-cli info persistence 2>/dev/null | grep "^$1" >/dev/null; }
start() {
    redis-server --daemonize yes --pidfile "$PWD/pid" "$@" >/dev/null
    eventually reports loading:0
}
stop() {
    local pid
    pid=$(cat pid)
    redis-cli shutdown nosave
    eventually gone "$pid"
}

start
redis-benchmark -n 5000 -c 20 incr counter >/dev/null
seq 200000 | redis-cli -x set large
redis-cli bgsave
eventually reports rdb_bgsave_in_progress:0
stop

start
redis-cli get counter
redis-cli config set appendonly yes
redis-benchmark -n 5000 -c 20 -P 10 incr counter >/dev/null
eventually reports aof_rewrite_in_progress:0
redis-cli bgrewriteaof >/dev/null
eventually reports aof_rewrite_scheduled:0
eventually reports aof_rewrite_in_progress:0
reports aof_last_bgrewrite_status:ok
stop

start --appendonly yes
redis-cli get counter
redis-cli get large | cksum
stop
