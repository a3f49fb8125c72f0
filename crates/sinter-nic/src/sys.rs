//! System calls that take structures which rustix does not know, and small helpers around waiting.

use linux_raw_sys::general as nr;
use rustix::event::{Timespec, epoll};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const SIOCETHTOOL: usize = 0x8946;

/// Makes a system call.
///
/// # Safety
/// Whatever the call reads, writes or remaps through `args` must be valid for that.
pub unsafe fn syscall(number: u32, args: [usize; 5]) -> Result<usize> {
    let result: isize;
    // SAFETY: the registers that `syscall` changes are declared; the caller answers for the call's effects.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2], in("r10") args[3], in("r8") args[4],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    if (-4095..0).contains(&result) { Err(Errno::from_raw_os_error(-result as i32)) } else { Ok(result as usize) }
}

/// The address of a value, for the kernel to read.
pub fn address_of<T: ?Sized>(value: &T) -> usize {
    core::ptr::from_ref(value).expose_provenance()
}

fn number(fd: impl AsFd) -> usize {
    fd.as_fd().as_raw_fd() as usize
}

/// Sets a socket option.
///
/// # Safety
/// Memory whose address is in `value` must be fit for what the option does with it.
pub unsafe fn set_option<T: IntoBytes + Immutable>(fd: BorrowedFd, level: u32, name: u32, value: &T) -> Result<()> {
    let args = [number(fd), level as usize, name as usize, address_of(value), size_of::<T>()];
    // SAFETY: `value` is readable for the length given, and the caller answers for addresses in it.
    unsafe { syscall(nr::__NR_setsockopt, args) }.map(drop)
}

/// Sets a socket option that is a number.
pub fn set_number(fd: BorrowedFd, level: u32, name: u32, value: u32) -> Result<()> {
    // SAFETY: no option takes an address in four bytes.
    unsafe { set_option(fd, level, name, &value) }
}

/// Reads a socket option.
pub fn option<T: FromBytes>(fd: BorrowedFd, level: u32, name: u32) -> Result<T> {
    let mut value = T::new_zeroed();
    let mut length = size_of::<T>() as u32;
    let (to, length) = ((&raw mut value).expose_provenance(), (&raw mut length).expose_provenance());
    // SAFETY: both places are writable for their lengths, any bytes make a `T`, and the input holds no address.
    unsafe { syscall(nr::__NR_getsockopt, [number(fd), level as usize, name as usize, to, length]) }?;
    Ok(value)
}

/// Binds a socket to an address in the kernel's own layout.
pub fn bind(fd: BorrowedFd, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel only reads `address`, within its length.
    unsafe { syscall(nr::__NR_bind, [number(fd), address_of(address), address.len(), 0, 0]) }.map(drop)
}

/// How many queues the named interface receives on. `socket` is any socket of its namespace.
pub fn receive_queues(socket: BorrowedFd, name: &str) -> Result<u32> {
    const ETHTOOL_GCHANNELS: u32 = 0x3c;
    let mut channels = [ETHTOOL_GCHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
    let mut request = [0, 0, (&raw mut channels).expose_provenance(), 0, 0];
    request.as_mut_bytes().iter_mut().zip(name.bytes().take(15)).for_each(|(to, byte)| *to = byte);
    let args = [number(socket), SIOCETHTOOL, (&raw mut request).expose_provenance(), 0, 0];
    // SAFETY: `request` is a writable `ifreq` that points at a writable `ethtool_channels`.
    let result = unsafe { syscall(nr::__NR_ioctl, args) };
    let [.., receive_only, _, _, combined] = channels;
    match result {
        Ok(_) | Err(Errno::OPNOTSUPP) => Ok((receive_only + combined).max(1)),
        Err(errno) => Err(errno),
    }
}

/// A time span of less than a second.
pub const fn milliseconds(count: i64) -> Timespec {
    Timespec { tv_sec: 0, tv_nsec: count * 1_000_000 }
}

/// Waits for a span, or until a signal comes.
pub fn pause(span: Timespec) {
    _ = rustix::event::poll(&mut [], Some(&span));
}

/// Adds a descriptor to an epoll set, for reading.
pub fn watch(set: impl AsFd, fd: impl AsFd, flags: epoll::EventFlags) -> Result<()> {
    epoll::add(set, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN | flags)
}
