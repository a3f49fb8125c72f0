#!/bin/bash
# Static busybox as shell, server, client and tools.
# case: needs=busybox bypass
. "$GUESTS/apps/apps.bash"

make_site
busybox httpd -f -p 127.0.0.1:8000 -h www &
eventually listens 8000
busybox sh <<'END'
for i in $(seq 10); do wget -qO- http://127.0.0.1:8000/small; done | uniq -c
wget -qO- http://127.0.0.1:8000/large | gzip | gunzip | cksum
tar -cf - www | tar -tf - | sort
END
kill $!
status wait $!
