//! The ioctls that go to the host. Any other might hold pointers or descriptor numbers, and is not made.

use core::mem::MaybeUninit;

use linux_raw_sys::general::{file_clone_range, fsxattr, termio, termios, termios2};
use linux_raw_sys::ioctl::*;

use crate::errno::ENOTTY;
use crate::raw::{call, call_interruptibly, match_ioctl};
use crate::{HostFd, Result, window};

/// How many bytes a request's argument points at: 0 if it is a number.
fn argument_bytes(request: u32) -> Option<usize> {
    match_ioctl!(request, {
        TCSBRK | TCSBRKP | TCXONC | TCFLSH | TIOCEXCL | TIOCNXCL | TIOCSBRK | TIOCCBRK | TIOCSIG | BLKFLSBUF => 0,
        TIOCSTI => 1,
        FIONREAD | TIOCOUTQ | TIOCGPTN | TIOCSPTLCK | TIOCGPTLCK | TIOCPKT | TIOCGPKT | TIOCGEXCL | TIOCGDEV
        | TIOCGETD | TIOCMGET | TIOCMSET | TIOCMBIS | TIOCMBIC | TIOCGSOFTCAR | TIOCSSOFTCAR | FIGETBSZ
        | RNDGETENTCNT | BLKSSZGET | BLKPBSZGET | BLKROGET | BLKIOMIN | BLKIOOPT | BLKALIGNOFF => 4,
        TIOCGWINSZ | TIOCSWINSZ | FIOQSIZE | FS_IOC_GETFLAGS | FS_IOC_SETFLAGS | FS_IOC_GETVERSION | BLKGETSIZE
        | BLKGETSIZE64 | BLKBSZGET => 8,
        BLKDISCARD | BLKZEROOUT => 16,
        TCGETA | TCSETA | TCSETAW | TCSETAF => size_of::<termio>(),
        FS_IOC_FSGETXATTR | FS_IOC_FSSETXATTR => size_of::<fsxattr>(),
        TCGETS | TCSETS | TCSETSW | TCSETSF => size_of::<termios>(),
        TCGETS2 | TCSETS2 | TCSETSW2 | TCSETSF2 => size_of::<termios2>(),
    })
}

/// Makes an ioctl with the running guest's argument. `ENOTTY` for a request that is not known here.
pub fn for_guest(file: &HostFd, request: u32, argument: usize) -> Result<usize> {
    match argument_bytes(request) {
        None => return Err(ENOTTY.because("Sinter does not pass this ioctl to the host")),
        Some(0) => {}
        Some(bytes) => window::check(argument, bytes)?,
    }
    // SAFETY: the argument is a number, or a flat structure outside the window. No request makes a descriptor.
    unsafe { call_interruptibly!([__NR_ioctl], file.number(), request, argument) }
}

/// `TCGETS`.
pub fn terminal_settings(file: &HostFd) -> Result<termios> {
    let mut settings = MaybeUninit::<termios>::uninit();
    // SAFETY: the kernel writes one whole `termios` if the call succeeds.
    unsafe { call!(__NR_ioctl, file.number(), TCGETS, settings.as_mut_ptr()).map(|_| settings.assume_init()) }
}

/// `TIOCGPTPEER`.
pub fn open_terminal_peer(master: &HostFd, flags: u32) -> Result<HostFd> {
    // SAFETY: the call takes no pointers, and makes a new descriptor.
    unsafe { call!(__NR_ioctl, master.number(), TIOCGPTPEER, flags) }.map(HostFd::new)
}

/// `FICLONERANGE`, with the source's offset, the length and the target's offset. Three zeroes make it `FICLONE`.
pub fn clone_range(from: &HostFd, to: &HostFd, [source, length, target]: [u64; 3]) -> Result<()> {
    let range =
        file_clone_range { src_fd: from.number().into(), src_offset: source, src_length: length, dest_offset: target };
    // SAFETY: the kernel only reads one `file_clone_range`.
    unsafe { call_interruptibly!(__NR_ioctl, to.number(), FICLONERANGE, &raw const range) }.map(drop)
}
