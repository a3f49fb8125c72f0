# shellcheck shell=bash
# What the scripts for packaged programs share.
. "$GUESTS/case.bash"

# Fills www/ with a small and a large file.
make_site() {
    mkdir www
    echo hello >www/small
    seq 200000 >www/large
}

fetch() {
    curl --fail --silent --show-error --insecure "$@"
}

# answers URL: fetches it 200 times over 8 connections, and counts the different replies.
answers() {
    fetch --parallel --parallel-max 8 --no-progress-meter "$1?[1-200]" | sort | uniq -c
}

# keep_asking URL: fetches it over new connections until the file `enough` exists.
keep_asking() {
    until [ -e enough ]; do fetch --header 'Connection: close' "$1?[1-10]" >/dev/null; done
}

# logged COUNT PATTERN FILE: whether at least so many lines match.
logged() {
    [ -e "$3" ] && [ "$(grep -c "$2" "$3")" -ge "$1" ]
}
