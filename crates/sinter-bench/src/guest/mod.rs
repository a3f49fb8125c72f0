//! The bundled programs. They are ordinary Linux programs that know nothing of Sinter, and print only their figures.

mod busy_poll;
mod calls;
mod compute;
mod echo;
mod poisson;
mod servers;
mod wake;

use std::net::IpAddr;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::Result;
use clap::{Subcommand, value_parser};

/// A bundled program, and how long it measures for.
#[derive(clap::Args)]
pub struct Arguments {
    /// How long to measure for
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
    #[command(subcommand)]
    program: Program,
}

#[derive(Subcommand)]
enum Program {
    /// Syscalls a second that do nothing
    Null,
    /// One-byte file writes a second
    File,
    /// Rounds of fork, exec and wait a second
    Spawn,
    /// Microseconds to run a command
    Start {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Round trips a second between two threads, by futex
    Futex,
    /// The same by condition variable
    Condvar,
    /// Nanoseconds to switch between two programs that yield
    Switch,
    /// One-byte round trips a second to a second program
    Echo {
        transport: echo::Transport,
        /// The peer is a forked child, not a new program
        #[arg(long)]
        forked: bool,
    },
    /// Megabytes a second to a second program, by TCP
    Stream,
    /// Rounds of arithmetic a second
    Compute {
        threads: u16,
        /// Run under SCHED_IDLE
        #[arg(long)]
        batch: bool,
        /// Run in a forked child, which never calls exec
        #[arg(long)]
        forked: bool,
    },
    /// Megabytes a second that one thread copies, from and to memory that no cache holds
    Bandwidth,
    /// The percentage of time for which a busy loop ran, and how far from PERCENT over 10 ms: at worst, and at p95
    Share { percent: f64 },
    /// SETs a second from CLIENTS threads to SERVERS instances of Memcached, on ports from 11211 up
    Memcached {
        #[arg(value_parser = value_parser!(u16).range(1..=1000))]
        servers: u16,
        clients: u16,
        #[arg(long, default_value = "127.0.0.1")]
        host: IpAddr,
    },
    /// Serve HTTP on loopback, with a thread for each connection
    Serve { port: u16 },
    /// An open-loop client: replies a second, and the 99th percentile in microseconds from when a request was due
    Poisson(poisson::Arguments),
    /// Have the epoll instances of running processes busy-poll, as net.core.busy_poll would
    BusyPoll { pids: Vec<i32> },
    #[command(hide = true)]
    EchoPeer,
    #[command(hide = true)]
    StreamPeer,
    #[command(hide = true)]
    SwitchPeer,
}

/// Runs a bundled program.
pub fn run(arguments: Arguments) -> Result<()> {
    let time = Duration::from_secs(arguments.seconds);
    let figures = match arguments.program {
        Program::Null => vec![calls::null(time)?],
        Program::File => vec![calls::file(time)?],
        Program::Spawn => vec![calls::spawn(time)?],
        Program::Start { command } => vec![1e6 / calls::start(time, &command)?],
        Program::Futex => vec![wake::futex(time)?],
        Program::Condvar => vec![wake::condvar(time)?],
        Program::Switch => vec![1e9 / 2.0 / wake::switch(time)?],
        Program::Echo { transport, forked } => vec![echo::echo(time, transport, forked)?],
        Program::Stream => vec![echo::stream(time)? / 1e6],
        Program::Compute { threads, batch, forked: true } => {
            let child = Arguments { program: Program::Compute { threads, batch, forked: false }, ..arguments };
            return reap(fork(|| run(child))?);
        }
        Program::Compute { threads, batch, .. } => vec![compute::rounds(time, threads, batch)?],
        Program::Bandwidth => vec![compute::bandwidth(time)? / 1e6],
        Program::Share { percent } => compute::share(time, percent).into(),
        Program::Memcached { servers, clients, host } => vec![servers::load_memcached(time, host, servers, clients)?],
        Program::Poisson(load) => poisson::run(time, &load)?,
        Program::Serve { port } => return servers::serve_http(port),
        Program::BusyPoll { pids } => return busy_poll::enable(&pids),
        Program::EchoPeer => return echo::echo_peer(),
        Program::StreamPeer => return echo::stream_peer(),
        Program::SwitchPeer => return wake::switch_peer(),
    };
    figures.iter().for_each(|figure| println!("{figure:.2}"));
    Ok(())
}

/// Repeats `operation` for `time`, after a tenth as long to warm up, and returns how often it ran a second.
/// The clock is read once for each `batch`.
fn rate(time: Duration, batch: u32, mut operation: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut repeat = |time| {
        let (start, mut done) = (Instant::now(), 0.0);
        while start.elapsed() < time {
            (0..batch).try_for_each(|_| operation())?;
            done += f64::from(batch);
        }
        Ok(done / start.elapsed().as_secs_f64())
    };
    repeat(time / 10)?;
    repeat(time)
}

/// Another of the bundled programs.
fn peer(name: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["guest", name]);
    Ok(command)
}

/// Turns a libc result into an `io::Result`.
fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Forks a child that runs `child` and exits. The caller must have one thread.
fn fork(child: impl FnOnce() -> Result<()>) -> Result<libc::pid_t> {
    // SAFETY: the child may use any of the process's state, because no other thread exists that could hold a lock.
    let pid = check(unsafe { libc::fork() })?;
    if pid == 0 {
        std::process::exit(child().is_err().into());
    }
    Ok(pid)
}

/// Waits for a forked child, which must succeed.
fn reap(child: libc::pid_t) -> Result<()> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    check(unsafe { libc::waitpid(child, &mut status, 0) })?;
    anyhow::ensure!(status == 0, "a child ended with wait status {status}");
    Ok(())
}
