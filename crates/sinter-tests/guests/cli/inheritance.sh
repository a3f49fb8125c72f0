#!/bin/bash
# case: outside sinter-only
# shellcheck disable=SC2016
# A program inherits what it would on Linux, however much there is.
. "$GUESTS/cli/cli.bash"

same() { expect "$("$@" 2>&1; echo $?)" "$(sinter run -- "$@" 2>&1; echo $?)"; }

(trap '' PIPE HUP && same grep -E '^Sig(Ign|Blk)' /proc/self/status)
same grep -E '^Sig(Ign|Blk)' /proc/self/status
(umask 027 && ulimit -Sn 99 && same sh -c 'umask; ulimit -n')
mapfile -t many < <(seq 100000)
same sh -c 'echo $#' - "${many[@]}"
(
    for number in $(seq 10 400); do eval "exec $number</dev/null"; done
    same ls /proc/self/fd
)
expect closed "$(sinter run -- sh -c 'test -e /dev/fd/0 || test -e /dev/fd/2 || echo closed' <&- 2>&-)"

# The reader sees end of file as soon as the program closes the pipe.
mkfifo pipe
sinter run -- sh -c 'exec sleep 100 >&-' >pipe &
cat pipe
kill $!
