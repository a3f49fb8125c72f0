#!/bin/bash
# case: root outside sinter-only needs=jq needs=setpriv
# A pod's own program can go on to plain Linux, in a pod of any user, and the user can name programs for that.
. "$GUESTS/cli/cli.bash"

cp /bin/dash shell
chown 1234 shell
chmod 4755 shell
chmod 755 .
as_nobody=(setpriv --reuid=65534 --regid=65534 --clear-groups)
# shellcheck disable=SC2016 # The inner shell expands it.
report='echo $$ $(id -u); exit 3'

for start in env "${as_nobody[*]}"; do
    for first in ./shell env; do
        words=(./shell -pc "$report")
        [ $first = ./shell ] || words=(env "${words[@]}")
        $start sinter run -- "${words[@]}" >out 2>err &
        pid=$!
        status wait $pid >said
        expect "$pid 1234 status 3" "$(cat out said err | xargs)"
    done
done
exits 3 sinter run -- "${as_nobody[@]}" ./shell -pc "$report"
has ' 1234$' out

# The pod has to outlast this exec, so the program gets another pid.
exits 3 sinter run --grace 0 -- sh -c "sleep 1000 & exec ./shell -pc '$report'"
has ' 1234$' out
has 'shell runs on plain Linux as pid' err

# Nothing leaves at the other levels, as under no_new_privs.
exits 3 sinter run --isolation none -- ./shell -pc "$report"
has ' 0$' out
exits 3 setpriv --no-new-privs sinter run -- ./shell -pc "$report"
has ' 0$' out
exits 125 sinter run --isolation none --native sleep -- true
has 'native' err
exits 125 sinter run --native ./missing -- true
has 'missing' err

sinter check ./shell >out
has 'shell +native' out

sinter run --native sleep -- sh -c 'sleep 1000; echo $?' >said 2>err &
is_listed() { sinter ps --json >json && jq -e '.pods[].processes[] | select(.command == ["sleep", "1000"])' json >native; }
eventually is_listed
holds '.not_fused | test("plain Linux")' native
expect "$(realpath "$(command -v sleep)")" "$(readlink "/proc/$(jq .pid native)/exe")"
kill "$(jq .pid native)"
wait $!
expect 143 "$(cat said)"

# What it leaves behind is no longer the pod's, and does not hold up its end.
exits 0 sinter run -- sh -c './shell -c "sleep 1000 >/dev/null 2>&1 &"; true'
expect '' "$(cat err)"

# A stand-in is outside its guest's chroot, so there it must execute nothing.
# shellcheck disable=SC2016 # It is Perl's.
sinter run --isolation domains -- perl -MPOSIX -e '$| = 1; if (!fork) { chroot "."; setuid 1; print $$; sleep } wait' >jailed &
eventually test -s jailed
has 'Seccomp:.2' "/proc/$(cat jailed)/status"
kill "$(cat jailed)"
wait $!
