#!/bin/bash
# case: outside sinter-only needs=jq needs=script timeout=120
# Output is kept up to a bound, stays text, can be followed, and goes on in a new file after a rename.
. "$GUESTS/service/service.bash"

check() {
    mkfifo words
    cat >pod.toml <<'POD'
[programs.echo]
command = ["sh", "-c", "exec cat <>words"]
log = "echo.log"
[programs.count]
command = "seq 400000"
ready = { exit = true }
[programs.odd]
command = ["printf", 'a\033[2Jb\tc\377\r\n']
ready = { exit = true }
POD
    sinter up -d "$1"
    exits 0 sinter logs odd
    expect $'odd | a\\u{1b}[2Jb\tc\\xff' "$(cat out)"
    exits 0 sinter logs count
    has 'earlier lines of count were not kept' err
    first=$(head -n 1 out | cut -d ' ' -f 3)
    ((first > 200000 && first < 399000)) || fail "the first line kept is $first"
    seq "$first" 400000 | sed 's/^/count | /' | cmp - out
    expect "count | 399999,count | 400000" "$(sinter logs -n 2 count | paste -sd ,)"
    exits 125 sinter logs ecko
    has 'did you mean .echo.' err

    # A follower that reads nothing holds nobody up.
    mkfifo stalled
    exec 3<>stalled
    sinter logs -f count >stalled 2>/dev/null &
    stalled=$!
    sinter logs -f echo >followed &
    echo one >words
    eventually grep -q one followed
    mv echo.log echo.log.1
    echo two >words
    eventually grep -q two followed
    expect "one two" "$(cat echo.log.1) $(cat echo.log)"
    kill "$(field echo .pid)"
    eventually logged '^sinter: echo was killed by SIGTERM$'
    kill $stalled
    sinter down
    wait $!
    expect "echo | one,echo | two" "$(paste -sd , followed)"

    sed -i 1,6d pod.toml
    NO_COLOR=1 script --quiet --command "sinter up $1" /dev/null </dev/null >screen
    has '^odd \| a\\u\{1b\}\[2Jb' screen
}
both_ways check
