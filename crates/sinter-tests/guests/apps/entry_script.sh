#!/bin/bash
# An entry script that prepares as root, drops privilege and ends in exec.
# case: root needs=setpriv
. "$GUESTS/apps/apps.bash"

cat >server <<'END'
[ $$ = "$1" ] && echo same process
id -u; id -G
touch data/own && stat -c %u data/own
cat secret 2>/dev/null || echo cannot read
kill -0 $PPID 2>/dev/null || echo cannot signal
END
cat >entry <<'END'
install -d -o 4321 data
install -m 600 /dev/null secret
exec setpriv --reuid 4321 --regid 4322 --groups 4323 sh server $$
END
sh entry
cat secret
id -u
