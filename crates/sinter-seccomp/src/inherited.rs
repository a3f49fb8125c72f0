//! The filter that Sinter was started under, such as that of systemd's `SystemCallFilter=`.
//!
//! Such a filter may kill the caller. So the supervisor tries the calls that Sinter can do without, and from then on those
//! that are forbidden fail with `EPERM` and are not made.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::*;

macro_rules! optional {
    ($($call:ident)*) => {
        /// The calls that Sinter can do without. A set of them has a bit for each, in this order.
        pub const OPTIONAL: &[u32] = &[$($call),*];

        /// The set that holds only this call, or nothing. For a constant it is a constant.
        #[inline(always)]
        fn bit(number: u32) -> u32 {
            let bit = 1;
            $(if number == $call { return bit } let bit = bit << 1;)*
            let _ = bit;
            0
        }
    };
}

optional! {
    __NR_openat2 __NR_seccomp __NR_pkey_alloc __NR_io_uring_setup __NR_mincore __NR_mbind __NR_open_tree __NR_chroot
    __NR_sched_setattr __NR_sched_setaffinity __NR_sched_setscheduler __NR_setpriority __NR_ioprio_set
    __NR_capset __NR_setgroups __NR_setresuid __NR_setresgid __NR_setfsuid __NR_setfsgid
}

/// In a set, this says that no memory may become executable, as under `MemoryDenyWriteExecute=`.
pub const NEW_CODE: u32 = 1 << OPTIONAL.len();

/// It is not zero at first, so that it lies among the variables whose values the monitor's boot keeps.
static ALLOWED: AtomicU32 = AtomicU32::new(u32::MAX);

/// Records the set of forbidden calls.
pub fn forbid(set: u32) {
    ALLOWED.store(!set, Relaxed);
}

/// That set.
pub fn forbidden() -> u32 {
    !ALLOWED.load(Relaxed)
}

/// Whether it has [`NEW_CODE`].
#[inline]
pub fn forbids_new_code() -> bool {
    forbidden() & NEW_CODE != 0
}

/// Whether the call with this number is in it.
#[inline(always)]
pub fn forbids(number: u32) -> bool {
    bit(number) != 0 && forbidden() & bit(number) != 0
}
