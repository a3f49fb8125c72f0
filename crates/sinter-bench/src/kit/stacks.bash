# shellcheck shell=bash
# Stacks as people run them: default options, every core, and the client outside the pod.

# cpu_ticks SHELL: the clock ticks that the processes in sight and their ended children have used. Those of this shell and of
# the script are left out, since their children are the clients.
cpu_ticks() {
    awk -v shell="$1" -v script=$$ '$1 != shell && $1 != script { sub(/.*\) /, ""); sum += $12 + $13 + $14 + $15 } END { print sum }' \
        < <(cat /proc/[0-9]*/stat 2>/dev/null)
}

# with_cpu LOAD...: prints the load's requests a second, and the servers' microseconds of CPU time for each request.
with_cpu() {
    local before rate shell=$BASHPID
    before=$(cpu_ticks "$shell")
    rate=$("$@")
    awk -v rate="${rate%%[[:space:]]*}" -v ticks=$(($(cpu_ticks "$shell") - before)) -v per_second="$(getconf CLK_TCK)" -v seconds="$DURATION" \
        'BEGIN { print rate, 1e6 * ticks / per_second / seconds / rate }'
}

# Its data is in memory, so that the figure is not the disk's.
start_mariadb() {
    install -d -o mysql /run/mysqld
    mariadb-install-db --no-defaults --user=mysql --datadir=/run/mysqld/data --auth-root-authentication-method=normal &>mariadb.log
    mariadbd --no-defaults --user=mysql --datadir=/run/mysqld/data --bind-address=127.0.0.1 2>>mariadb.log &
    await 3306
    mariadb --execute 'create database sbtest'
    sysbench_oltp prepare >>mariadb.log
}

sysbench_oltp() { sysbench oltp_read_write --mysql-host=127.0.0.1 --mysql-user=root --table-size=20000 "$@"; }
mariadb_load() { sysbench_oltp --threads=8 --time="$DURATION" run | awk -F '[( ]+' '$2 == "transactions:" { print $4 }'; }

start_unbound() {
    printf '%s\n' server: 'chroot: ""' 'pidfile: ""' 'use-syslog: no' 'local-zone: "." refuse' >unbound.conf
    unbound -d -c "$PWD/unbound.conf" 2>unbound.log &
    await 53
}

dns_load() {
    echo localhost A >queries
    dnsperf -s 127.0.0.1 -c 4 -l "$DURATION" -d queries | awk '/Queries per second/ { print $4 }'
}

start_pgbouncer() {
    start_postgres
    echo '"postgres" ""' >users
    printf '%s\n' '[databases]' 'postgres = host=127.0.0.1' '[pgbouncer]' 'listen_addr = 127.0.0.1' 'unix_socket_dir =' \
        'auth_type = trust' 'auth_file = users' >pgbouncer.ini
    pgbouncer --quiet --user postgres pgbouncer.ini &
    await 6432
}

# pgbench_load PORT
pgbench_load() {
    postgres_tool pgbench --host 127.0.0.1 --port "$1" --no-vacuum --client 8 --time "$DURATION" postgres | awk '$1 == "tps" { print $3 }'
}

# A page that makes ten queries.
start_php() {
    local programs=(/usr/sbin/php-fpm?.*)
    start_mariadb
    make_site
    cat >www/rows.php <<'END'
<?php
$database = new mysqli('localhost', 'root', '', 'sbtest', 0, '/run/mysqld/mysqld.sock');
foreach (range(1, 10) as $_) echo $database->query('select c from sbtest1 where id = ' . rand(1, 20000))->fetch_column();
END
    printf '%s\n' '[global]' "error_log = $PWD/php.log" '[www]' 'user = www-data' 'listen = 127.0.0.1:9000' 'pm = static' \
        'pm.max_children = 5' >php.conf
    "${programs[-1]}" --nodaemonize --fpm-config php.conf &
    await 9000
    NGINX_MORE="location ~ php$ { fastcgi_pass 127.0.0.1:9000; fastcgi_param REQUEST_METHOD GET;
        fastcgi_param SCRIPT_FILENAME $PWD/www/rows.php; }" start_nginx
}

# php_beside COUNT: that many busy processes want the same cores. Their CPU time counts as a client's.
php_beside() {
    local hog hogs=()
    for ((hog = 0; hog < $1; hog++)); do
        while :; do :; done >/dev/null &
        hogs+=($!)
    done
    http_load 16 "$NGINX_URL/rows.php"
    for hog in "${hogs[@]}"; do kill "$hog" && { wait "$hog" || true; }; done
}

# HAProxy before nginx. Linux's side has them talk by a Unix socket, as a user who tunes would.
proxy_against_unix() {
    [ -n "$SINTER" ] || export NGINX_MORE='listen unix:/tmp/nginx.socket;' HAPROXY_SERVER=/tmp/nginx.socket
    serve 'start_nginx; start_haproxy'
    with_cpu http_load 50 "$HAPROXY_URL/page"
}

segments_sent() { awk '$1 == "Tcp:" && $12 + 0 == $12 { print $12 }' /proc/net/snmp; }

remove_cgroup() {
    echo 1 >"$CGROUP/cgroup.kill"
    until rmdir "$CGROUP" 2>/dev/null; do sleep 0.02; done
}

# The same with an eBPF redirect on Linux's side. It holds for the sockets of a cgroup that only the servers are in.
proxy_against_sockmap() {
    local join=true before figures
    if [ -z "$SINTER" ]; then
        clang -target bpf -O2 -g -idirafter /usr/include/x86_64-linux-gnu -c sockmap.c
        mount --mkdir -t bpf bpf bpf
        mount --mkdir -t cgroup2 cgroup cgroup
        CGROUP=$(mktemp --directory "$PWD/cgroup/sinter-bench-XXXXXX")
        trap remove_cgroup EXIT
        bpftool prog loadall sockmap.o bpf/programs pinmaps bpf/maps
        bpftool prog attach pinned bpf/programs/redirect msg_verdict pinned bpf/maps/sockets
        bpftool cgroup attach "$CGROUP" sock_ops pinned bpf/programs/enrol
        join="echo 0 >$CGROUP/cgroup.procs"
    fi
    serve "$join; start_nginx; start_haproxy"
    before=$(segments_sent)
    figures=$(with_cpu http_load 50 "$HAPROXY_URL/page")
    # A request and its reply take two segments on each connection that TCP carries.
    [ -n "$SINTER" ] || (($(segments_sent) - before < 3 * DURATION * ${figures%%[. ]*}))
    echo "$figures"
}

# rate_of SCRIPT: prints how often a second it runs.
rate_of() {
    local count start=${EPOCHREALTIME/./}
    for ((count = 0; ${EPOCHREALTIME/./} - start < DURATION * 1000000; count++)); do eval "$1"; done
    awk -v count=$count -v micros=$((${EPOCHREALTIME/./} - start)) 'BEGIN { print 1e6 * count / micros }'
}
