#!/bin/bash
# Scripts with #! lines, started directly and by another program.
# case: outside
. "$GUESTS/case.bash"

script() {
    printf '%b' "$2" >"$1"
    chmod +x "$1"
}
script plain '#!/bin/echo\n'
script argument '#!  /bin/echo   one  two\t \n'
script no-newline '#!/bin/echo end'
script nested '#!./argument three\n'
script deeper '#!./nested\n'
script long "#!/bin/echo $(printf 'x%.0s' {1..300})\n"
script named '#!/bin/sh\ncat /proc/$$/comm\n'
for name in plain argument no-newline nested deeper long named; do
    $RUN "./$name" a 'b c'
    $RUN env "./$name" a 'b c'
done
PATH=$PWD:$PATH $RUN nested found
$RUN /lib64/ld-linux-x86-64.so.2 /bin/echo through the dynamic linker
