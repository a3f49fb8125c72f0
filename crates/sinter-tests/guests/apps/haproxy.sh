#!/bin/bash
# HAProxy in master-worker mode, in a chroot as another user, and reloaded.
# case: needs=haproxy needs=busybox needs=curl root bypass timeout=60 strict drops-root
. "$GUESTS/apps/apps.bash"

make_site
mkdir jail
configure() {
    cat >haproxy.cfg <<END
global
    chroot jail
    user nobody
    stats socket $PWD/admin level admin expose-fd listeners
defaults
    mode http
    timeout connect 20s
    timeout client 20s
    timeout server 20s
listen web
    bind 127.0.0.1:8000
    http-request return content-type text/plain string $1 if { path /version }
    server files 127.0.0.1:8001 maxconn 4
END
}
is_version() { [ "$(fetch 127.0.0.1:8000/version 2>/dev/null)" = "$1" ]; }

busybox httpd -f -p 127.0.0.1:8001 -h www &
files=$!
configure 1
haproxy -W -f haproxy.cfg 2>log &
eventually listens 8001
eventually is_version 1
answers 127.0.0.1:8000/small
configure 2
kill -USR2 $!
eventually is_version 2
fetch 127.0.0.1:8000/large | cksum
kill -USR1 $!
status wait $!
kill "$files"
status wait "$files"
