//! Call programs: a few syscalls, run for each of many items. `include/sinter_calls.h` is the guest's side, and its
//! plain version is what these must agree with.

mod batched;
mod format;
mod rounds;
mod verify;

use core::mem::offset_of;

use format::Job;

use crate::abi::errno::{ENOEXEC, EPROTO};
use crate::abi::{Address, Result};
use crate::process::Task;

const VERSION: usize = 1;

/// Verifies the job at `address` and runs it. Returns how many items are done, which a signal can keep short of all.
pub(super) fn hand_over(task: &mut Task, version: usize, address: Address) -> Result<usize> {
    if version != VERSION {
        return Err(EPROTO.because("unknown version of call programs"));
    }
    let job: Job = address.read()?;
    match verify::verify(&task.memory, &job) {
        Ok(steps) => rounds::run(task, &job, &steps),
        Err((step, reason)) => {
            address.plus(offset_of!(Job, refusal)).write(&[step.map_or(-1, |step| step as i32), reason as i32])?;
            Err(ENOEXEC.because("the call program is refused"))
        }
    }
}
