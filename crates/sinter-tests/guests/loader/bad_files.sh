#!/bin/bash
# A file that cannot run gets one line that names it and the cause, and a shell's status.
# case: outside sinter-only
. "$GUESTS/case.bash"

# refused FILE STATUS CAUSE
refused() {
    expect "$1: status $2" "$1: $(status "${run[@]}" "$1" 2>error)"
    expect 1 "$(wc -l <error)"
    grep -F -- "${1#./}" error | sed "s|${1#./}||" | grep -Eiq "^sinter: .*($3)" || fail "$1: $(cat error)"
}

# altered NAME OFFSET BYTES: a copy of a good program with some bytes changed.
altered() {
    cp /bin/true "$1"
    printf '%b' "$3" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
}

read -ra run <<<"$RUN"
install -m 644 /bin/true a
mkdir b
head -c 100 /bin/true >c
head -c 5000 /bin/true >d
altered e 4 '\x01'
altered f 18 '\xb7'
altered g "$(grep -abo -m1 /lib64/ld /bin/true | head -1 | cut -d: -f1)" /gone
echo '#!/gone' >h
for name in a b c d e f g h; do mv "$name" "file-$name"; done
chmod +x file-[c-h]

refused no-such-program 127 'not found|no such'
refused ./file-z 127 'not found|no such'
refused ./file-a 126 'permission|not executable'
refused ./file-b 126 'directory|permission'
refused ./file-c 126 'truncated'
refused ./file-d 126 'truncated'
refused ./file-e 126 '32-bit'
refused ./file-f 126 'architecture|x86-64'
refused ./file-g 127 'interpreter|/gone'
refused ./file-h 127 'interpreter|/gone'
