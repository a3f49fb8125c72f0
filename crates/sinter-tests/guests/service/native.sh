#!/bin/bash
# case: outside sinter-only needs=jq timeout=120
# `native = true` runs a program on plain Linux, and the pod's `native` list each execution of those files.
. "$GUESTS/service/service.bash"

cp "$(command -v sleep)" listed
cat >pod.toml <<'POD'
native = ["./listed"]
isolation = "domains"
[programs.outside]
command = ["sh", "-c", "echo hello; exec sleep 1000"]
native = true
[programs.inside]
command = "sleep 1000"
[programs.leaves]
command = ["sh", "-c", "exec ./listed 1000"]
POD
# runs PROGRAM FILE: whether the kernel has executed that file for the program.
runs() {
    [ "/proc/$(field "$1" .pid)/exe" -ef "$(command -v "$2")" ]
}
sinter check --json | holds '[.programs[].verdict] == ["native", "fused", "fused"]'
sinter up -d
eventually runs outside sleep
eventually runs leaves ./listed
runs inside sinter
logged 'outside +\| hello'
is outside '.native and .processes == 1 and .memory_bytes > 0'
exits 0 sinter ps
has 'outside +[0-9]+ +- +no: on plain Linux.* running' out

sed -i '/native = true/d' pod.toml
exits 0 sinter reload
has 'changed outside' err
runs outside sinter
left=$(field leaves .pid)
sinter down
gone "$left"

# The key needs no way out of the pod, so it works at every level. What the program leaves behind ends with the pod.
printf '[programs.a]\ncommand = ["sh", "-c", "sleep 1000 & echo $! >left"]\nnative = true\n' >pod.toml
exits 0 sinter up --isolation none
has '1 process is left' err
gone "$(cat left)"

printf 'native = true\n[programs.a]\ncommand = "true"\n' >pod.toml
exits 125 sinter up
has 'belongs below' err
