//! A small HTTP server, and a closed-loop client for Memcached.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{check, rate};

/// The HTTP server's one reply.
pub const HTTP_REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello\n";

/// Connects, waiting a while for a server that is still starting.
pub fn connect_to(host: IpAddr, port: u16) -> Result<TcpStream> {
    let start = Instant::now();
    loop {
        match TcpStream::connect((host, port)) {
            Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
            Err(_) if start.elapsed() < Duration::from_secs(10) => thread::sleep(Duration::from_millis(10)),
            Err(error) => return Err(error).with_context(|| format!("cannot connect to port {port}")),
        }
    }
}

pub fn serve_http(port: u16) -> Result<()> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).with_context(|| format!("cannot bind port {port}"))?;
    // SAFETY: listen takes no pointer. A second call only lengthens the queue.
    check(unsafe { libc::listen(listener.as_raw_fd(), libc::SOMAXCONN) })?;
    loop {
        let (stream, _) = listener.accept()?;
        thread::Builder::new().stack_size(64 << 10).spawn(move || answer(&stream))?;
    }
}

fn answer(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut requests, mut line) = (BufReader::new(stream), Vec::new());
    while requests.read_until(b'\n', &mut line)? > 0 {
        if line == b"\r\n" {
            stream.write_all(HTTP_REPLY)?;
        }
        line.clear();
    }
    Ok(())
}

/// SETs a second, over all clients.
pub fn load_memcached(time: Duration, host: IpAddr, servers: u16, clients: u16) -> Result<f64> {
    const FIRST_PORT: u16 = 11211;
    let client = |index: u16| {
        let mut server = connect_to(host, FIRST_PORT + index % servers)?;
        let (request, mut reply) = (format!("set key{index} 0 0 5\r\nvalue\r\n"), [0; 8]);
        rate(time, 10, || {
            server.write_all(request.as_bytes())?;
            server.read_exact(&mut reply)?;
            ensure!(&reply == b"STORED\r\n", "Memcached did not store the value");
            Ok(())
        })
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..clients).map(|index| scope.spawn(move || client(index))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a client returns its errors")).sum()
    })
}
