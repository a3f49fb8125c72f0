#!/bin/bash
# case: outside sinter-only
# sinter trace prints syscalls as strace does.
. "$GUESTS/cli/cli.bash"

mkfifo go
printf 'some "text"\n' >file
sinter run -- sh -c 'read -r _ <go; exec cat file missing' 2>&1 | cat >/dev/null &
eventually sinter ps sh >/dev/null 2>&1
sinter trace >all 2>all.err &
sinter trace -e close -T >some 2>some.err &
eventually test -s all.err -a -s some.err
echo >go
wait

has '^\[pid [0-9]+\] execve\("[a-z/]*/cat", ' all
has 'openat\(AT_FDCWD, "file", O_RDONLY.*\) = 3$' all
has 'read\(3, "some \\"text\\"\\n", [0-9]+\) = 12$' all
has 'openat\(AT_FDCWD, "missing", .*\) = -1 ENOENT' all
has 'exit_group\(1\) = \?' all
has '^\[pid [0-9]+\] close\(3\) = 0 <0\.[0-9]{6}>$' some
expect 0 "$(grep -vc close some)"
