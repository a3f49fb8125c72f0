//! What makes a guest's jump into the monitor's code harmless.
//!
//! Keys do not limit what is executed, so a guest can run any byte of the monitor with its own rights. Its syscalls
//! there are still dispatched. That leaves the instructions that load rights. Each is marked with [`guarded`], and is
//! followed by a check that a guest cannot pass without entering the monitor in the proper way.

use core::arch::x86_64::__cpuid_count;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::elf::{PF_X, PT_LOAD};

use crate::errno::Result;
use crate::gate::label;
use crate::{PAGE_SIZE, boot, signal_entry, trap, vdso, worker};

const RIGHTS_FEATURE: u32 = 9;

/// Where an XSAVE image holds the key rights, or 0 unless isolation is strict.
static RIGHTS_OFFSET: AtomicUsize = AtomicUsize::new(0);

/// Assembly for an instruction that loads rights, with its address recorded in the `sinter_guarded` section.
macro_rules! guarded {
    ($instruction:literal) => {
        concat!("77: ", $instruction, "\n.pushsection sinter_guarded, \"aR\"\n.balign 4\n.long 77b - .\n.popsection")
    };
}

/// The same, for code that only the monitor runs. A guest that jumps to it traps before it can use the rights.
macro_rules! monitor_only {
    ($instruction:literal) => {
        concat!($crate::strict::guarded!($instruction), "\ncmp byte ptr gs:[{in_guest}], 0\nje 78f\nud2\n78:")
    };
}

pub(crate) use {guarded, monitor_only};

/// Whether isolation is strict.
#[inline]
pub fn is_enabled() -> bool {
    RIGHTS_OFFSET.load(Relaxed) != 0
}

/// Makes isolation strict. It fails without keys, and after the allow-list or a second worker.
pub fn enable() -> Result<()> {
    worker::check_alone()?;
    if !crate::keys::are_enabled() {
        return Err(crate::errno::EINVAL);
    }
    signal_entry::choose_cookie()?;
    RIGHTS_OFFSET.store(__cpuid_count(0xd, RIGHTS_FEATURE).ebx as usize, Relaxed);
    trap::install()?;
    trap::arm_stack(worker::current())
}

/// The rights with which the interrupted code ran, if isolation is strict.
///
/// # Safety
/// `image` must be the XSAVE image of a signal frame that the kernel has written.
pub(crate) unsafe fn rights_in(image: *const u8) -> Option<u32> {
    const HEADER: usize = 512;
    // SAFETY: the kernel's image has a header, and room for each feature of the CPU. Both words are aligned.
    let word = |offset| unsafe { image.add(offset).cast::<u32>().read() };
    is_enabled().then(|| if word(HEADER) & 1 << RIGHTS_FEATURE == 0 { 0 } else { word(RIGHTS_OFFSET.load(Relaxed)) })
}

/// Whether the sequence at `address` belongs to a guarded instruction, which may have one prefix.
pub fn is_guarded(address: usize) -> bool {
    (label!(__start_sinter_guarded)..label!(__stop_sinter_guarded)).step_by(4).any(|entry| {
        // SAFETY: the linker puts these symbols around a read-only section of aligned 32-bit offsets.
        let offset = unsafe { (entry as *const i32).read() };
        address.wrapping_sub(entry.wrapping_add_signed(offset as isize)) <= 1
    })
}

/// The executable pages that belong to no guest: the monitor's, and the vDSO.
pub fn shared_code() -> impl Iterator<Item = &'static [u8]> {
    boot::image().into_iter().chain(vdso::image()).flat_map(|image| {
        image.segments(PT_LOAD).filter(|segment| segment.p_flags & PF_X != 0).map(move |code| {
            let start = code.p_vaddr - code.p_vaddr % PAGE_SIZE;
            let end = (code.p_vaddr + code.p_memsz).next_multiple_of(PAGE_SIZE);
            // SAFETY: the pages must be readable and stay as they are. Both images' code is mapped for good, and the
            // vDSO's is changed only if isolation is not strict, when nothing inspects it.
            unsafe { core::slice::from_raw_parts((image.base() + start) as *const u8, end - start) }
        })
    })
}
