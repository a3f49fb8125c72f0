#!/bin/bash
# nginx as a daemon with two workers and TLS, reloaded and made to reopen its logs under load.
# case: needs=nginx needs=curl needs=openssl bypass timeout=60 strict drops-root
. "$GUESTS/apps/apps.bash"

make_site
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=localhost -keyout key -out cert 2>/dev/null
configure() {
    cat >nginx.conf <<END
worker_processes 2;
pid nginx.pid;
error_log error.log;
events {}
http {
    $(for kind in client_body proxy fastcgi uwsgi scgi; do echo "${kind}_temp_path $kind;"; done)
    access_log access.log;
    sendfile on;
    server {
        listen 8000;
        listen 8001 ssl;
        ssl_certificate cert;
        ssl_certificate_key key;
        root www;
        location /version { return 200 "$1"; }
        location /proxy/ { proxy_pass http://127.0.0.1:8000/; }
    }
}
END
}
control() { nginx -p "$PWD" -c nginx.conf -e error.log "$@"; }
is_version() { [ "$(fetch 127.0.0.1:8000/version)" = "$1" ]; }

configure 1
control
eventually test -s nginx.pid
answers https://127.0.0.1:8001/proxy/small
fetch 127.0.0.1:8000/large https://127.0.0.1:8001/proxy/large | cksum

keep_asking 127.0.0.1:8000/small &
mv access.log access.log.1
kill -USR1 "$(cat nginx.pid)"
eventually logged 1 small access.log
touch enough
wait $!

# A worker that retires may close a connection on which no request has come yet, so this load retries.
rm enough
until [ -e enough ]; do fetch --retry 3 --retry-all-errors 127.0.0.1:8000/small >/dev/null 2>&1; done &
configure 2
control -s reload
eventually is_version 2
touch enough
wait $!

master=$(cat nginx.pid)
control -s quit
eventually gone "$master"
grep -v 'signal process started' error.log || true
