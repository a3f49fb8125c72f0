#!/bin/bash
# PostgreSQL from initdb to shutdown, with pgbench.
# case: needs=pg_lsclusters needs=pgbench bypass timeout=120 strict drops-root
. "$GUESTS/apps/apps.bash"

PATH=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1):$PATH
owner=()
mkdir data
if [ "$(id -u)" = 0 ]; then
    owner=(setpriv --reuid postgres --regid postgres --clear-groups)
    chown postgres data
fi
export PGHOST=127.0.0.1 PGUSER=bench PGDATABASE=postgres

"${owner[@]}" initdb --no-sync --auth trust --username bench data >/dev/null
"${owner[@]}" pg_ctl start --silent -D data -l data/log -o '-k /tmp'
pgbench --initialize --init-steps dtGp 2>/dev/null
pgbench --no-vacuum --client 4 --jobs 2 --transactions 50 | grep -E 'processed|failed'
psql --host /tmp -Atc 'select sum(bbalance) = (select sum(delta) from pgbench_history) from pgbench_branches'
psql -Atc 'set statement_timeout = 20' -c 'select pg_sleep(100)' || true
master=$(head -n 1 data/postmaster.pid)
"${owner[@]}" pg_ctl stop --silent -D data
eventually gone "$master"
grep -Ec 'PANIC|terminated by signal' data/log || true
