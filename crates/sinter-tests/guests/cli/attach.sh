#!/bin/bash
# A tracer that `sinter exec` starts attaches to the program of `sinter run`, whose pid looks after the pod.
# case: outside sinter-only root needs=strace needs=redis-server timeout=60
. "$GUESTS/case.bash"

sinter run --name cache -- redis-server --save '' >log 2>&1 &
server=$!
eventually listens 6379
exec 3<>/dev/tcp/127.0.0.1/6379
sinter exec cache -- sh -c "strace -qq -f -e trace=write -o calls -p $server; echo traced" >shell &
is_traced() { echo PING >&3 && read -r <&3 && grep -q PONG calls; }
eventually is_traced
redis-cli shutdown
wait "$server"
wait
expect traced "$(cat shell)"
expect '' "$(grep '^sinter' log || true)"
has_no_agent() { ! pgrep -r RSD sinter-attach; }
eventually has_no_agent
