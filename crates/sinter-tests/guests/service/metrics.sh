#!/bin/bash
# case: outside sinter-only needs=jq needs=curl timeout=120
# ps, top and the metrics show each program's state and totals, and the metrics port serves nothing else.
. "$GUESTS/service/service.bash"

scrape() { curl --silent --fail --noproxy '*' http://127.0.0.1:9100/metrics >metrics; }
code() { curl --silent --noproxy '*' --output /dev/null --write-out '%{http_code}' "${@:2}" "http://127.0.0.1:9100$1"; }
value() { grep -F "sinter_$1{pod=\"p\",program=\"pair\"} " metrics | cut -d ' ' -f 2; }

both_sleep() { [ "$(pgrep --count --exact --session "$(field pair .pid)" sleep)" = 2 ]; }

check() {
    cat >pod.toml <<'POD'
name = "p"
metrics = "127.0.0.1:9100"
[programs.pair]
command = ["sh", "-c", "[ -e warm ] || seq 300 | while read -r n; do :; done; touch warm; sleep 1000 & exec sleep 1000"]
[programs."a\"\nb"]
command = ["sh", "-c", "exit 3"]
POD
    sinter up -d "$1" 2>/dev/null
    eventually both_sleep
    eventually is pair '.processes == 2 and .memory_bytes > 0'
    eventually is $'a"\nb' '.state == "failed"'
    exits 0 sinter ps
    has '^p +pair +[0-9]+ .* running +0 +- +\(2 processes\)$' out
    has '^p +a"\\nb +- .* failed +0 +status 3$' out

    # Clients that send nothing, or half a request, hold nobody up.
    for _ in {1..70}; do exec {idle}<>/dev/tcp/127.0.0.1/9100; done
    printf 'GET /metr' >&"$idle"
    scrape
    has '^sinter_program_state\{pod="p",program="a\\"\\\\nb",state="failed"\} 1$' metrics
    has '^sinter_program_last_exit_status\{pod="p",program="a.*b"\} 3$' metrics
    expect "1 0" "$(value program_up) $(value program_restarts_total)"
    before=$(value program_syscalls_total || true)
    sinter restart pair
    scrape
    expect "1 143" "$(value program_restarts_total) $(value program_last_exit_status)"
    expect "404 404 405" "$(code /) $(code /metrics/../pod.toml --path-as-is) $(code /metrics --request POST)"
    if [ "$1" != --plain ]; then
        ((before > 1000 && $(value program_syscalls_total) >= before)) || fail "$before, then $(cat metrics)"
        exits 0 sinter top --count 1 --interval 10ms
        has '^pair +running +1 +SIGTERM ' out
    fi
    exits 125 sinter up "$1"
    has 'cannot serve metrics on 127.0.0.1:9100: Address already in use' err
    sinter down
    if listens 9100; then fail "the port has outlasted the pod"; fi
}
both_ways check

sinter run --name lone --metrics 127.0.0.1:9100 -- sh -c 'touch lone; exec sleep 1000' 2>err &
eventually test -e lone
scrape
has '^sinter_syscalls_total\{pod="lone",path="trapped"\} [1-9]' metrics
kill $!
wait $! || expect 143 $?
expect "" "$(cat err)$(pgrep -x sinter-metrics)"
