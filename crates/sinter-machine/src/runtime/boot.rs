//! From the kernel's entry to the first worker.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use linux_raw_sys::auxvec::AT_HWCAP2;
use linux_raw_sys::elf::{Elf_Phdr, PF_W, PT_GNU_RELRO, PT_LOAD};
use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_POPULATE, MAP_PRIVATE, MAP_SHARED, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, PROT_WRITE,
};

use crate::errno::{ENOSYS, Errno};
use crate::raw::call;
use crate::sys::mapped_elf::MappedElf;
use crate::{HostFd, PAGE_SIZE, arena, checkpoint, clock, spawn, trap, vector, window, worker};

/// The descriptor on which the monitor finds its launcher.
pub(crate) const POD_SOCKET: usize = 3;
const HWCAP2_FSGSBASE: usize = 2;

static TEXT: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static DATA: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static AUXILIARY: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];
static HOST_STACK: AtomicUsize = AtomicUsize::new(0);
/// For a [reboot](crate::reboot): where the variables start, where a copy of their first values lies, and `main`.
static VARIABLES: AtomicUsize = AtomicUsize::new(0);
static FIRST_VALUES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static MAIN: AtomicUsize = AtomicUsize::new(0);
static POD_SOCKET_TAKEN: AtomicBool = AtomicBool::new(false);

/// Where the monitor's executable lies.
struct Layout {
    /// Its read-only pages: headers, constants and code.
    text: Range<usize>,
    /// Its writable pages.
    data: Range<usize>,
    /// The writable pages before this address do not change once they are relocated.
    variables: usize,
    /// From here on the writable pages hold only zeroes.
    zeroes: usize,
}

impl Layout {
    fn of(image: MappedElf) -> Self {
        let writable = image.segments(PT_LOAD).filter(|segment| segment.p_flags & PF_W != 0);
        let page = |address: usize| image.base() + address - address % PAGE_SIZE;
        let start = page(writable.clone().map(|segment| segment.p_vaddr).min().unwrap_or(0));
        let end = |size: fn(&Elf_Phdr) -> usize| {
            image.base() + writable.clone().map(|segment| segment.p_vaddr + size(segment)).max().unwrap_or(0)
        };
        let constants = image.segments(PT_GNU_RELRO).find(|segment| page(segment.p_vaddr) == start);
        let constants_end = constants.map_or(0, |segment| segment.p_vaddr + segment.p_memsz);
        // The linker can leave a page that is not mapped between the constants and the variables.
        let after_constants = writable.clone().filter(|segment| segment.p_vaddr + segment.p_memsz > constants_end);
        let variables = after_constants.map(|segment| segment.p_vaddr.max(constants_end)).min();
        Self {
            text: image.base()..start,
            data: start..end(|segment| segment.p_memsz).next_multiple_of(PAGE_SIZE),
            variables: page(variables.unwrap_or(constants_end)),
            zeroes: end(|segment| segment.p_filesz),
        }
    }
}

/// The step of the boot that failed, and how.
pub type Failure = (&'static str, Errno);

/// The image's headers, constants and code.
#[inline]
pub fn text() -> Range<usize> {
    TEXT[0].load(Relaxed)..TEXT[1].load(Relaxed)
}

/// The monitor's image, once the boot has found it.
pub(crate) fn image() -> Option<MappedElf> {
    // SAFETY: the address is 0, or the `base` that the caller of `start` vouched for.
    (text().start != 0).then(|| unsafe { MappedElf::at(text().start) })
}

pub(crate) fn data() -> Range<usize> {
    DATA[0].load(Relaxed)..DATA[1].load(Relaxed)
}

/// The pages of the image's variables, and a read-only copy of what those that do not start as zeroes held at the boot.
pub fn variables() -> (Range<usize>, Range<usize>) {
    (VARIABLES.load(Relaxed)..data().end, FIRST_VALUES[0].load(Relaxed)..FIRST_VALUES[1].load(Relaxed))
}

/// What [`start`] was given to run.
pub(crate) fn main() -> Option<fn() -> !> {
    // SAFETY: the word must be null or such a function, and only `start` stores to it.
    unsafe { core::mem::transmute(MAIN.load(Relaxed)) }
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
/// gave, and `base` the address of the image's ELF header.
pub unsafe fn start(stack: *const usize, base: usize, main: fn() -> !) -> Failure {
    // SAFETY: the caller's promises.
    let top = match unsafe { prepare(stack, Layout::of(MappedElf::at(base))) } {
        Ok(top) => top,
        Err(failure) => return failure,
    };
    MAIN.store(main as usize, Relaxed);
    extern "sysv64" fn run(main: *const ()) -> ! {
        // SAFETY: the pointer is the `main` of the call below.
        (unsafe { core::mem::transmute::<*const (), fn() -> !>(main) })()
    }
    // SAFETY: the new stack is the worker's own, and nothing on the old one is used again.
    unsafe { asm!("mov rsp, {}", "xor ebp, ebp", "call {}", in(reg) top, sym run, in("rdi") main, options(noreturn)) }
}

/// # Safety
/// As for [`start`].
unsafe fn prepare(stack: *const usize, Layout { text, data, variables, zeroes }: Layout) -> Result<usize, Failure> {
    let step = |name| move |errno| (name, errno);
    /// Stands for the start of a worker's block until there is one.
    static EARLY_BLOCK: [AtomicUsize; checkpoint::OFFSET / 8 + 1] = [const { AtomicUsize::new(0) }; _];
    // SAFETY: the caller's promises. The early block has room for a checkpoint.
    unsafe {
        crate::raw::set_gs(EARLY_BLOCK.as_ptr() as usize).map_err(step("set the GS base"))?;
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
    // SAFETY: by the caller's promises, nothing else runs and this is the only boot.
    let arena = unsafe { arena::map() }.map_err(step("reserve the arena"))?;
    window::set(arena.start.min(text.start)..arena.end.max(data.end));
    let worker = worker::fresh().map_err(step("make the first worker"))?;
    worker.point_gs().map_err(step("make the first worker"))?;
    arena::open_heap();
    vector::detect();
    clock::find_in_vdso();
    let top = spawn::provide_stacks(worker).map_err(step("make the first worker"))?;
    trap::install().map_err(step("install signal handlers"))?;
    spawn::attach(worker).map_err(step("turn on Syscall User Dispatch, which needs Linux 5.11"))?;
    // Asking for the first barrier waits for the kernel's grace period, unless the process has just one thread.
    let _ = crate::sys::barrier::register();
    let _ = crate::sys::memory::synchronize_threads();
    Ok(top)
}

/// Replaces the pages of the image's variables with shared ones, so that statics are the same in every space. Keeps
/// a copy of their first values.
///
/// # Safety
/// Nothing else may be running, and `data` must be those pages.
unsafe fn share(data: &Range<usize>, zeroes: usize) -> crate::Result<()> {
    // SAFETY: the copy is a new mapping of the same size, and takes the place of the old one with the same contents.
    unsafe {
        let flags = MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE;
        let copy = call!(__NR_mmap, 0, data.len(), PROT_READ | PROT_WRITE, flags, -1isize, 0)?;
        (copy as *mut u8).copy_from_nonoverlapping(data.start as *const u8, zeroes - data.start);
        let (length, private) = (zeroes - data.start, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE);
        let first = call!(__NR_mmap, 0, length, PROT_READ | PROT_WRITE, private, -1isize, 0)?;
        (first as *mut u8).copy_from_nonoverlapping(data.start as *const u8, length);
        call!(__NR_mprotect, first, length, PROT_READ)?;
        call!(__NR_mremap, copy, data.len(), data.len(), MREMAP_MAYMOVE | MREMAP_FIXED, data.start)?;
        VARIABLES.store(data.start, Relaxed);
        FIRST_VALUES[0].store(first, Relaxed);
        FIRST_VALUES[1].store(first + length, Relaxed);
        Ok(())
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
