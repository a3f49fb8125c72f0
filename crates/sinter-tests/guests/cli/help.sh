#!/bin/bash
# case: outside sinter-only needs=script
# Every command has help with an example, a man page and completions. Colour needs a terminal.
. "$GUESTS/cli/cli.bash"

sinter manual man
sinter completions bash >rules
bash -n rules
for command in $(sinter --help | sed -n '/^Commands/,/^$/s/^  \([a-z]*\) .*/\1/p' | grep -vx help); do
    exits 0 sinter "$command" --help
    has "^  sinter $command" out
    has '^\.SH NAME' "man/sinter-$command.1"
    has "sinter,$command" rules
done

exits 125 sinter run --isolation=bogus -- true
has '^sinter: invalid value' err
exits 125 sinter run --nic memif:link -- true
has 'needs an address' err

export TERM=xterm
escapes() { script --quiet --command "$1" /dev/null </dev/null | grep -c $'\e' || true; }
expect 2 "$(escapes 'sinter check true')"
expect 0 "$(escapes 'NO_COLOR=1 sinter check true')"
expect 0 "$(escapes 'sinter check true | cat')"
