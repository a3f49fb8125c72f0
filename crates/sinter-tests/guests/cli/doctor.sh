#!/bin/bash
# case: outside sinter-only needs=jq
# sinter doctor finds that pods run here, and gives a fix for what is missing.
. "$GUESTS/cli/cli.bash"

sinter doctor --json | holds '.version == 1 and all(.features[]; .available or (.mend and (.required | not)))'
SINTER_RUNTIME_DIR=/proc/none exits 0 sinter doctor
has '^pod +ok' out
has '^control +missing' out
has 'Set SINTER_RUNTIME_DIR' out
