//! The allow-list around a monitor: its host processes can make only the calls that this crate has code for.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{
    __NR_gettid, __NR_io_uring_enter, __NR_io_uring_register, __NR_io_uring_setup, __NR_seccomp,
};
use linux_raw_sys::prctl::PR_SET_SECCOMP;
use linux_raw_sys::ptrace::{SECCOMP_FILTER_FLAG_SPEC_ALLOW, SECCOMP_MODE_FILTER, SECCOMP_SET_MODE_FILTER, sock_fprog};
pub use sinter_seccomp::inherited::{forbid, forbids};
use sinter_seccomp::{AllowList, Entry, inherited};

use super::{batch, process, socket};
use crate::errno::{E2BIG, Result};
use crate::gate::label;
use crate::raw::{call, number};
use crate::strict;

/// It starts as true so that it lies among the variables whose values the boot keeps. Those that start as zero are reset.
static LACKS_FILTER: AtomicBool = AtomicBool::new(true);

/// Says that this monitor is a fork of another, and so has its filter. A second one would only use up the room that Linux
/// gives a process for filters, which a long line of domains would exhaust.
pub(crate) fn note_inherited() {
    LACKS_FILTER.store(false, Relaxed);
}

/// What the macros of [`crate::raw`] have recorded.
fn recorded() -> &'static [Entry] {
    // The kernel makes these on a thread's behalf: after a stop, in the vDSO, and for the vsyscall page.
    let _ = [number!(__NR_restart_syscall), number!(__NR_clock_gettime)];
    let _ = [number!(__NR_gettimeofday), number!(__NR_time), number!(__NR_getcpu)];
    let (start, end) = (label!(__start_sinter_host_calls), label!(__stop_sinter_host_calls));
    // SAFETY: the linker puts these symbols around a read-only section that holds only entries.
    unsafe { core::slice::from_raw_parts(start as *const Entry, (end - start) / size_of::<Entry>()) }
}

/// Limits the calling thread, and all that it starts, to this crate's calls and `extra`. Others fail with `EPERM`.
///
/// The thread must have `no_new_privs`.
pub fn install(extra: &[Entry]) -> Result<()> {
    if !LACKS_FILTER.load(Relaxed) {
        return Ok(());
    }
    let mut entries = [recorded(), extra].concat();
    // The version only spares newer kernels the trial, since older ones may have been given what a ring needs.
    if process::kernel_version() >= (6, 6) || batch::Ring::new().is_ok() {
        batch::restrict_future_rings();
    } else {
        entries.retain(|entry| {
            ![__NR_io_uring_setup, __NR_io_uring_enter, __NR_io_uring_register].contains(&entry.number())
        });
    }
    // A guest can jump to the one `syscall` that the dispatch lets through, so that one may only ask for the id.
    let pinned_site = strict::is_enabled().then_some((label!(sinter_undispatched) as u64, __NR_gettid));
    let list = AllowList { entries, conditions: &socket::NO_FIREWALL, pinned_site };
    let mut program = list.compile().ok_or(E2BIG)?;
    let description = sock_fprog { len: program.len().try_into().map_err(|_| E2BIG)?, filter: program.as_mut_ptr() };
    if inherited::forbids(__NR_seccomp) {
        // SAFETY: the kernel only reads the description and the program.
        return unsafe { call!([__NR_prctl], PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const description) }.map(drop);
    }
    // Without the flag, older kernels turn on a mitigation that slows every guest. The call leaves itself off the list.
    // SAFETY: the kernel only reads the description and the program.
    unsafe { call!([__NR_seccomp], SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &raw const description) }
        .map(drop)
}
