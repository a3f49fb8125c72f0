//! Sending and receiving. Neither waits, and neither raises `SIGPIPE`.

use alloc::vec::Vec;
use core::{ptr, slice};

use linux_raw_sys::net::{MSG_CMSG_CLOEXEC, MSG_DONTWAIT, MSG_NOSIGNAL, msghdr};

use super::Name;
use super::control::{self, Control};
use crate::guest::Span;
use crate::raw::call;
use crate::{HostFd, Result, window};

/// With this flag the kernel would use the buffers after the call.
const MSG_ZEROCOPY: u32 = 0x400_0000;

/// What is sent.
pub enum Bytes<'a> {
    /// In the running guest.
    Guest(&'a [Span]),
    /// In the monitor.
    Monitor(&'a [u8]),
}

/// Where to put what is received.
pub enum Room<'a> {
    /// In the running guest.
    Guest(&'a [Span]),
    /// In the monitor.
    Monitor(&'a mut [u8]),
}

/// What comes with received bytes.
pub struct Receipt {
    /// The sender.
    pub from: Name,
    /// How many bytes of control messages the receiver has room for.
    pub control_room: usize,
    /// The control messages.
    pub control: Vec<Control<HostFd>>,
    /// `msg_flags`.
    pub flags: u32,
}

#[inline]
fn checked(spans: &[Span]) -> Result<&[Span]> {
    spans.iter().try_for_each(|span| window::check(span.address, span.length)).map(|()| spans)
}

fn header(name: *const u8, name_bytes: usize, spans: &[Span], control: &mut [u8]) -> msghdr {
    msghdr {
        msg_name: name.cast_mut().cast(),
        msg_namelen: name_bytes as i32,
        msg_iov: spans.as_ptr().cast_mut().cast(),
        msg_iovlen: spans.len(),
        msg_control: if control.is_empty() { ptr::null_mut() } else { control.as_mut_ptr().cast() },
        msg_controllen: control.len(),
        msg_flags: 0,
    }
}

/// `sendmsg`.
#[inline]
pub fn send(
    socket: &HostFd,
    bytes: Bytes,
    to: Option<&Name>,
    control: &[Control<&HostFd>],
    flags: u32,
) -> Result<usize> {
    let own;
    let (spans, flags) = match bytes {
        Bytes::Guest(spans) => (checked(spans)?, flags),
        Bytes::Monitor(bytes) => {
            own = Span { address: bytes.as_ptr() as usize, length: bytes.len() };
            (slice::from_ref(&own), flags & !MSG_ZEROCOPY)
        }
    };
    let flags = flags | MSG_DONTWAIT | MSG_NOSIGNAL;
    let (name, name_bytes) = to.map_or((ptr::null(), 0), |to| (to.bytes.as_ptr(), to.as_bytes().len()));
    if let ([span], []) = (spans, control) {
        // SAFETY: the kernel only reads the name and the span, which is a slice or lies outside the window.
        return unsafe { call!(__NR_sendto, socket.number(), span.address, span.length, flags, name, name_bytes) };
    }
    let mut control = control::encode(control)?;
    let header = header(name, name_bytes, spans, &mut control);
    // SAFETY: as above. The control messages hold no pointer, and no descriptor but those that were lent.
    unsafe { call!(__NR_sendmsg, socket.number(), &raw const header, flags) }
}

/// `recvmsg`. With `MSG_TRUNC` the count may exceed the room.
#[inline]
pub fn receive(socket: &HostFd, room: Room, receipt: Option<&mut Receipt>, flags: u32) -> Result<usize> {
    let own;
    let spans = match room {
        Room::Guest(spans) => checked(spans)?,
        Room::Monitor(room) => {
            own = Span { address: room.as_mut_ptr() as usize, length: room.len() };
            slice::from_ref(&own)
        }
    };
    let flags = flags & !MSG_CMSG_CLOEXEC | MSG_DONTWAIT;
    if let ([span], None) = (spans, &receipt) {
        // SAFETY: the kernel writes only the span, which is an exclusive slice or lies outside the window.
        return unsafe { call!(__NR_recvfrom, socket.number(), span.address, span.length, flags, 0, 0) };
    }
    let (mut from, mut control) = (Name::room(), alloc::vec![0; receipt.as_ref().map_or(0, |it| it.control_room)]);
    let mut header = header(from.bytes.as_mut_ptr(), Name::MAX_BYTES, spans, &mut control);
    // SAFETY: as above. The name and the control buffer are exclusive, and have the lengths in the header.
    let count = unsafe { call!(__NR_recvmsg, socket.number(), &raw mut header, flags) }?;
    if let Some(receipt) = receipt {
        control.truncate(header.msg_controllen);
        receipt.from = Name { length: header.msg_namelen as u32, ..from };
        receipt.control = control::decode(&control);
        receipt.flags = header.msg_flags;
    }
    Ok(count)
}
