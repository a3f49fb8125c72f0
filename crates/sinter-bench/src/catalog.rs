//! Every benchmark. Adding one takes an entry here; `kit/kit.bash` has the functions that the scripts call.

use crate::benchmark::{Benchmark, Better, Metric, higher, lower};

const REQUESTS: Metric = higher("requests/s");
/// What `http_load` prints.
const HTTP: &[Metric] = &[REQUESTS, lower("mean µs")];
/// What `postgres_load` prints.
const PGBENCH: &[Metric] = &[higher("selects/s"), higher("transactions/s")];
/// The servers' CPU time for each request.
const CPU: Metric = lower("CPU µs");
const MEDIAN: Metric = lower("median µs");
const TAIL: Metric = lower("p99 µs");

/// All benchmarks, in the order in which they run.
pub fn all() -> Vec<Benchmark> {
    [
        stacks(),
        micro(),
        applications(),
        fused(),
        between_pods(),
        outside_clients(),
        remote_clients(),
        call_programs(),
        sharing(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Default options, every core, and the client outside the pod.
fn stacks() -> Vec<Benchmark> {
    let stack = |name, about, script| Benchmark::new(name, about, script).prints(&[REQUESTS, CPU]).all_cores();
    vec![
        stack(
            "stacks/haproxy",
            "HAProxy before nginx",
            "serve 'start_nginx; start_haproxy'; with_cpu http_load 50 $HAPROXY_URL/page",
        )
        .needs("haproxy nginx openssl wrk"),
        stack("stacks/unix", "The same, against Linux with a Unix socket between them", "proxy_against_unix")
            .needs("haproxy nginx openssl wrk"),
        stack("stacks/sockmap", "The same, against Linux with an eBPF sockmap redirect", "proxy_against_sockmap")
            .needs("root clang bpftool haproxy nginx openssl wrk"),
        stack("stacks/php", "nginx, PHP and MariaDB", "serve start_php; with_cpu php_beside $X")
            .needs("root php mariadbd sysbench nginx openssl wrk")
            .sweep("busy processes beside it", &[0, 2], &[0, 2])
            .slow(),
        stack("stacks/mariadb", "MariaDB, read and write", "serve start_mariadb; with_cpu mariadb_load")
            .needs("root mariadbd sysbench")
            .slow(),
        stack("stacks/unbound", "Unbound, by UDP", "serve start_unbound; with_cpu dns_load")
            .needs("root unbound dnsperf"),
        stack(
            "stacks/pgbouncer",
            "PgBouncer before PostgreSQL",
            "make_database; serve start_pgbouncer; with_cpu pgbench_load 6432",
        )
        .needs("root pg_lsclusters pgbench pgbouncer")
        .slow(),
        stack("stacks/postgres", "PostgreSQL alone", "make_database; serve start_postgres; with_cpu pgbench_load 5432")
            .needs("pg_lsclusters pgbench")
            .slow(),
        Benchmark::new("stacks/shell", "A shell loop of pipelines", "pod \"rate_of '_=\\$(echo word | cat)'\"")
            .all_cores(),
        Benchmark::new(
            "stacks/copy",
            "cp -a of the C headers",
            "pod \"rate_of 'cp -a /usr/include /dev/shm; rm -r /dev/shm/include'\"",
        )
        .all_cores(),
    ]
}

fn micro() -> Vec<Benchmark> {
    vec![
        Benchmark::new("micro/null", "A syscall that does nothing", "micro null"),
        Benchmark::new("micro/futex", "Two threads wake each other by futex", "micro futex"),
        Benchmark::new("micro/condvar", "The same by condition variable", "micro condvar"),
        Benchmark::new("micro/tcp", "One byte there and back between two programs, by TCP", "micro echo tcp"),
        Benchmark::new("micro/unix", "The same by Unix socket", "micro echo unix"),
        Benchmark::new("micro/pipe", "The same by pipes", "micro echo pipe"),
        Benchmark::new("micro/forked", "TCP echo with a child that never calls exec", "micro echo tcp --forked"),
        Benchmark::new("micro/stream", "64 KiB writes to another program, by TCP", "micro stream")
            .prints(&[higher("MB/s")]),
        Benchmark::new("micro/file", "A one-byte write to a file", "micro file"),
        Benchmark::new("micro/spawn", "fork, exec and wait", "micro spawn"),
        Benchmark::new("compute/one", "Arithmetic with no syscalls", "micro compute 1"),
        Benchmark::new("compute/crowded", "The same in eight threads on one core", "micro compute 8"),
        Benchmark::new("all-cores/tcp", "TCP echo, free to use every core", "micro echo tcp").all_cores(),
        Benchmark::new("all-cores/compute", "Arithmetic in eight threads on every core", "micro compute 8").all_cores(),
    ]
}

fn applications() -> Vec<Benchmark> {
    const HAPROXY: &str = "pod 'start_nginx; start_haproxy; http_load 50 $HAPROXY_URL/page'";
    vec![
        Benchmark::new("apps/redis", "Redis SET", "pod 'start_redis; redis_load $X'")
            .needs("redis-server redis-benchmark")
            .prints(&[REQUESTS])
            .sweep("clients", &[1, 10, 50], &[1, 50]),
        Benchmark::new(
            "apps/reconnect",
            "Redis SET, with a new connection for each",
            "pod 'start_redis; redis_reconnecting'",
        )
        .needs("redis-server redis-benchmark")
        .prints(&[REQUESTS]),
        Benchmark::new("apps/memcached", "Memcached SET, one client", "pod 'start_memcached 1; guest memcached 1 1'")
            .needs("memcached")
            .prints(&[REQUESTS]),
        Benchmark::new("apps/haproxy", "HAProxy before nginx", HAPROXY).needs("haproxy nginx openssl wrk").prints(HTTP),
        Benchmark::new("all-cores/haproxy", "The same on every core", HAPROXY)
            .needs("haproxy nginx openssl wrk")
            .prints(HTTP)
            .all_cores(),
        Benchmark::new(
            "apps/proxy",
            "nginx serves a page itself, or gets it from Caddy",
            "pod 'start_caddy; start_nginx; PROXIED=$X http_load 50 $NGINX_URL/page'",
        )
        .needs("caddy nginx openssl wrk")
        .prints(HTTP)
        .sweep("percent proxied", &[0, 20, 40, 60, 80, 100], &[0, 50, 100]),
        Benchmark::new(
            "apps/web",
            "A pastebin: nginx with TLS, Node and Redis",
            "pod 'start_redis; start_node; start_nginx; paste_load 50 >/dev/null; paste_load $X'",
        )
        .needs("redis-server node nginx openssl wrk")
        .prints(HTTP)
        .sweep("clients", &[1, 2, 5, 10, 20, 50], &[1, 50]),
        Benchmark::new(
            "apps/threads",
            "An HTTP server with a thread for each connection",
            "pod 'guest serve 9000 & await 9000; http_load $X http://127.0.0.1:9000/'",
        )
        .needs("wrk")
        .prints(HTTP)
        .sweep("connections", &[1, 10, 100, 1000], &[10, 1000]),
        Benchmark::new(
            "apps/load",
            "Redis as an open-loop load rises",
            "pod 'start_redis; guest poisson redis 6379 $X'",
        )
        .needs("redis-server")
        .prints(&[REQUESTS, TAIL])
        .sweep("requests/s offered", &[5000, 10_000, 20_000, 40_000, 80_000, 120_000], &[10_000, 80_000]),
        Benchmark::new(
            "apps/reloaded",
            "nginx after a reload",
            "pod 'start_nginx; reload_nginx; http_load 50 $NGINX_URL/page'",
        )
        .needs("nginx openssl wrk")
        .prints(HTTP),
        Benchmark::new(
            "apps/postgres",
            "pgbench, read-only and then TPC-B",
            "make_database; pod 'start_postgres; postgres_load 4'",
        )
        .needs("pg_lsclusters pgbench")
        .prints(PGBENCH)
        .slow(),
    ]
}

/// Servers that give up root, kept in one monitor all the same.
fn fused() -> Vec<Benchmark> {
    vec![
        Benchmark::new(
            "fused/memcached",
            "Memcached SET, one client",
            "fuse; pod 'start_memcached 1; guest memcached 1 1'",
        )
        .needs("memcached")
        .prints(&[REQUESTS]),
        Benchmark::new(
            "fused/haproxy",
            "HAProxy before nginx",
            "fuse; pod 'start_nginx; start_haproxy; http_load 50 $HAPROXY_URL/page'",
        )
        .needs("haproxy nginx openssl wrk")
        .prints(HTTP),
        Benchmark::new(
            "fused/web",
            "A pastebin with 50 clients: nginx with TLS, Node and Redis",
            "fuse; pod 'start_redis; start_node; start_nginx; paste_load 50 >/dev/null; paste_load 50'",
        )
        .needs("redis-server node nginx openssl wrk")
        .prints(HTTP),
        Benchmark::new(
            "fused/php",
            "nginx, PHP and MariaDB, as in stacks/php",
            "fuse; serve start_php; with_cpu php_beside 0",
        )
        .needs("root php mariadbd sysbench nginx openssl wrk")
        .prints(&[REQUESTS, CPU])
        .all_cores()
        .slow(),
    ]
}

/// Programs in different monitors on one core, and the same within one monitor.
fn between_pods() -> Vec<Benchmark> {
    const REDIS: &str = "redis-server redis-benchmark";
    const PROXY: &str = "root two-cores haproxy nginx openssl wrk";
    vec![
        Benchmark::new("pods/redis", "Redis SET from another pod", "serve start_redis; pod 'redis_load $X'")
            .needs(REDIS)
            .prints(&[REQUESTS])
            .sweep("clients", &[1, 10, 50], &[1, 50]),
        Benchmark::new("pods/spaces", "The same from another space of one monitor", "redis_in_two_spaces $X")
            .needs(REDIS)
            .prints(&[REQUESTS])
            .sweep("clients", &[1, 10, 50], &[1, 50]),
        Benchmark::new(
            "pods/reconnect",
            "Redis SET from another pod, with a new connection for each",
            "serve start_redis; pod redis_reconnecting",
        )
        .needs(REDIS)
        .prints(&[REQUESTS]),
        Benchmark::new(
            "pods/haproxy",
            "HAProxy before nginx in another pod, from outside both",
            "serve start_nginx; rm ready; serve start_haproxy; far 'http_load 50 $HAPROXY_URL/page'",
        )
        .needs("two-cores haproxy nginx openssl wrk")
        .prints(HTTP),
        Benchmark::new("pods/domains", "The same in two domains of one pod", "proxy_under domains")
            .needs(PROXY)
            .prints(HTTP),
        Benchmark::new("pods/fused", "The same in one space", "proxy_under none").needs(PROXY).prints(HTTP),
        Benchmark::new("pods/domain-memory", "What each of 20 domains adds", "domain_memory 20")
            .needs("root setpriv")
            .prints(&[lower("KiB")])
            .sinter_only(),
        Benchmark::new(
            "pods/channel-memory",
            "What each of 200 idle channels adds, in both pods",
            "channel_memory 200",
        )
        .needs("redis-server")
        .prints(&[lower("KiB")])
        .sinter_only(),
    ]
}

/// The client is on Linux and on another core, so every request crosses the kernel.
fn outside_clients() -> Vec<Benchmark> {
    vec![
        Benchmark::new("host/redis", "Redis SET from outside the pod", "serve start_redis; far 'redis_load 50'")
            .needs("two-cores redis-server redis-benchmark")
            .prints(&[REQUESTS]),
        Benchmark::new(
            "host/nginx",
            "nginx from outside the pod",
            "serve start_nginx; far 'http_load 50 $NGINX_URL/page'",
        )
        .needs("two-cores nginx openssl wrk")
        .prints(HTTP),
        Benchmark::new(
            "host/haproxy",
            "HAProxy before nginx, from outside the pod",
            "serve 'start_nginx; start_haproxy'; far 'http_load 50 $HAPROXY_URL/page'",
        )
        .needs("two-cores haproxy nginx openssl wrk")
        .prints(HTTP),
        Benchmark::new(
            "host/postgres",
            "pgbench with 16 connections, from outside the pod",
            "make_database; serve start_postgres; far 'postgres_load 16'",
        )
        .needs("two-cores pg_lsclusters pgbench")
        .prints(PGBENCH)
        .slow(),
        Benchmark::new(
            "host/mesh",
            "A pod of nginx and its sidecar HAProxy, under runc and under sinter-runc",
            "mesh 'http_load 50 http://192.0.2.2:8000/page'",
        )
        .needs("root two-cores runc jq ip iptables haproxy nginx openssl wrk")
        .prints(HTTP),
    ]
}

/// The client is in another network namespace, and the pod bypasses the kernel on the link to it.
fn remote_clients() -> Vec<Benchmark> {
    const WEB: &str = "root two-cores ip ethtool nft nginx openssl wrk";
    const REDIS: &str = "root two-cores ip redis-server redis-benchmark";
    const SMALL: &str = "small_replies start_nginx 'http_load ${X:-1} http://$SERVER:8000/small'";
    const CORES: &str = "split_cores $X; small_replies start_nginx 'http_load 4800 http://$SERVER:8000/small'";
    const MEMCACHED: &str = "small_replies 'start_memcached 1' 'guest memcached 1 50 --host $SERVER'";
    let megabytes = &[higher("MB/s")];
    vec![
        Benchmark::new("remote/bulk", "Replies of 2 MB on one connection", "bulk").needs(WEB).prints(megabytes),
        Benchmark::new("remote/loss", "The same with 1% of packets lost", "bulk lose 1").needs(WEB).prints(megabytes),
        Benchmark::new("remote/no-offload", "The same with no loss, and segmentation offload off", "bulk no_offload")
            .needs(WEB)
            .prints(megabytes),
        Benchmark::new("remote/sizes", "Replies of one size on one connection", "sized_replies $X")
            .needs(WEB)
            .prints(&[REQUESTS, MEDIAN, TAIL])
            .sweep("bytes", &[64, 1024, 8192, 65_536, 524_288], &[64, 65_536]),
        Benchmark::new("remote/busy-poll", "The same with the server polling on both sides", "polled_replies $X")
            .needs("root two-cores linux-6.9 ip ethtool nginx openssl pgrep wrk")
            .prints(&[REQUESTS, MEDIAN, TAIL])
            .sweep("bytes", &[64, 1024, 8192, 65_536, 524_288], &[64, 65_536]),
        Benchmark::new("remote/latency", "Small replies on one connection", SMALL).needs(WEB).prints(HTTP),
        Benchmark::new("remote/connections", "Small replies on many", SMALL).needs(WEB).prints(HTTP).sweep(
            "connections",
            &[1, 10, 100, 1000, 4000, 4800],
            &[100, 4000],
        ),
        Benchmark::new("remote/cores", "4,800 connections, with more cores for the server", CORES)
            .needs("root more-cores ip nginx openssl wrk")
            .prints(HTTP)
            .sweep("cores", &[1, 2, 4, 8, 16], &[1, 2]),
        Benchmark::new("remote/redis", "Redis SET, 100 clients", "small_replies start_redis 'redis_load 100 $SERVER'")
            .needs(REDIS)
            .prints(&[REQUESTS]),
        Benchmark::new("remote/memcached", "Memcached SET, 50 clients", MEMCACHED)
            .needs("root two-cores ip memcached")
            .prints(&[REQUESTS]),
        Benchmark::new("remote/memif", "Redis SET between two pods", "over_memif start_redis 'redis_load 50 $SERVER'")
            .needs(REDIS)
            .prints(&[REQUESTS]),
        Benchmark::new("remote/paths", "nginx with TLS before Caddy, with each fast path on and off", "fast_paths $X")
            .needs("root two-cores ip caddy nginx openssl wrk")
            .prints(HTTP)
            .sweep("paths (1 local, 2 bypass, 3 both)", &[0, 1, 2, 3], &[0, 3]),
    ]
}

/// Call programs under Sinter, against plain syscalls on Linux.
fn call_programs() -> Vec<Benchmark> {
    let files = &[higher("files/s")];
    vec![
        Benchmark::new("calls/getpid", "A burst of getpid as a call program", "call_example getpid").needs("cc"),
        Benchmark::new("calls/open", "Vector open and close", "call_example open_close").needs("cc").prints(files),
        Benchmark::new("calls/usage", "Summing files' sizes", "call_example disk_usage").needs("cc").prints(files),
        Benchmark::new("calls/magic", "Finding files by their first bytes", "call_example magic 10")
            .needs("cc")
            .prints(files),
    ]
}

fn sharing() -> Vec<Benchmark> {
    const BESIDE_BATCH: &[Metric] = &[REQUESTS, TAIL, lower("p99.9 µs"), higher("batch ops/s")];
    const HELD: &[Metric] = &[
        Metric { unit: "% of the core", better: Better::Neither },
        lower("worst 10 ms, points off"),
        lower("p95 of 10 ms, points off"),
    ];
    vec![
        Benchmark::new(
            "share/batch",
            "Redis under an open-loop load, beside batch work",
            "pod 'start_redis; beside_batch $X'",
        )
        .needs("redis-server")
        .prints(BESIDE_BATCH)
        .sweep("requests/s offered", &[2000, 4000, 8000, 16_000], &[8000]),
        Benchmark::new(
            "share/apart",
            "The same with the batch work in another space",
            "pod 'start_redis; beside_batch $X --forked'",
        )
        .needs("redis-server")
        .prints(BESIDE_BATCH)
        .sweep("requests/s offered", &[2000, 4000, 8000, 16_000], &[8000]),
        Benchmark::new("share/host", "The same with the client outside the pod", "outside_batch 8000 serve")
            .needs("root two-cores ip redis-server")
            .prints(BESIDE_BATCH),
        Benchmark::new("share/link", "The same with the kernel bypassed", "outside_batch 8000 serve_remote")
            .needs("root two-cores ip redis-server")
            .prints(BESIDE_BATCH),
        Benchmark::new(
            "share/fair",
            "A program of few threads beside one with eight times as many",
            "pod few_and_many",
        )
        .prints(&[Metric { unit: "% for the few", better: Better::Neither }])
        .all_cores(),
        Benchmark::new("share/memcached", "Ten clients of ten Memcached, and of one", "pod ten_memcached")
            .needs("memcached")
            .prints(&[REQUESTS, higher("% of one instance")]),
        Benchmark::new("share/switch", "Two programs yield to each other", "micro switch").prints(&[lower("ns")]),
        Benchmark::new("share/start", "Starting /bin/true and waiting for it", "start_time /bin/true")
            .prints(&[lower("µs")]),
        Benchmark::new("share/cpu", "A busy program held to 30% of a core", "under_quota 30 'share 30'")
            .prints(HELD)
            .sinter_only(),
        Benchmark::new("share/rest", "The same, while another takes the rest", "under_quota 30 'share 30' beside")
            .prints(HELD)
            .sinter_only(),
        Benchmark::new("share/bandwidth", "The memory bandwidth of a program with a quota", "bandwidth_share $X")
            .prints(&[Metric { unit: "% of what it has without", better: Better::Neither }])
            .sweep("percent of a core", &[10, 20, 30, 40, 50, 60, 70, 80, 90, 100], &[10, 40, 70, 100])
            .sinter_only(),
        Benchmark::new("share/loaded", "3,500 pods of a small HTTP server as the load rises", "density 3500 $X")
            .prints(&[REQUESTS, TAIL, lower("KiB a pod")])
            .sweep("requests/s offered", &[4000, 6000, 10_000, 20_000, 40_000], &[6000, 20_000])
            .all_cores()
            .slow(),
        Benchmark::new("share/density", "Pods of a small HTTP server share 2,000 requests a second", "density $X 2000")
            .prints(&[REQUESTS, TAIL, lower("KiB a pod")])
            .sweep("pods", &[1, 10, 100, 1000, 3500], &[1, 100, 3500])
            .all_cores()
            .slow(),
    ]
}
