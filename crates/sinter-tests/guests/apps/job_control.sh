#!/bin/bash
# An interactive bash on a terminal: Ctrl-Z, bg, fg and Ctrl-C.
# case: outside needs=script
. "$GUESTS/apps/apps.bash"

# enter KEYS PATTERN [COUNT]: types, and waits until the screen shows the pattern.
enter() {
    printf '%b' "$1" >&3
    eventually logged "${3:-1}" "$2" screen
    echo "saw $2"
}

cat >job <<'END'
echo started
while :; do read -r line && echo "got $line"; done
END
mkfifo keyboard
# A background job starts with SIGINT ignored.
env --default-signal TERM=dumb script --quiet --return --command "$RUN bash --norc -i" /dev/null <keyboard >screen &
exec 3>keyboard
enter 'PS1="status \\$?> "; set -b; bash job\n' started
enter 'one\n' 'got one'
enter '\032' Stopped
enter 'bg\n' Stopped 2
enter 'fg\ntwo\n' 'got two'
enter '\003' 'status 130'
echo 'exit 5' >&3
status wait $!
