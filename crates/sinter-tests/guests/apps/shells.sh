#!/bin/bash
# The same script in dash and in bash.
# case: needs=dash strict
. "$GUESTS/apps/apps.bash"

cat >script <<'END'
trap 'echo leaving' EXIT
trap 'echo signalled' USR1
kill -USR1 $$
echo "$(echo "$(echo nested)")"
yes | head -n 2
(exit 3) &
wait $!
echo "background $?"
mkfifo "fifo-$1"
echo through a fifo >"fifo-$1" &
cat "fifo-$1"
wait
exec 3>file
echo redirected >&3
cat /dev/stdin <file
timeout 0.05 sleep 10
echo "timeout $?"
missing-program 2>/dev/null
echo "missing $?"
(ulimit -n 50; umask 077; sh -c 'ulimit -n; umask')
END
for shell in dash bash; do "$shell" script "$shell"; done
diff <(seq 3) <(seq 2 4) || true
