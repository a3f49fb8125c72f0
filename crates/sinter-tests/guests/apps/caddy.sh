#!/bin/bash
# Caddy serves files, proxies to itself, and is stopped through its admin endpoint.
# case: needs=caddy needs=curl bypass timeout=60
. "$GUESTS/apps/apps.bash"

make_site
cat >Caddyfile <<'END'
:8000 {
	root * www
	file_server
}
:8001 {
	reverse_proxy 127.0.0.1:8000
}
END
caddy run 2>log &
eventually logged 1 'serving initial configuration' log
answers 127.0.0.1:8001/small
fetch 127.0.0.1:8001/large | cksum
caddy stop 2>/dev/null
status wait $!
