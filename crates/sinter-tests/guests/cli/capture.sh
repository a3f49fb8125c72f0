#!/bin/bash
# case: outside sinter-only needs=tshark needs=redis-server
# tshark reads a capture as whole TCP streams with no fault in them.
. "$GUESTS/cli/cli.bash"

redis_pod
sinter capture -w capture.pcapng 2>said &
eventually test -s said
seq 100000 >value
sinter exec -- redis-cli -x set key <value
if [ -e /proc/net/if_inet6 ]; then sinter exec -- redis-cli -h ::1 ping; else sinter exec -- redis-cli ping; fi
kill "$pod"
wait

tshark -r capture.pcapng -o tcp.check_checksum:true -o ip.check_checksum:true --disable-protocol resp -T fields \
    -e tcp.checksum.status -e tcp.analysis.flags -e _ws.malformed -e tcp.flags.syn -e tcp.flags.fin -e tcp.payload >table
expect $'1\t\t' "$(cut -f 1-3 table | sort -u)"
expect "4 4" "$(cut -f 4 table | grep -c '1\|True') $(cut -f 5 table | grep -c '1\|True')"
cut -f 6 table | tr -d '\n' | tr a-f A-F | basenc --decode --base16 >payload
expect "$(cat value)" "$(grep -ax '[0-9]*' payload)"
has PONG payload
