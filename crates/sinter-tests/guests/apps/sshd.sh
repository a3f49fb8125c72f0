#!/bin/bash
# OpenSSH's server with the distribution's PAM stack, which gives each session a login id.
# case: needs=sshd needs=ssh root outside timeout=60
. "$GUESTS/apps/apps.bash"

mount -t tmpfs log /var/log
mkdir -p /run/sshd
for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
cat >config <<END
ListenAddress 127.0.0.1:2222
HostKey $PWD/host
AuthorizedKeysFile $PWD/user.pub
PidFile none
StrictModes no
UsePAM yes
END

remote() {
    ssh -q -F none -p 2222 -i user -o IdentitiesOnly=yes -o BatchMode=yes -o StrictHostKeyChecking=no \
        -o UserKnownHostsFile=known "${@:1:$#-1}" root@127.0.0.1 "${!#}"
}

$RUN "$(command -v sshd)" -D -e -f config 2>log &
eventually listens 2222
remote 'id -un; cat /proc/self/loginuid; echo' </dev/null
seq 50000 | remote 'tac | head -n 1'
status remote -tt 'test -t 0 && exit 3' </dev/null
kill $!
status wait $!
