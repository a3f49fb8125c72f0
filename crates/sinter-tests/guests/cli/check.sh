#!/bin/bash
# case: outside sinter-only needs=jq needs=cc
# sinter check tells fused from beside and refused.
. "$GUESTS/cli/cli.bash"

echo 'int main(void) { return 0; }' | cc -x c -no-pie -o fixed -
head -c 1000 /bin/true >cut-short
printf '#!/no/such\n' >orphan
chmod +x cut-short orphan
cat >pod.toml <<'POD'
[programs]
a.command = "./fixed"
b.command = "./fixed"
c = { command = "true", fuse = false }
d.command = "true"
POD
sinter check --json | holds '.version == 1 and [.programs[].verdict] == ["fused", "beside", "beside", "fused"]'
exits 0 sinter check
has '^b +beside +it must load at 0x400000, where a is' out
exits 1 sinter check true ./cut-short orphan no-such
has '^true +fused' out
has 'cut-short +refused .*truncated' out
has 'orphan +refused .*/no/such' out
has 'no-such +refused .*not found' out
