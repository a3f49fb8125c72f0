#!/bin/bash
# What becomes of programs that outlive the first.
# case: outside sinter-only
. "$GUESTS/case.bash"

cat >program <<'END'
(trap 'touch terminated; exit' TERM; touch ready; while :; do sleep 0.02; done) 2>/dev/null &
until [ -e ready ]; do sleep 0.02; done
exit 3
END
$RUN sh program 2>notice || echo $? >code
expect 3 "$(cat code)"
expect 1 "$(grep -c '^sinter:' notice)"
test -e terminated

${RUN% --} --wait-all -- sh -c '(sleep 0.1; touch finished) &'
test -e finished
