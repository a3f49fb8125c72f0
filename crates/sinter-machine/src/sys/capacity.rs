//! How much memory the host lets the monitor map. These calls work before there is a worker.

use core::mem::MaybeUninit;

use linux_raw_sys::general::{AT_FDCWD, O_CLOEXEC, O_RDONLY, RLIMIT_AS};
use linux_raw_sys::system::sysinfo;

use super::limits;
use crate::Result;
use crate::raw::call;

/// Raises the limit on the calling process's addresses as far as it goes, and returns it in bytes. Each guest's own
/// limit is held by the monitor.
pub(crate) fn raise_address_limit() -> Result<usize> {
    let [soft, hard] = limits::get(0, RLIMIT_AS)?;
    if soft != hard {
        limits::set(RLIMIT_AS, [hard; 2])?;
    }
    Ok(hard as usize)
}

/// Whether `/proc` says that `vm.overcommit_memory` is 2, under which a mapping counts in full from the start.
pub(crate) fn is_overcommit_strict() -> bool {
    let (path, mut mode) = (c"/proc/sys/vm/overcommit_memory", 0u8);
    // SAFETY: the kernel reads the path, and writes at most one byte. The descriptor is new, and is closed here.
    unsafe {
        if let Ok(file) = call!(__NR_openat, AT_FDCWD, path.as_ptr(), O_RDONLY | O_CLOEXEC) {
            let _ = call!(__NR_read, file, &raw mut mode, 1);
            let _ = call!(__NR_close, file);
        }
    }
    mode == b'2'
}

/// The machine's memory, without swap.
pub(crate) fn memory_bytes() -> Result<usize> {
    let mut info = MaybeUninit::<sysinfo>::uninit();
    // SAFETY: the kernel writes one whole `sysinfo` if the call succeeds.
    let info = unsafe { call!(__NR_sysinfo, info.as_mut_ptr()).map(|_| info.assume_init()) }?;
    Ok(info.totalram as usize * info.mem_unit as usize)
}
