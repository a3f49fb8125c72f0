#!/bin/bash
# Gunicorn replaces a worker that is killed, and stops cleanly.
# case: needs=gunicorn needs=curl bypass timeout=60
. "$GUESTS/apps/apps.bash"

cat >site_app.py <<'END'
import os
def application(request, respond):
    respond("200 OK", [])
    return [b"%d" % os.getpid() if request["PATH_INFO"] == "/pid" else b"hello\n"]
END
gunicorn --workers 2 site_app 2>log &
eventually listens 8000
answers 127.0.0.1:8000/
kill -KILL "$(fetch 127.0.0.1:8000/pid)"
eventually logged 3 'Booting worker' log
answers 127.0.0.1:8000/
kill $!
status wait $!
