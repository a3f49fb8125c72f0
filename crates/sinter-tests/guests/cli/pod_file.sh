#!/bin/bash
# case: outside sinter-only
# Mistakes in a pod file show before anything starts, and the way it was saved does not matter.
. "$GUESTS/cli/cli.bash"

printf '[programs.a]\ncommand = "touch started"\n\n[programs.b]\ncomand = "true"\n' >pod.toml
exits 125 sinter up
has '^sinter: pod.toml:5: unknown key .comand.' err
has 'did you mean .command.' err
printf '[programs.a]\ncommand = "touch started"\n[programs.b]\ncommand = "no-such"\n' >pod.toml
exits 127 sinter up
has '^sinter: pod.toml:4: no-such: command not found' err
test ! -e started

printf '\xef\xbb\xbf[programs.a]\r\ncommand = """echo \r\none"""' >pod.toml
exits 0 sinter up --plain
expect "a | one" "$(cat out)"
for encoding in UTF-16LE UTF-16BE; do
    printf '\xef\xbb\xbf[programs.a]\r\ncommand = "echo café"\r\n' | iconv -f UTF-8 -t $encoding >pod.toml
    exits 0 sinter up --plain
    expect "a | café" "$(cat out)"
done
printf '[programs.a]\ncommand = "echo caf\xe9"\n' >pod.toml
exits 125 sinter up
has '^sinter: pod.toml:2: this is not UTF-8' err
exits 125 sinter up /dev/zero
has 'over 1 MiB' err
exits 125 sinter up /bin/true
has 'not UTF-8' err
exits 125 sinter up missing.toml
has 'no pod file missing.toml' err
