#!/bin/bash
# case: outside sinter-only needs=jq needs=python3 timeout=120
# A pod outlasts the replacement of Sinter's file, and one whose monitor speaks another version is named and can be stopped.
. "$GUESTS/service/service.bash"

write_server
server a >pod.toml
cp "$(command -v sinter)" old
./old up -d
rm old
exits 0 sinter restart a
expect "running 1" "$(field a '"\(.state) \(.restarts)"')"
exits 0 sinter down

# A monitor hangs up on a command of another version.
export SINTER_RUNTIME_DIR=$PWD/sockets
mkdir -m 700 sockets
python3 -S -c '
import socket
pod = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
pod.bind("sockets/1.sock")
pod.listen()
open("listening", "w")
while True: pod.accept()[0].recv(99)' &
eventually test -e listening
exits 0 sinter ps
has "the pod with pid $! has the monitor of another version of Sinter.*sinter down $!" err
exits 125 sinter stats
has 'another version' err
exits 125 sinter dump --pid 1
has 'another version' err
exits 0 sinter down $!
exits 143 wait $!
