//! From the kernel's entry to the first worker.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use linux_raw_sys::auxvec::AT_HWCAP2;
use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_POPULATE, MAP_SHARED, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, PROT_WRITE,
};

use crate::errno::{ENOSYS, Errno};
use crate::raw::call;
use crate::{HostFd, arena, clock, spawn, trap, vector, window, worker};

/// The descriptor on which the monitor finds its launcher.
pub(crate) const POD_SOCKET: usize = 3;
const HWCAP2_FSGSBASE: usize = 2;

static TEXT: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static DATA: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static AUXILIARY: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];
static HOST_STACK: AtomicUsize = AtomicUsize::new(0);
static POD_SOCKET_TAKEN: AtomicBool = AtomicBool::new(false);

/// Where the monitor's executable lies.
pub struct Image {
    /// Its read-only pages: headers, constants and code.
    pub text: Range<usize>,
    /// Its writable pages.
    pub data: Range<usize>,
    /// The writable pages before this address do not change once they are relocated.
    pub variables: usize,
    /// From here on the writable pages hold only zeroes.
    pub zeroes: usize,
}

/// The step of the boot that failed, and how.
pub type Failure = (&'static str, Errno);

/// The image's headers, constants and code.
#[inline]
pub fn text() -> Range<usize> {
    TEXT[0].load(Relaxed)..TEXT[1].load(Relaxed)
}

pub(crate) fn data() -> Range<usize> {
    DATA[0].load(Relaxed)..DATA[1].load(Relaxed)
}

/// An entry of the monitor's own auxiliary vector, or 0.
pub fn auxiliary(kind: u32) -> usize {
    AUXILIARY.get(kind as usize).map_or(0, |value| value.load(Relaxed))
}

/// An address in the stack that the kernel made for the first thread. Nothing runs on it after the boot.
pub fn host_stack() -> usize {
    HOST_STACK.load(Relaxed)
}

/// The socket to the pod's launcher, for the first caller.
pub fn take_pod_socket() -> Option<HostFd> {
    (!POD_SOCKET_TAKEN.swap(true, Relaxed)).then(|| HostFd::new(POD_SOCKET))
}

/// Makes the calling process the pod's first space, and runs `main` as its first worker. Returns only on failure.
///
/// # Safety
/// It must be the first code after the image has relocated itself. `stack` must be the stack pointer that the kernel
/// gave, and `image` must be true.
pub unsafe fn start(stack: *const usize, image: Image, main: fn() -> !) -> Failure {
    // SAFETY: the caller's promises.
    let top = match unsafe { prepare(stack, image) } {
        Ok(top) => top,
        Err(failure) => return failure,
    };
    extern "sysv64" fn run(main: *const ()) -> ! {
        // SAFETY: the pointer is the `main` of the call below.
        (unsafe { core::mem::transmute::<*const (), fn() -> !>(main) })()
    }
    // SAFETY: the new stack is the worker's own, and nothing on the old one is used again.
    unsafe { asm!("mov rsp, {}", "xor ebp, ebp", "call {}", in(reg) top, sym run, in("rdi") main, options(noreturn)) }
}

/// # Safety
/// As for [`start`].
unsafe fn prepare(stack: *const usize, Image { text, data, variables, zeroes }: Image) -> Result<usize, Failure> {
    let step = |name| move |errno| (name, errno);
    // SAFETY: the caller's promises.
    unsafe {
        share(&(variables..data.end), zeroes).map_err(step("share the monitor's data"))?;
        read_auxiliary_vector(stack);
    }
    for (cells, range) in [(&TEXT, &text), (&DATA, &data)] {
        cells[0].store(range.start, Relaxed);
        cells[1].store(range.end, Relaxed);
    }
    if auxiliary(AT_HWCAP2) & HWCAP2_FSGSBASE == 0 {
        return Err(("use FSGSBASE, which this CPU or kernel lacks", ENOSYS));
    }
    let arena = arena::map().map_err(step("reserve the arena"))?;
    window::set(arena.start.min(text.start)..arena.end.max(data.end));
    let worker = worker::fresh().map_err(step("make the first worker"))?;
    worker.point_gs().map_err(step("make the first worker"))?;
    arena::open_heap().map_err(step("open the heap"))?;
    vector::detect();
    clock::find_in_vdso();
    let top = spawn::provide_stacks(worker).map_err(step("make the first worker"))?;
    trap::install().map_err(step("install signal handlers"))?;
    spawn::attach(worker).map_err(step("turn on Syscall User Dispatch, which needs Linux 5.11"))?;
    // Asking for the first barrier waits for the kernel's grace period, unless the process has just one thread.
    let _ = crate::sys::memory::synchronize_threads();
    Ok(top)
}

/// Replaces the pages of the image's variables with shared ones, so that statics are the same in every space.
///
/// # Safety
/// Nothing else may be running, and `data` must be those pages.
unsafe fn share(data: &Range<usize>, zeroes: usize) -> crate::Result<()> {
    // SAFETY: the copy is a new mapping of the same size, and takes the place of the old one with the same contents.
    unsafe {
        let flags = MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE;
        let copy = call!(__NR_mmap, 0, data.len(), PROT_READ | PROT_WRITE, flags, -1isize, 0)?;
        (copy as *mut u8).copy_from_nonoverlapping(data.start as *const u8, zeroes - data.start);
        call!(__NR_mremap, copy, data.len(), data.len(), MREMAP_MAYMOVE | MREMAP_FIXED, data.start).map(drop)
    }
}

/// # Safety
/// `stack` must be the stack pointer that the kernel gave.
unsafe fn read_auxiliary_vector(stack: *const usize) {
    HOST_STACK.store(stack as usize, Relaxed);
    // SAFETY: the stack holds the argument count, two lists that end in null, and pairs that end in a zero kind.
    unsafe {
        let mut entry = stack.add(*stack + 2);
        while *entry != 0 {
            entry = entry.add(1);
        }
        entry = entry.add(1);
        while *entry != 0 {
            if let Some(value) = AUXILIARY.get(*entry) {
                value.store(*entry.add(1), Relaxed);
            }
            entry = entry.add(2);
        }
    }
}
