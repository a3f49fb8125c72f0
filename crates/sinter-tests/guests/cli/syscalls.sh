#!/bin/bash
# case: outside sinter-only needs=jq
# sinter syscalls lists the table, and the compatibility page is what it makes of that.
. "$GUESTS/cli/cli.bash"

sinter syscalls --json rseq getpid | holds '.version == 1 and
    [.syscalls[] | [.name, .number, .support, .errno]] == [["getpid", 39, "full", null], ["rseq", 334, "declined", "ENOSYS"]]'
exits 125 sinter syscalls getpdi
has 'did you mean .getpid.' err

sinter syscalls --markdown | diff "$GUESTS/../../../docs/compatibility.md" - ||
    fail "the page is out of date: cargo run -p sinter -- syscalls --markdown >docs/compatibility.md"
