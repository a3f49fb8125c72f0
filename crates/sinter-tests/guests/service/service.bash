# shellcheck shell=bash
# What the tests of a pod as a service share.
. "$GUESTS/cli/cli.bash"

# field PROGRAM FILTER: prints what the jq filter makes of that program in `sinter ps`.
field() {
    sinter ps --json | jq --raw-output --arg name "$1" ".pods[].programs[] | select(.name == \$name) | $2"
}

# is PROGRAM FILTER: whether the filter is true of it.
is() {
    [ "$(field "$1" "$2")" = true ]
}

# logged PATTERN [PROGRAM...]: whether `sinter logs` has such a line.
logged() {
    sinter logs "${@:2}" >logged && grep -Eq -- "$1" logged
}

# write_server: writes `serve NAME`, which notes its starts and stops in `events`, and has NAME.up while it runs.
write_server() {
    cat >serve <<'SCRIPT'
trap 'rm "$1.up"; echo "$1 stops" >>events; exit 0' TERM
echo "$1 starts" >>events
echo "I am $1${WORD:+ with $WORD}"
: >"$1.up"
while :; do sleep 0.05 & wait; done
SCRIPT
}

# server NAME [KEY...]: prints a program of a pod file that runs it.
server() {
    printf '[programs.%s]\ncommand = "sh serve %s"\nready = { command = "test -e %s.up" }\n' "$1" "$1" "$1"
    printf '%s\n' "${@:2}"
}

# happened EVENTS: fails unless those are the events since the last call.
happened() {
    expect "$1" "$(paste -sd , events)"
    : >events
}
