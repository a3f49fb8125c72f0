//! Version 1 of the structures in `sinter_calls.h`.

use linux_raw_sys::general as linux;
use zerocopy::{FromBytes, IntoBytes};

pub(super) const MAX_STEPS: usize = 16;
pub(super) const MAX_ITEMS: usize = 1 << 24;
/// The most bytes that a condition compares.
pub(super) const MAX_BYTES: usize = 64;
pub(super) const MAX_REPEATS: usize = 1024;

/// The steps that are no syscalls, as the low halves of their numbers.
pub(super) const ADD: u32 = -1i32 as u32;
pub(super) const REPEAT: u32 = -2i32 as u32;

/// `struct sinter_job`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Job {
    pub steps: usize,
    pub step_count: usize,
    pub items: usize,
    pub item_size: usize,
    pub item_count: usize,
    pub results: usize,
    pub refusal: [i32; 2],
}

/// `struct sinter_step`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct RawStep {
    pub call: usize,
    /// Each is a source and a value.
    pub arguments: [[usize; 2]; 4],
    /// A test, the step that it looks at, and the address and length of its bytes.
    pub condition: [usize; 4],
}

/// `enum sinter_reason`.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Size = 1,
    UnknownCall,
    Malformed,
    NotEarlier,
    OutsideItem,
    ForeignMemory,
    NotAPointer,
    NotARead,
}

/// What a syscall takes an argument as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    Number,
    Constant,
    /// A word to add to.
    Total,
    Path,
    /// Bytes, whose length is the next argument.
    Buffer,
    Stat,
}

/// The arguments of a call that programs may make.
pub(super) fn uses(call: usize) -> Option<&'static [Use]> {
    use Use::{Buffer, Constant, Number, Path, Stat, Total};
    Some(match i32::try_from(call as isize).ok()? as u32 {
        ADD => &[Total, Number],
        REPEAT => &[Constant, Constant],
        linux::__NR_getpid => &[],
        linux::__NR_close => &[Number],
        linux::__NR_fstat => &[Number, Stat],
        linux::__NR_lseek => &[Number, Number, Number],
        linux::__NR_read | linux::__NR_write => &[Number, Buffer, Number],
        linux::__NR_pread64 | linux::__NR_pwrite64 => &[Number, Buffer, Number, Number],
        linux::__NR_openat => &[Number, Path, Number, Number],
        linux::__NR_newfstatat => &[Number, Path, Stat, Number],
        _ => return None,
    })
}
