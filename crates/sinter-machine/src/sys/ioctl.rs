//! The ioctls that go to the host. Any other might hold pointers or descriptor numbers, and is not made.

use linux_raw_sys::ioctl::*;

use crate::errno::ENOTTY;
use crate::raw::{call, call_interruptibly};
use crate::{HostFd, Result, window};

const TERMIOS_BYTES: usize = 36;
const TERMIOS2_BYTES: usize = 44;
const TERMIO_BYTES: usize = 18;

/// How many bytes a request's argument points at: 0 if it is a number.
fn argument_bytes(request: u32) -> Option<usize> {
    Some(match request {
        TCSBRK | TCSBRKP | TCXONC | TCFLSH | TIOCEXCL | TIOCNXCL | TIOCSBRK | TIOCCBRK | TIOCSIG | BLKFLSBUF => 0,
        TIOCSTI => 1,
        FIONREAD | TIOCOUTQ | TIOCGPTN | TIOCSPTLCK | TIOCGPTLCK | TIOCPKT | TIOCGPKT | TIOCGEXCL | TIOCGDEV
        | TIOCGETD | TIOCMGET | TIOCMSET | TIOCMBIS | TIOCMBIC | TIOCGSOFTCAR | TIOCSSOFTCAR | FIGETBSZ
        | RNDGETENTCNT | BLKSSZGET | BLKPBSZGET | BLKROGET | BLKIOMIN | BLKIOOPT | BLKALIGNOFF => 4,
        TIOCGWINSZ | TIOCSWINSZ | FIOQSIZE | FS_IOC_GETFLAGS | FS_IOC_SETFLAGS | FS_IOC_GETVERSION | BLKGETSIZE
        | BLKGETSIZE64 | BLKBSZGET => 8,
        BLKDISCARD | BLKZEROOUT => 16,
        TCGETA | TCSETA | TCSETAW | TCSETAF => TERMIO_BYTES,
        FS_IOC_FSGETXATTR | FS_IOC_FSSETXATTR => 28,
        TCGETS | TCSETS | TCSETSW | TCSETSF => TERMIOS_BYTES,
        TCGETS2 | TCSETS2 | TCSETSW2 | TCSETSF2 => TERMIOS2_BYTES,
        _ => return None,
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
    unsafe { call_interruptibly!(__NR_ioctl, file.number(), request, argument) }
}

/// The settings of a terminal that the monitor looks at.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Termios {
    /// The input, output and control modes.
    pub other_modes: [u32; 3],
    /// The local modes.
    pub local_modes: u32,
    /// The line discipline.
    pub discipline: u8,
    /// The special characters.
    pub characters: [u8; 19],
}

/// `TCGETS`.
pub fn terminal_settings(file: &HostFd) -> Result<Termios> {
    const { assert!(size_of::<Termios>() == TERMIOS_BYTES) };
    let mut settings = Termios::default();
    // SAFETY: the kernel writes one `termios`, whose size is checked above.
    unsafe { call!(__NR_ioctl, file.number(), TCGETS, &raw mut settings) }.map(|_| settings)
}

/// `TIOCGPTPEER`.
pub fn open_terminal_peer(master: &HostFd, flags: u32) -> Result<HostFd> {
    // SAFETY: the call takes no pointers, and makes a new descriptor.
    unsafe { call!(__NR_ioctl, master.number(), TIOCGPTPEER, flags) }.map(HostFd::new)
}

/// `FICLONERANGE`, with the source's offset, the length and the target's offset. Three zeroes make it `FICLONE`.
pub fn clone_range(from: &HostFd, to: &HostFd, [source, length, target]: [u64; 3]) -> Result<()> {
    let range = [from.number() as u64, source, length, target];
    // SAFETY: the kernel only reads one `file_clone_range`.
    unsafe { call_interruptibly!(__NR_ioctl, to.number(), FICLONERANGE, range.as_ptr()) }.map(drop)
}
