#!/bin/bash
# case: root outside sinter-only needs=jq needs=setpriv needs=ps
# A program of a pod file that has a user starts in a domain of its own, and a pod's first program can move too.
. "$GUESTS/cli/cli.bash"

cat >pod.toml <<'POD'
isolation = "domains"
[programs]
admin = { command = ["sleep", "1000"] }
plain = { command = ["sleep", "1000"], user = "nobody" }
POD
sinter check pod.toml >out
has 'plain .*beside .*domain' out
sinter up 2>/dev/null &
placed() { sinter ps --json | jq -e '[.pods[].processes[] | {(.program): .domain}] | add == {admin: 0, plain: 1}' >/dev/null; }
eventually placed
exits 3 sinter exec -- setpriv --reuid=1 sh -c 'id -u; exit 3'
expect 1 "$(cat out)"
kill $!
wait $! || true

exits 4 sinter run --isolation=domains -- setpriv --reuid=1 sh -c 'sh -c "grep CapPrm /proc/self/status"; exit 4'
has 'CapPrm:.0{16}' out
expect '' "$(cat err)$(find /run/sinter -type s)"

# Only the host can weigh one domain against another.
cat >pod.toml <<'POD'
isolation = "domains"
[programs]
batch = { command = ["sleep", "1000"], user = "daemon", class = "batch" }
nice = { command = ["nice", "-n", "7", "setpriv", "--reuid=2", "sleep", "1000"] }
later = { command = ["setpriv", "--reuid=3", "nice", "-n", "9", "sleep", "1000"] }
POD
sinter up 2>/dev/null &
own=$(nice)
are_weighed() {
    ps -o ruid=,ni= -C sinter-space | awk '{ print $1, $2 }' | sort -u >out
    printf '0 %d\n1 19\n2 %d\n3 %d\n' "$own" "$(nice -n 7 nice)" "$(nice -n 9 nice)" | cmp -s - out
}
eventually are_weighed
kill $!
wait $! || true
