# shellcheck shell=bash
# What the tests of the `sinter` command share.
. "$GUESTS/case.bash"

# has PATTERN FILE: fails unless a line of the file matches.
has() {
    grep -Eq -- "$1" "$2" || fail "nothing like '$1' in: $(cat "$2")"
}

# holds FILTER [FILE]: fails unless the jq filter is true of the JSON.
holds() {
    local json
    json=$(cat "${2:--}")
    jq --exit-status "$1" <<<"$json" >/dev/null || fail "not $1: $json"
}

# exits STATUS COMMAND...: fails unless the command ends so. Its output goes to the files out and err.
exits() {
    local code=0
    "${@:2}" >out 2>err || code=$?
    [ "$code" = "$1" ] || fail "status $code, not $1, from ${*:2}: $(cat out err)"
}

# both_ways FUNCTION: calls it in a new folder with --plain, and in another with an option that changes nothing.
both_ways() {
    for mode in --plain --idle=sleep; do
        mkdir "./$mode"
        (cd "./$mode" && "$1" "$mode")
    done
}

# redis_pod: starts a pod named store, and sets $pod to its pid.
redis_pod() {
    sinter run --name store -- redis-server --save '' >redis.log &
    # shellcheck disable=SC2034 # The caller uses it.
    pod=$!
    eventually grep -qs 'Ready to accept' redis.log
}
