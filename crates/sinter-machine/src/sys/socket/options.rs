//! Options and ioctls.
//!
//! The kernel would follow a pointer inside a value into the monitor's memory, and take a number in it for a host
//! descriptor. So only what is known to hold neither is passed on.

use linux_raw_sys::ioctl::{FIONBIO, FIONREAD, TIOCOUTQ};
use linux_raw_sys::net::{
    SO_ATTACH_BPF, SO_ATTACH_FILTER, SO_ATTACH_REUSEPORT_CBPF, SO_ATTACH_REUSEPORT_EBPF, SO_DEVMEM_DONTNEED,
    SO_GET_FILTER, SO_ORIGINAL_DST, SO_PASSPIDFD, SO_PASSRIGHTS, SO_PEERPIDFD, SOL_ALG, SOL_ICMPV6, SOL_IP, SOL_IPV6,
    SOL_NETLINK, SOL_PACKET, SOL_RAW, SOL_SCTP, SOL_SOCKET, SOL_TCP, SOL_TIPC, SOL_TLS, SOL_UDP, SOL_UDPLITE,
    TCP_ZEROCOPY_RECEIVE,
};

use crate::errno::{EINVAL, ENOPROTOOPT, ENOTTY};
use crate::raw::call;
use crate::{HostFd, Result};

/// The size of `ifreq`.
pub const INTERFACE_REQUEST_BYTES: usize = 40;
const FILTER_INSTRUCTION_BYTES: usize = 8;
const SOL_VSOCK: u32 = 40;
const SOL_CAN_RAW: u32 = 101;

/// Whether the control messages of a level are plain data, and its options but for those of [`check`].
pub(super) fn is_known_level(level: u32) -> bool {
    matches!(level, SOL_SOCKET | SOL_IP | SOL_IPV6 | SOL_TCP | SOL_UDP | SOL_UDPLITE | SOL_RAW | SOL_ICMPV6)
        || matches!(level, SOL_NETLINK | SOL_PACKET | SOL_ALG | SOL_TLS | SOL_TIPC | SOL_SCTP | SOL_VSOCK | SOL_CAN_RAW)
}

fn check(level: u32, name: u32) -> Result<()> {
    const PACKET_FANOUT_DATA: u32 = 22;
    let is_plain = match (level, name) {
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_REUSEPORT_EBPF)
        | (SOL_SOCKET, SO_PASSPIDFD | SO_PEERPIDFD | SO_DEVMEM_DONTNEED | SO_PASSRIGHTS..)
        | (SOL_TCP, TCP_ZEROCOPY_RECEIVE)
        | (SOL_PACKET, PACKET_FANOUT_DATA) => false,
        // The firewall's tables are set through these two levels.
        (SOL_IP, _) => name < 64 || name == SO_ORIGINAL_DST,
        (SOL_IPV6, _) => !matches!(name, 64 | 65),
        // SCTP's options from 100 on take addresses and make descriptors.
        (SOL_SCTP, _) => name < 100,
        _ => is_known_level(level),
    };
    if is_plain { Ok(()) } else { Err(ENOPROTOOPT.because("this socket option is not supported")) }
}

/// `setsockopt`.
pub fn set_option(socket: &HostFd, level: u32, name: u32, value: &[u8]) -> Result<()> {
    check(level, name)?;
    // SAFETY: the kernel reads the value, which holds no pointer or descriptor.
    unsafe { call!(__NR_setsockopt, socket.number(), level, name, value.as_ptr(), value.len()) }.map(drop)
}

/// `getsockopt`. `length` starts as the room's, and becomes what the kernel reports, on failure too. For
/// `SO_GET_FILTER` it counts instructions.
pub fn get_option(socket: &HostFd, level: u32, name: u32, room: &mut [u8], length: &mut u32) -> Result<()> {
    let is_filter = (level, name) == (SOL_SOCKET, SO_GET_FILTER);
    if !is_filter {
        check(level, name)?;
    }
    *length = (room.len() / if is_filter { FILTER_INSTRUCTION_BYTES } else { 1 }).min(i32::MAX as usize) as u32;
    // SAFETY: the kernel writes the length, and no more than the room. The value holds no pointer or descriptor.
    unsafe { call!(__NR_getsockopt, socket.number(), level, name, room.as_mut_ptr(), &raw mut *length) }.map(drop)
}

/// Sets an option that is an `int`.
pub fn set_int(socket: &HostFd, level: u32, name: u32, value: i32) -> Result<()> {
    set_option(socket, level, name, &value.to_ne_bytes())
}

/// Reads an option that is an `int`.
pub fn get_int(socket: &HostFd, level: u32, name: u32) -> Result<i32> {
    let mut value = [0; 4];
    get_option(socket, level, name, &mut value, &mut 0).map(|()| i32::from_ne_bytes(value))
}

/// `SO_ATTACH_FILTER`, or `SO_ATTACH_REUSEPORT_CBPF`, with the program's instructions.
pub fn attach_filter(socket: &HostFd, for_group: bool, program: &[u8]) -> Result<()> {
    let count = u16::try_from(program.len() / FILTER_INSTRUCTION_BYTES).map_err(|_| EINVAL)?;
    let header = [usize::from(count), program.as_ptr() as usize];
    let name = if for_group { SO_ATTACH_REUSEPORT_CBPF } else { SO_ATTACH_FILTER };
    // SAFETY: the kernel reads the `sock_fprog`, and the instructions that it counts.
    unsafe { call!(__NR_setsockopt, socket.number(), SOL_SOCKET, name, header.as_ptr(), size_of_val(&header)) }
        .map(drop)
}

/// Sets or clears `O_NONBLOCK`.
pub fn set_nonblocking(socket: &HostFd, nonblocking: bool) -> Result<()> {
    let value = i32::from(nonblocking);
    // SAFETY: the kernel reads an `int`.
    unsafe { call!(__NR_ioctl, socket.number(), FIONBIO, &raw const value) }.map(drop)
}

/// The size of the argument of an ioctl that can be passed on.
pub fn ioctl_bytes(request: u32) -> Option<usize> {
    match request {
        // With `SIOCATMARK` and `SIOCOUTQNSD`.
        FIONREAD | TIOCOUTQ | 0x8905 | 0x894b => Some(4),
        // `SIOCGSTAMP` and `SIOCGSTAMPNS`, old and new.
        0x8906 | 0x8907 | 0x8010_8906 | 0x8010_8907 => Some(16),
        // An interface's name, flags, addresses, metric, MTU, index, queue length and map.
        0x8910 | 0x8913..=0x891e | 0x8921..=0x8924 | 0x8927 | 0x8931..=0x8933 | 0x8936 | 0x8942 | 0x8943 | 0x8970 => {
            Some(INTERFACE_REQUEST_BYTES)
        }
        // The ARP table.
        0x8953..=0x8955 => Some(68),
        _ => None,
    }
}

/// An ioctl whose argument has [`ioctl_bytes`] bytes.
pub fn ioctl(socket: &HostFd, request: u32, argument: &mut [u8]) -> Result<usize> {
    if ioctl_bytes(request) != Some(argument.len()) {
        return Err(ENOTTY);
    }
    // SAFETY: the kernel uses no more than the argument, which for these requests holds no pointer.
    unsafe { call!(__NR_ioctl, socket.number(), request, argument.as_mut_ptr()) }
}

/// `SIOCGIFCONF`. Returns how many bytes it wrote, or without room how many it would.
pub fn interface_list(socket: &HostFd, room: Option<&mut [u8]>) -> Result<usize> {
    const SIOCGIFCONF: u32 = 0x8912;
    let mut header = room.map_or([0, 0], |room| [room.len().min(i32::MAX as usize), room.as_mut_ptr() as usize]);
    // SAFETY: the kernel writes the `ifconf`, and no more of the room than that gives it.
    unsafe { call!(__NR_ioctl, socket.number(), SIOCGIFCONF, header.as_mut_ptr()) }.map(|_| header[0])
}
