//! Calls on Unix sockets that tell the peer who made them, so that it sees the guest's own pid.

use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{SendFlags, SocketAddrUnix};
use rustix::process::{getegid, geteuid, getgid, getuid};
use sinter_control::standin::{MOST_GROUPS, SocketCall, SocketCaller};

use crate::sys::raw;

/// Whether this process is who the guest is. A guest's groups, and the ids of single threads, may have changed alone.
fn is_the_same(guest: SocketCaller) -> bool {
    let mut groups = [0u32; MOST_GROUPS];
    // SAFETY: the kernel writes at most as many groups as the array holds.
    let count = unsafe { raw::syscall(libc::SYS_getgroups, [groups.len(), groups.as_mut_ptr() as usize, 0, 0]) };
    let has_groups =
        |count| groups.iter().take(count).flat_map(|group| group.to_ne_bytes()).eq(guest.groups.iter().copied());
    [getuid().as_raw(), geteuid().as_raw(), getgid().as_raw(), getegid().as_raw()] == guest.ids
        && count.is_ok_and(has_groups)
}

/// The socket whose file is `target`, or else that of the abstract name.
fn address(target: Option<&OwnedFd>, name: &[u8]) -> Result<SocketAddrUnix> {
    let Some(target) = target else { return SocketAddrUnix::new_abstract_name(name) };
    let mut path = [0; 32];
    write!(&mut path[..], "/proc/self/fd/{}", target.as_raw_fd()).map_err(|_| Errno::NAMETOOLONG)?;
    SocketAddrUnix::new(std::ffi::CStr::from_bytes_until_nul(&path).map_err(|_| Errno::NAMETOOLONG)?)
}

/// Makes `call` on a non-blocking socket. It allocates nothing.
pub fn serve(guest: SocketCaller, call: SocketCall, socket: &OwnedFd, target: Option<&OwnedFd>) -> Result<i32> {
    if !is_the_same(guest) {
        return Err(Errno::PERM);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    match call {
        SocketCall::Listen(backlog) => rustix::net::listen(socket, backlog).map(|()| 0),
        SocketCall::Connect(name) => rustix::net::connect(socket, &address(target, name)?).map(|()| 0),
        SocketCall::Send(bytes) => rustix::net::send(socket, bytes, flags).map(|count| count as i32),
        SocketCall::SendTo(bytes, name) => {
            rustix::net::sendto(socket, bytes, flags, &address(target, name)?).map(|count| count as i32)
        }
    }
}
