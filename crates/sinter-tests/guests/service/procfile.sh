#!/bin/bash
# case: outside sinter-only timeout=120
# Procfiles and files of variables read as people mean them, and a Compose file gets directions.
. "$GUESTS/service/service.bash"

check() {
    # shellcheck disable=SC2016 # The programs' shells expand these.
    printf '%s\r\n' $'\xef\xbb\xbf# The shop' 'worker:echo "$PORT $B" && cat released' '' \
        'web: echo "$PORT $A" | tr a-z A-Z' 'release: echo done >released' >Procfile
    printf '%s\r\n' $'\xef\xbb\xbfexport A="two words" # why' '# B=no' "B='it is \$A'" >.env
    exits 0 env -u PORT sinter up "$1"
    expect "web     | 5000 TWO WORDS,worker  | 5100 it is \$A,worker  | done" "$(sort -s -k 1,1 out | paste -sd ,)"
    echo PORT=8080 >>.env
    (cd .. && sinter up "$1" -- "$1/Procfile") >out
    has '^web +\| 8080 ' out

    rm released
    echo 'C="secret' >>.env
    exits 125 sinter up "$1" Procfile
    expect 'sinter: .env:5: the value of C ends inside a quote; close the quote' "$(cat err)"
    rm .env
    echo 'no colon' >>Procfile
    exits 125 sinter up "$1" Procfile
    has '^sinter: Procfile:6: this line names no program' err
    test ! -e released

    printf 'A=file\nB=file\nC=file' >first
    echo 'B=second' >second
    cat >pod.toml <<'POD'
[programs.a]
command = ["sh", "-c", "echo $A $B $C"]
env-file = ["first", "second"]
env = { C = "own" }
POD
    exits 0 sinter up "$1"
    expect "a | file second own" "$(cat out)"
}
both_ways check

printf 'services:\n  web:\n    image: nginx\n' >compose.yaml
exits 125 sinter up
has 'compose.yaml is a Compose file' err
has '^ +runtime: sinter$' err
