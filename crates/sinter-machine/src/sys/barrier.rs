//! Memory barriers on other threads: membarrier(2). They let a hot path do without a fence, at a cost to a rare one.

use linux_raw_sys::general::membarrier_cmd::{
    self, MEMBARRIER_CMD_GLOBAL_EXPEDITED, MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED,
};

use crate::Result;
use crate::raw::call;

fn membarrier(command: membarrier_cmd) -> Result<()> {
    // SAFETY: the call must not touch Rust's memory or descriptors, and it takes neither.
    unsafe { call!(__NR_membarrier, command, 0) }.map(drop)
}

/// Makes [`all_spaces`] reach the calling space, and every space that is forked from it.
pub(crate) fn register() -> Result<()> {
    membarrier(MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED)
}

/// Makes every thread of every space pass a full fence before this returns.
pub(crate) fn all_spaces() -> Result<()> {
    membarrier(MEMBARRIER_CMD_GLOBAL_EXPEDITED)
}
