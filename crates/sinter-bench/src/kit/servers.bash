# shellcheck shell=bash
# Starts packaged servers. Workers, logs and persistence stay on, and connections are kept alive without Nagle's delay.

export NGINX_URL=http://127.0.0.1:8000 NGINX_TLS_URL=https://127.0.0.1:8001 HAPROXY_URL=http://127.0.0.1:8002

# await PORT: returns when something listens there.
await() {
    until (: <"/dev/tcp/127.0.0.1/$1") 2>/dev/null; do sleep 0.02; done
}

make_site() {
    mkdir -p www
    printf '%4096s' '' >www/page
}

start_redis() {
    redis-server --protected-mode no --logfile redis.log &
    await 6379
}

# start_memcached COUNT: on ports from 11211 up.
start_memcached() {
    for ((port = 11211; port < 11211 + $1; port++)); do
        memcached --user nobody --port $port --threads "$(nproc)" &
        await $port
    done
}

start_node() {
    node pastebin.js &
    await 8004
}

start_caddy() {
    make_site
    caddy file-server --listen 127.0.0.1:8003 --root www 2>caddy.log &
    await 8003
}

start_nginx() {
    make_site
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=localhost \
        -keyout key.pem -out cert.pem 2>openssl.log
    cat >nginx.conf <<END
user nobody $(id -gn nobody);
worker_processes $(nproc);
pid nginx.pid;
error_log error.log;
events { worker_connections 8192; }
http {
    $(for kind in client_body proxy fastcgi uwsgi scgi; do echo "${kind}_temp_path $kind;"; done)
    access_log access.log;
    sendfile on;
    tcp_nopush on;
    tcp_nodelay on;
    keepalive_requests 100000000;
    upstream caddy { server 127.0.0.1:8003; keepalive 100; keepalive_requests 100000000; }
    upstream node { server 127.0.0.1:8004; keepalive 100; keepalive_requests 100000000; }
    server {
        listen 8000 backlog=4096;
        listen 8001 ssl;
        ssl_certificate cert.pem;
        ssl_certificate_key key.pem;
        root www;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        location /generation { return 200 1; }
        location /small { access_log off; return 200 "$(printf '%64s' '')"; }
        location /proxied/ { proxy_pass http://caddy/; }
        location /paste { proxy_pass http://node; }
        ${NGINX_MORE:-}
    }
}
END
    nginx -p "$PWD" -c nginx.conf -e error.log
    await_worker 1
}

# await_worker GENERATION: returns when nginx answers from a configuration of that generation.
await_worker() {
    until grep -qs "^$1\$" generation; do
        exec 3<>/dev/tcp/127.0.0.1/8000
        printf 'GET /generation\r\n' >&3
        cat <&3 >generation || true
        exec 3<&-
    done
}

reload_nginx() {
    sed -i 's/return 200 1;/return 200 2;/' nginx.conf
    nginx -p "$PWD" -c nginx.conf -e error.log -s reload
    await_worker 2
    # The old workers are told to stop accepting 100 ms after the new ones start.
    sleep 0.3
}

start_haproxy() {
    cat >haproxy.cfg <<END
global
    maxconn 2000
defaults
    mode http
    http-reuse always
    timeout connect 20s
    timeout client 60s
    timeout server 60s
listen web
    bind :8002
    server nginx ${HAPROXY_SERVER:-127.0.0.1:8000}
END
    haproxy -W -q -f haproxy.cfg &
    await 8002
}

# postgres_tool NAME ARGUMENT...: runs one of PostgreSQL's programs, which refuse to be root.
postgres_tool() {
    local folders=(/usr/lib/postgresql/*/bin) owner=()
    if [ "$EUID" = 0 ]; then owner=(setpriv --reuid postgres --regid postgres --clear-groups); fi
    "${owner[@]}" "${folders[-1]}/$1" "${@:2}"
}

start_postgres() { postgres_tool pg_ctl start --silent -D data -l data/log -o '-k /tmp'; }

make_database() {
    mkdir data
    if [ "$EUID" = 0 ]; then chown postgres data; fi
    postgres_tool initdb --auth trust --no-sync data >initdb.log
    start_postgres
    postgres_tool pgbench --host 127.0.0.1 --initialize --scale 4 postgres 2>pgbench.log
    postgres_tool pg_ctl stop --silent -D data
}
