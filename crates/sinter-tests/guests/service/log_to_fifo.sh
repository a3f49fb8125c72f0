#!/bin/bash
# case: outside sinter-only needs=jq
# A `log` that is a FIFO with no reader yet holds up neither the start nor other commands, and loses nothing.
. "$GUESTS/service/service.bash"

mkfifo words
printf '[programs.talker]\ncommand = ["sh", "-c", "echo early; exec sleep 1000"]\nlog = "words"\n' >pod.toml
sinter up -d
is talker '.state == "running"' || fail "$(sinter ps)"
expect early "$(head -n 1 words)"
sinter down
