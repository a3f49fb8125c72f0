# shellcheck shell=bash
# What a script needs: `. "$GUESTS/case.bash"`.
set -euo pipefail

# fail MESSAGE: ends the case as failed.
fail() {
    echo "failed: $*" >&2
    exit 1
}

# skip REASON: skips the case, because this machine lacks something.
skip() {
    echo "$*"
    exit 77
}

# eventually COMMAND...: repeats the command until it succeeds. The case's timeout bounds the wait.
# How often it fails first varies, so its complaints are dropped.
eventually() {
    until "$@" 2>/dev/null; do sleep 0.05; done
}

# listens PORT: whether something accepts connections on that loopback port.
listens() {
    (: <"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

# gone PID: whether that process has ended and been reaped.
gone() {
    ! kill -0 "$1" 2>/dev/null
}

# status COMMAND...: runs the command and prints its exit status.
status() {
    local code=0
    "$@" || code=$?
    echo "status $code"
}

# expect WANT GOT: fails unless the two are equal.
expect() {
    [ "$1" = "$2" ] || fail "want '$1', got '$2'"
}
