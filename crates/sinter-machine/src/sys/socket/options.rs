//! Options and ioctls.
//!
//! The kernel would follow a pointer inside a value into the monitor's memory, and take a number in it for a host
//! descriptor. So only what is known to hold neither is passed on.

use core::ops::RangeInclusive;

use linux_raw_sys::general::{__NR_getsockopt, __NR_setsockopt};
use linux_raw_sys::if_arp::{PACKET_FANOUT_DATA, arpreq};
use linux_raw_sys::ioctl::*;
use linux_raw_sys::net::{
    IP_MSFILTER, MCAST_MSFILTER, SIOCGSTAMP_OLD, SIOCGSTAMPNS_OLD, SO_ATTACH_BPF, SO_ATTACH_FILTER,
    SO_ATTACH_REUSEPORT_CBPF, SO_ATTACH_REUSEPORT_EBPF, SO_DEVMEM_DONTNEED, SO_GET_FILTER, SO_ORIGINAL_DST,
    SO_PASSPIDFD, SO_PASSRIGHTS, SO_PEERPIDFD, SOL_ALG, SOL_ICMPV6, SOL_IP, SOL_IPV6, SOL_NETLINK, SOL_PACKET, SOL_RAW,
    SOL_SCTP, SOL_SOCKET, SOL_TCP, SOL_TIPC, SOL_TLS, SOL_UDP, SOL_UDPLITE, TCP_ZEROCOPY_RECEIVE, ifconf,
    ifconf__bindgen_ty_1, ifreq,
};
use linux_raw_sys::ptrace::{sock_filter, sock_fprog};
use sinter_seccomp::{Condition, Entry};

use crate::errno::{EINVAL, ENOPROTOOPT, ENOTTY};
use crate::raw::{call, match_ioctl, operations};
use crate::{HostFd, Result};

/// The size of `ifreq`.
pub const INTERFACE_REQUEST_BYTES: usize = size_of::<ifreq>();
const FILTER_INSTRUCTION_BYTES: usize = size_of::<sock_filter>();
const SIOCOUTQNSD: u32 = 0x894b;
const SOL_VSOCK: u32 = 40;
const SOL_CAN_RAW: u32 = 101;

macro_rules! known_levels {
    ($($level:ident)+) => {
        /// Whether the control messages of a level are plain data, and its options but for those of [`check`].
        pub(super) fn is_known_level(level: u32) -> bool {
            operations!(__NR_getsockopt $(, $level)+);
            operations!(__NR_setsockopt $(, $level)+);
            matches!(level, $($level)|+)
        }
    };
}

known_levels! {
    SOL_SOCKET SOL_IP SOL_IPV6 SOL_TCP SOL_UDP SOL_UDPLITE SOL_RAW SOL_ICMPV6
    SOL_NETLINK SOL_PACKET SOL_ALG SOL_TLS SOL_TIPC SOL_SCTP SOL_VSOCK SOL_CAN_RAW
}

/// The options of these two levels, without those that set the firewall's tables.
const IP_OPTIONS: &[RangeInclusive<u32>] = &[0..=63, SO_ORIGINAL_DST..=SO_ORIGINAL_DST];
const IPV6_OPTIONS: &[RangeInclusive<u32>] = &[0..=63, 66..=u32::MAX];

/// The same for the allow-list.
pub(crate) const NO_FIREWALL: [Condition; 4] = [
    Condition { on: Entry::operation(__NR_getsockopt, SOL_IP), argument: 2, values: IP_OPTIONS },
    Condition { on: Entry::operation(__NR_setsockopt, SOL_IP), argument: 2, values: IP_OPTIONS },
    Condition { on: Entry::operation(__NR_getsockopt, SOL_IPV6), argument: 2, values: IPV6_OPTIONS },
    Condition { on: Entry::operation(__NR_setsockopt, SOL_IPV6), argument: 2, values: IPV6_OPTIONS },
];

fn check(level: u32, name: u32) -> Result<()> {
    let is_plain = match (level, name) {
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_REUSEPORT_EBPF)
        | (SOL_SOCKET, SO_PASSPIDFD | SO_PEERPIDFD | SO_DEVMEM_DONTNEED | SO_PASSRIGHTS..)
        | (SOL_TCP, TCP_ZEROCOPY_RECEIVE)
        | (SOL_PACKET, PACKET_FANOUT_DATA) => false,
        (SOL_IP, _) => IP_OPTIONS.iter().any(|names| names.contains(&name)),
        (SOL_IPV6, _) => IPV6_OPTIONS.iter().any(|names| names.contains(&name)),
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
    unsafe { call!([__NR_setsockopt], socket.number(), level, name, value.as_ptr(), value.len()) }.map(drop)
}

/// For a multicast filter the kernel writes as many sources as the value's own header asks for, whatever its length is
/// (`ip_mc_msfget`). This lowers that count to what fits.
fn limit_sources(level: u32, name: u32, room: &mut [u8]) {
    let (header_bytes, source_bytes) = match (level, name) {
        (SOL_IP, IP_MSFILTER) => (16, 4),
        (SOL_IP | SOL_IPV6, MCAST_MSFILTER) => (144, 128),
        _ => return,
    };
    if let Some((header, sources)) = room.split_at_mut_checked(header_bytes)
        && let Some(count) = header.last_chunk_mut()
    {
        *count = ((u32::from_ne_bytes(*count) as usize).min(sources.len() / source_bytes) as u32).to_ne_bytes();
    }
}

/// `getsockopt`. `length` starts as the room's, and becomes what the kernel reports, on failure too. For
/// `SO_GET_FILTER` it counts instructions.
pub fn get_option(socket: &HostFd, level: u32, name: u32, room: &mut [u8], length: &mut u32) -> Result<()> {
    let is_filter = (level, name) == (SOL_SOCKET, SO_GET_FILTER);
    if !is_filter {
        check(level, name)?;
    }
    limit_sources(level, name, room);
    *length = (room.len() / if is_filter { FILTER_INSTRUCTION_BYTES } else { 1 }).min(i32::MAX as usize) as u32;
    // SAFETY: the kernel writes the length, and no more than the room. The value holds no pointer or descriptor.
    unsafe { call!([__NR_getsockopt], socket.number(), level, name, room.as_mut_ptr(), &raw mut *length) }.map(drop)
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
    let header = sock_fprog { len: count, filter: program.as_ptr().cast_mut().cast() };
    let name = if for_group { SO_ATTACH_REUSEPORT_CBPF } else { SO_ATTACH_FILTER };
    // SAFETY: the kernel reads the `sock_fprog`, and the instructions that it counts.
    unsafe { call!(__NR_setsockopt, socket.number(), SOL_SOCKET, name, &raw const header, size_of_val(&header)) }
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
    match_ioctl!(request, {
        FIONREAD | TIOCOUTQ | SIOCATMARK | SIOCOUTQNSD => 4,
        SIOCGSTAMP_OLD | SIOCGSTAMPNS_OLD | SIOCGSTAMP_NEW | SIOCGSTAMPNS_NEW => 16,
        // An interface's name, flags, addresses, metric, MTU, index, queue length and map.
        SIOCGIFNAME
        | SIOCGIFFLAGS..=SIOCSIFMETRIC
        | SIOCGIFMTU..=SIOCSIFHWADDR
        | SIOCGIFHWADDR
        | SIOCADDMULTI..=SIOCGIFINDEX
        | SIOCDIFADDR
        | SIOCGIFTXQLEN
        | SIOCSIFTXQLEN
        | SIOCGIFMAP => INTERFACE_REQUEST_BYTES,
        SIOCDARP | SIOCGARP | SIOCSARP => size_of::<arpreq>(),
    })
}

/// An ioctl whose argument has [`ioctl_bytes`] bytes.
pub fn ioctl(socket: &HostFd, request: u32, argument: &mut [u8]) -> Result<usize> {
    if ioctl_bytes(request) != Some(argument.len()) {
        return Err(ENOTTY);
    }
    // SAFETY: the kernel uses no more than the argument, which for these requests holds no pointer.
    unsafe { call!([__NR_ioctl], socket.number(), request, argument.as_mut_ptr()) }
}

/// `SIOCGIFCONF`. Returns how many bytes it wrote, or without room how many it would.
pub fn interface_list(socket: &HostFd, room: Option<&mut [u8]>) -> Result<usize> {
    let (length, start) = room.map_or((0, core::ptr::null_mut()), |room| (room.len(), room.as_mut_ptr().cast()));
    let mut header =
        ifconf { ifc_len: length.min(i32::MAX as usize) as i32, ifc_ifcu: ifconf__bindgen_ty_1 { ifcu_buf: start } };
    // SAFETY: the kernel writes the `ifconf`, and no more of the room than that gives it.
    unsafe { call!(__NR_ioctl, socket.number(), SIOCGIFCONF, &raw mut header) }.map(|_| header.ifc_len as usize)
}
