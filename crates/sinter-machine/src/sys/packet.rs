//! The monitor's own `SOCK_SEQPACKET` sockets, which carry packets with descriptors beside them.

use alloc::vec::Vec;

use linux_raw_sys::general::iovec;
use linux_raw_sys::net::{
    AF_UNIX, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_TRUNC, SCM_RIGHTS, SOCK_SEQPACKET, SOL_SOCKET, msghdr,
};

use crate::errno::{ECONNRESET, EMSGSIZE};
use crate::raw::call;
use crate::{HostFd, Result};

/// A `cmsghdr`, and room for as many descriptors as Linux lets one packet carry.
#[repr(C)]
struct Rights {
    length: usize,
    level: u32,
    kind: u32,
    numbers: [i32; 254],
}

const RIGHTS_HEADER_BYTES: usize = core::mem::offset_of!(Rights, numbers);

fn header(bytes: &mut iovec, rights: &mut Rights, rights_bytes: usize) -> msghdr {
    msghdr {
        msg_name: core::ptr::null_mut(),
        msg_namelen: 0,
        msg_iov: core::ptr::from_mut(bytes).cast(),
        msg_iovlen: 1,
        msg_control: core::ptr::from_mut(rights).cast(),
        msg_controllen: rights_bytes,
        msg_flags: 0,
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
    let length = RIGHTS_HEADER_BYTES + descriptors.len() * size_of::<i32>();
    let mut rights = Rights { length, level: SOL_SOCKET, kind: SCM_RIGHTS, numbers: [0; 254] };
    let numbers = rights.numbers.get_mut(..descriptors.len()).ok_or(EMSGSIZE)?;
    numbers.iter_mut().zip(descriptors).for_each(|(number, descriptor)| *number = descriptor.number());
    let mut span = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() as _ };
    let header = header(&mut span, &mut rights, if descriptors.is_empty() { 0 } else { length });
    let flags = MSG_NOSIGNAL | if waits { 0 } else { MSG_DONTWAIT };
    // SAFETY: the header points at live memory of the lengths that it gives, which the kernel only reads.
    unsafe { call!(__NR_sendmsg, socket.number(), &raw const header, flags) }.map(drop)
}

/// Receives one packet and its descriptors. Length 0 is end of file. Unless it `waits`, an empty socket is `EAGAIN`.
pub fn receive(socket: &HostFd, room: &mut [u8], waits: bool) -> Result<(usize, Vec<HostFd>)> {
    let mut rights = Rights { length: 0, level: 0, kind: 0, numbers: [0; 254] };
    let mut span = iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() as _ };
    let mut header = header(&mut span, &mut rights, size_of::<Rights>());
    let length = loop {
        // SAFETY: the header points at live memory of the lengths that it gives, in which any bytes are valid.
        match unsafe { call!(__NR_recvmsg, socket.number(), &raw mut header, if waits { 0 } else { MSG_DONTWAIT }) } {
            // A peer that left packets unread resets the connection. What it sent before that is still to be had.
            Err(ECONNRESET) => {}
            other => break other?,
        }
    };
    let has_rights = (rights.level, rights.kind) == (SOL_SOCKET, SCM_RIGHTS);
    let count = if has_rights { rights.length.saturating_sub(RIGHTS_HEADER_BYTES) / size_of::<i32>() } else { 0 };
    let descriptors = rights.numbers.iter().take(count).map(|number| HostFd::new(*number as usize)).collect();
    if header.msg_flags & MSG_TRUNC == 0 { Ok((length, descriptors)) } else { Err(EMSGSIZE) }
}
