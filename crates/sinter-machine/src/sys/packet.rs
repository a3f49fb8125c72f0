//! The monitor's own `SOCK_SEQPACKET` sockets, which carry packets with descriptors beside them.
//!
//! They serve the whole pod, so a packet must be neither lost nor doubled when a space is killed in the call. `sendmmsg`
//! and `recvmmsg` leave their result in memory, which outlives the space.

use alloc::vec::Vec;

use linux_raw_sys::general::iovec;
use linux_raw_sys::net::{
    AF_UNIX, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_TRUNC, SCM_RIGHTS, SOCK_SEQPACKET, SOL_SOCKET, cmsghdr, mmsghdr, msghdr,
};

use crate::errno::{ECONNRESET, EMSGSIZE, EOWNERDEAD};
use crate::raw::call;
use crate::{HostFd, Result};

/// A `cmsghdr`, and room for as many descriptors as Linux lets one packet carry.
#[repr(C)]
struct Rights {
    header: cmsghdr,
    numbers: [i32; 254],
}

impl Rights {
    /// With `length` 0 it is no message yet.
    fn new(length: usize) -> Self {
        let header = cmsghdr { cmsg_len: length, cmsg_level: SOL_SOCKET as i32, cmsg_type: SCM_RIGHTS as i32 };
        Self { header, numbers: [0; 254] }
    }
}

/// In the place of a packet's length, until the kernel has moved it.
const NOT_MOVED: u32 = u32::MAX;

fn header(bytes: &mut iovec, rights: &mut Rights, rights_bytes: usize) -> mmsghdr {
    let msg_hdr = msghdr {
        msg_name: core::ptr::null_mut(),
        msg_namelen: 0,
        msg_iov: core::ptr::from_mut(bytes).cast(),
        msg_iovlen: 1,
        msg_control: core::ptr::from_mut(rights).cast(),
        msg_controllen: rights_bytes,
        msg_flags: 0,
    };
    mmsghdr { msg_hdr, msg_len: NOT_MOVED }
}

/// Makes `call` until it has moved the packet or has failed. Returns the packet's length.
fn move_once(header: &mut mmsghdr, call: impl Fn(*mut mmsghdr) -> Result<usize>) -> Result<usize> {
    loop {
        match (call(header), header.msg_len) {
            (Err(EOWNERDEAD), NOT_MOVED) => {}
            (Err(errno), NOT_MOVED) => return Err(errno),
            (_, length) => return Ok(length as usize),
        }
    }
}

/// Two connected sockets.
pub fn pair() -> Result<(HostFd, HostFd)> {
    let mut numbers = [0i32; 2];
    // SAFETY: the kernel writes two descriptors, which are new.
    unsafe { call!(__NR_socketpair, AF_UNIX, SOCK_SEQPACKET, 0, numbers.as_mut_ptr()) }?;
    Ok((HostFd::new(numbers[0] as usize), HostFd::new(numbers[1] as usize)))
}

/// Sends one packet. Unless it `waits`, a full socket is `EAGAIN`.
pub fn send(socket: &HostFd, bytes: &[u8], descriptors: &[&HostFd], waits: bool) -> Result<()> {
    let length = size_of::<cmsghdr>() + descriptors.len() * size_of::<i32>();
    let mut rights = Rights::new(length);
    let numbers = rights.numbers.get_mut(..descriptors.len()).ok_or(EMSGSIZE)?;
    numbers.iter_mut().zip(descriptors).for_each(|(number, descriptor)| *number = descriptor.number());
    let mut span = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() as _ };
    let mut header = header(&mut span, &mut rights, if descriptors.is_empty() { 0 } else { length });
    let flags = MSG_NOSIGNAL | if waits { 0 } else { MSG_DONTWAIT };
    // SAFETY: the header points at live memory of the lengths that it gives, and the kernel writes only `msg_len`.
    move_once(&mut header, |header| unsafe { call!(__NR_sendmmsg, socket.number(), header, 1, flags) }).map(drop)
}

/// Receives one packet and its descriptors. Length 0 is end of file. Unless it `waits`, an empty socket is `EAGAIN`.
pub fn receive(socket: &HostFd, room: &mut [u8], waits: bool) -> Result<(usize, Vec<HostFd>)> {
    let mut rights = Rights::new(0);
    let mut span = iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() as _ };
    let mut header = header(&mut span, &mut rights, size_of::<Rights>());
    let flags = if waits { 0 } else { MSG_DONTWAIT };
    let length = loop {
        // SAFETY: the header points at live memory of the lengths that it gives, in which any bytes are valid.
        match move_once(&mut header, |header| unsafe { call!(__NR_recvmmsg, socket.number(), header, 1, flags, 0) }) {
            // A peer that left packets unread resets the connection. What it sent before that is still to be had.
            Err(ECONNRESET) => {}
            other => break other?,
        }
    };
    let has_rights = (rights.header.cmsg_level as u32, rights.header.cmsg_type as u32) == (SOL_SOCKET, SCM_RIGHTS);
    let count =
        if has_rights { rights.header.cmsg_len.saturating_sub(size_of::<cmsghdr>()) / size_of::<i32>() } else { 0 };
    let descriptors = rights.numbers.iter().take(count).map(|number| HostFd::new(*number as usize)).collect();
    if header.msg_hdr.msg_flags & MSG_TRUNC == 0 { Ok((length, descriptors)) } else { Err(EMSGSIZE) }
}
