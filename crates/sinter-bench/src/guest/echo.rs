//! Bytes between two programs.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{fork, peer, rate, reap};

const BLOCK: usize = 64 << 10;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Transport {
    Tcp,
    Unix,
    Pipe,
}

/// One side of a link.
struct End {
    input: File,
    output: File,
}

impl End {
    fn new(input: impl Into<OwnedFd>, output: impl Into<OwnedFd>) -> Self {
        Self { input: input.into().into(), output: output.into().into() }
    }

    fn duplicate(input: impl AsFd, output: impl AsFd) -> io::Result<Self> {
        Ok(Self::new(input.as_fd().try_clone_to_owned()?, output.as_fd().try_clone_to_owned()?))
    }
}

fn link(transport: Transport) -> io::Result<(End, End)> {
    match transport {
        Transport::Tcp => {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let (client, server) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
            client.set_nodelay(true)?;
            server.set_nodelay(true)?;
            Ok((End::duplicate(&client, &client)?, End::duplicate(&server, &server)?))
        }
        Transport::Unix => {
            let (client, server) = UnixStream::pair()?;
            Ok((End::duplicate(&client, &client)?, End::duplicate(&server, &server)?))
        }
        Transport::Pipe => {
            let (there, back) = (io::pipe()?, io::pipe()?);
            Ok((End::new(back.0, there.1), End::new(there.0, back.1)))
        }
    }
}

/// Runs `client` at one end of a new link, and `server` in a child at the other.
fn across(
    transport: Transport,
    server: impl FnOnce(End) -> Result<()>,
    client: impl FnOnce(End) -> Result<f64>,
) -> Result<f64> {
    let (near, far) = link(transport)?;
    let mut near = Some(near);
    let child = fork(|| {
        near = None;
        server(far)
    })?;
    let figure = client(near.expect("only the child drops it"))?;
    reap(child)?;
    Ok(figure)
}

fn exec_peer(name: &str, end: End) -> Result<()> {
    Err(peer(name)?.stdin(end.input).stdout(end.output).exec().into())
}

/// Round trips a second.
pub fn echo(time: Duration, transport: Transport, forked: bool) -> Result<f64> {
    let server = |end| if forked { repeat(end) } else { exec_peer("echo-peer", end) };
    across(transport, server, |mut end| {
        let (mut sent, mut received) = ([0u8], [0]);
        rate(time, 100, || {
            sent[0] = sent[0].wrapping_add(1);
            end.output.write_all(&sent)?;
            end.input.read_exact(&mut received)?;
            ensure!(received == sent, "the wrong byte came back");
            Ok(())
        })
    })
}

pub fn echo_peer() -> Result<()> {
    repeat(End::duplicate(io::stdin(), io::stdout())?)
}

fn repeat(mut end: End) -> Result<()> {
    let mut byte = [0];
    while end.input.read(&mut byte)? > 0 {
        end.output.write_all(&byte)?;
    }
    Ok(())
}

/// Bytes a second.
pub fn stream(time: Duration) -> Result<f64> {
    let block: Vec<u8> = (0..BLOCK).map(pattern).collect();
    let client = |mut end: End| rate(time, 16, || Ok(end.output.write_all(&block)?));
    Ok(across(Transport::Tcp, |end| exec_peer("stream-peer", end), client)? * BLOCK as f64)
}

/// Reads to the end, and checks the last byte of each read against its place in the stream.
pub fn stream_peer() -> Result<()> {
    let mut end = End::duplicate(io::stdin(), io::stdout())?;
    let (mut block, mut total) = (vec![0; BLOCK], 0);
    while let Some(last) = end.input.read(&mut block)?.checked_sub(1) {
        ensure!(block[last] == pattern(total + last), "the stream is out of order");
        total += last + 1;
    }
    Ok(())
}

fn pattern(offset: usize) -> u8 {
    (offset % BLOCK % 251) as u8
}
