//! Making a kernel socket that carries on for a connection of the link, by `TCP_REPAIR`. The peer notices nothing.

use linux_raw_sys::net::*;
use sinter_machine::HostFd;
use sinter_machine::sys::socket::{self, Bytes};
use sinter_tcp::{Fin, Snapshot};
use zerocopy::IntoBytes;

use crate::abi::Result;
use crate::net::name;

// From linux/tcp.h and net/tcp.h.
const RECEIVE_QUEUE: i32 = 1;
const SEND_QUEUE: i32 = 2;
const OPTION_MSS: u32 = 2;
const OPTION_WINDOW: u32 = 3;
const OPTION_SACK: u32 = 4;
const OPTION_TIMESTAMP: u32 = 8;
const SEGMENT_BYTES: [u16; 2] = [88, 32767];

/// What a buffer gets beyond its bytes, for the kernel's own records of them.
const SLACK_BYTES: usize = 64 << 10;

fn length(runs: [&[u8]; 2]) -> usize {
    runs[0].len() + runs[1].len()
}

fn set(socket: &HostFd, option: u32, value: i32) -> Result<()> {
    socket::set_int(socket, SOL_TCP, option, value)
}

fn send_all(socket: &HostFd, runs: [&[u8]; 2]) -> Result<()> {
    for mut run in runs {
        while !run.is_empty() {
            run = &run[socket::send(socket, Bytes::Monitor(run), None, &[], MSG_DONTWAIT | MSG_NOSIGNAL)?..];
        }
    }
    Ok(())
}

fn make_room(socket: &HostFd, from: &Snapshot) -> Result<()> {
    let inward = length(from.unread) + from.receive_window as usize;
    let outward = length(from.in_flight) + length(from.unsent);
    for (option, bytes) in [(SO_RCVBUFFORCE, inward), (SO_SNDBUFFORCE, outward)] {
        socket::set_int(socket, SOL_SOCKET, option, (bytes + SLACK_BYTES) as i32)?;
    }
    // This lets the kernel grow the buffers again. Before Linux 5.14 they keep their sizes.
    let _ = socket::set_int(socket, SOL_SOCKET, SO_BUF_LOCK, 0);
    Ok(())
}

/// A socket of `domain` with all that the peer already knows of the connection. It sends nothing, even when it is closed.
pub fn prepare(from: &Snapshot, domain: u32) -> Result<HostFd> {
    let socket = socket::open(domain, SOCK_STREAM, 0)?;
    set(&socket, TCP_REPAIR, TCP_REPAIR_ON as i32)?;
    if domain == AF_INET6 && from.local.is_ipv4() {
        socket::set_int(&socket, SOL_IPV6, IPV6_V6ONLY, 0)?;
    }
    make_room(&socket, from)?;
    // The kernel cannot be told of the peer's FIN. So the unread bytes take its sequence number, and reading is shut down.
    let first_unread = from.receive_sequence.wrapping_sub(length(from.unread) as u32);
    for (queue, sequence) in [(SEND_QUEUE, from.send_sequence), (RECEIVE_QUEUE, first_unread)] {
        set(&socket, TCP_REPAIR_QUEUE, queue)?;
        set(&socket, TCP_QUEUE_SEQ, sequence as i32)?;
    }
    set(&socket, TCP_MAXSEG, from.max_segment.clamp(SEGMENT_BYTES[0], SEGMENT_BYTES[1]).into())?;
    socket::bind(&socket, &name::from_inet(super::scoped(from.local), domain))?;
    socket::connect(&socket, &name::from_inet(super::scoped(from.remote), domain))?;
    agree_on_options(&socket, from)?;

    send_all(&socket, from.unread)?;
    let Snapshot { receive_sequence, send_window, receive_window, .. } = *from;
    let windows = [receive_sequence.wrapping_sub(1), send_window, send_window, receive_window, receive_sequence];
    socket::set_option(&socket, SOL_TCP, TCP_REPAIR_WINDOW, windows.as_bytes())?;
    set(&socket, TCP_REPAIR_QUEUE, SEND_QUEUE)?;
    send_all(&socket, from.in_flight)?;
    // A peer that has finished would answer the FIN with a reset.
    if from.fin == Fin::Sent && !from.state.is_over() {
        socket::shutdown(&socket, SHUT_WR)?;
    }
    Ok(socket)
}

fn agree_on_options(socket: &HostFd, from: &Snapshot) -> Result<()> {
    let [theirs, ours] = from.window_scales.map(u32::from);
    let mut options = alloc::vec![[OPTION_MSS, from.max_segment.into()], [OPTION_WINDOW, theirs | ours << 16]];
    options.extend(from.sack.then_some([OPTION_SACK, 0]));
    options.extend(from.timestamp.map(|_| [OPTION_TIMESTAMP, 0]));
    socket::set_option(socket, SOL_TCP, TCP_REPAIR_OPTIONS, options.as_bytes())?;
    // From Linux 6.7 an odd value asks for a clock of microseconds.
    from.timestamp.map_or(Ok(()), |now| set(socket, TCP_TIMESTAMP, (now.wrapping_add(2) & !1) as i32))
}

/// Lets a socket from [`prepare`] go on. The connection's packets must reach the kernel by now. If the rest does not fit,
/// the connection is reset.
pub fn resume(socket: &HostFd, from: &Snapshot) {
    let go_on = || {
        set(socket, TCP_REPAIR, if from.state.is_over() { TCP_REPAIR_OFF_NO_WP } else { TCP_REPAIR_OFF as i32 })?;
        send_all(socket, from.unsent)?;
        let ends = [(from.fin == Fin::Queued, SHUT_WR), (from.is_read_shut, SHUT_RD)];
        ends.into_iter().filter(|end| end.0).try_for_each(|(_, how)| socket::shutdown(socket, how))
    };
    if go_on().is_err() || from.error.is_some() {
        // This leaves `ECONNRESET` for the guest, and then the end of the stream. The second call reports that it is closed.
        let _ = socket::connect(socket, &name::unspecified()).and_then(|()| socket::shutdown(socket, SHUT_RDWR));
    }
}
