//! An open-loop client. Requests fall due at random times whether or not earlier ones have been answered, and
//! latency counts from then, so that a stall of the server or of this client shows in full.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::ptr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::check;
use super::servers::{HTTP_REPLY, connect_to};

/// How long to wait for a reply once nothing is left to send.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Arguments {
    protocol: Protocol,
    port: u16,
    /// Requests a second, in all
    #[arg(value_parser = value_parser!(u32).range(1..))]
    rate: u32,
    /// Spread them over so many servers, on consecutive ports
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    servers: u16,
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// Also give the 99.9th percentile
    #[arg(long)]
    far_tail: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Protocol {
    /// SET
    Redis,
    /// GET, from the bundled server
    Http,
}

struct Connection {
    stream: TcpStream,
    /// When each unanswered request was due.
    due: VecDeque<Instant>,
    /// How much of the next reply has come.
    received: usize,
}

struct Client {
    request: &'static [u8],
    reply: &'static [u8],
    connections: Vec<Connection>,
    /// The connections with unanswered requests.
    busy: Vec<usize>,
    latencies: Vec<Duration>,
}

/// Returns replies a second and then the percentiles in microseconds.
pub fn run(time: Duration, load: &Arguments) -> Result<Vec<f64>> {
    let mut client = Client::connect(load)?;
    // SAFETY: this option takes a number and no pointer.
    check(unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1) })?;
    // Both sides of a pair get the same arrivals.
    let mut random = fastrand::Rng::with_seed(1);
    let start = Instant::now();
    let mut due = start;
    while due < start + time {
        client.send(random.usize(..client.connections.len()), due)?;
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / f64::from(load.rate));
        client.receive(due.saturating_duration_since(Instant::now()))?;
        while let Some(wait) = due.checked_duration_since(Instant::now()) {
            client.receive(wait)?;
        }
    }
    client.drain()?;
    let (elapsed, count) = (start.elapsed(), client.latencies.len());
    client.latencies.sort_unstable();
    let tails = [990].into_iter().chain(load.far_tail.then_some(999));
    let tails = tails.map(|per_mille| client.latencies[count * per_mille / 1000].as_secs_f64() * 1e6);
    Ok([count as f64 / elapsed.as_secs_f64()].into_iter().chain(tails).collect())
}

impl Client {
    /// Connects to every server, and has each answer once.
    fn connect(load: &Arguments) -> Result<Self> {
        let (request, reply): (&[u8], &[u8]) = match load.protocol {
            Protocol::Redis => (b"*3\r\n$3\r\nSET\r\n$3\r\nkey\r\n$5\r\nvalue\r\n", b"+OK\r\n"),
            Protocol::Http => (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", HTTP_REPLY),
        };
        let mut client = Self { request, reply, connections: Vec::new(), busy: Vec::new(), latencies: Vec::new() };
        for index in 0..load.servers {
            let port = load.port.checked_add(index).context("there are too few ports")?;
            client.connections.push(Connection {
                stream: connect_to(load.host, port)?,
                due: VecDeque::new(),
                received: 0,
            });
            client.send(index.into(), Instant::now())?;
            client.drain().with_context(|| format!("port {port}"))?;
        }
        client.latencies.clear();
        Ok(client)
    }

    fn send(&mut self, index: usize, due: Instant) -> Result<()> {
        let connection = &mut self.connections[index];
        if connection.due.is_empty() {
            self.busy.push(index);
        }
        connection.due.push_back(due);
        Ok(connection.stream.write_all(self.request)?)
    }

    fn drain(&mut self) -> Result<()> {
        while !self.busy.is_empty() {
            ensure!(self.receive(PATIENCE)?, "a server does not answer");
        }
        Ok(())
    }

    /// Waits at most `wait` for replies, and says whether any bytes came.
    fn receive(&mut self, wait: Duration) -> Result<bool> {
        let watch = |&index: &usize| libc::pollfd {
            fd: self.connections[index].stream.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let mut watched: Vec<libc::pollfd> = self.busy.iter().map(watch).collect();
        let timeout = libc::timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos().into() };
        // SAFETY: the array is passed with its length, the timeout is live, and the mask may be null.
        let ready = check(unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &timeout, ptr::null()) })?;
        for (&index, _) in self.busy.iter().zip(watched).filter(|(_, watch)| watch.revents != 0) {
            self.connections[index].read(self.reply, &mut self.latencies)?;
        }
        self.busy.retain(|&index| !self.connections[index].due.is_empty());
        Ok(ready > 0)
    }
}

impl Connection {
    fn read(&mut self, reply: &[u8], latencies: &mut Vec<Duration>) -> Result<()> {
        let mut bytes = [0; 2048];
        let (length, now) = (self.stream.read(&mut bytes)?, Instant::now());
        ensure!(length > 0, "a server closed its connection");
        for &byte in &bytes[..length] {
            ensure!(byte == reply[self.received], "a server gave the wrong reply");
            self.received = (self.received + 1) % reply.len();
            if self.received == 0 {
                latencies.push(now - self.due.pop_front().context("a server replied unasked")?);
            }
        }
        Ok(())
    }
}
