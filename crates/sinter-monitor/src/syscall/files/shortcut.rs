//! The short way for `read`, `write`, `pread64` and `pwrite64` on a stored file that a task keeps using.
//!
//! It stands in line in the task's loop, because the kernel's mitigations leave every return that follows a host call to
//! be mispredicted.

use core::hint::cold_path;

use linux_raw_sys::general::{__NR_pread64, __NR_pwrite64, __NR_read, __NR_write, RLIMIT_FSIZE};
use sinter_machine::context::Registers;
use sinter_machine::sys::io::{self, Way};

use crate::abi::{Fd, MAX_TRANSFER_BYTES, Result, Span};
use crate::identity::UNLIMITED;
use crate::process::Task;
use crate::sched::host_call;

/// Makes the call that is in the task's registers, if it can take the short way.
#[inline(always)]
pub fn shortcut(task: &Task, number: u32) -> Option<Result<usize>> {
    const CALLS: u32 = 1 << __NR_read | 1 << __NR_write | 1 << __NR_pread64 | 1 << __NR_pwrite64;
    if CALLS.checked_shr(number)? & 1 == 0 {
        return None;
    }
    let Registers { rdi, rsi, rdx, r10, .. } = *task.context;
    let way = if number == __NR_read || number == __NR_pread64 { Way::Read } else { Way::Write };
    let (caller, span) = (&task.caller, Span { address: rsi as usize, length: rdx as usize });
    task.files.take_shortcut(
        &task.file_cache,
        (Fd(rdi as i32), way),
        #[inline(always)]
        |file| {
            let is_limited = way == Way::Write && caller.limits.soft(RLIMIT_FSIZE) != UNLIMITED;
            let offset = (number >= __NR_pread64).then_some(r10);
            if is_limited || span.length > MAX_TRANSFER_BYTES || offset > Some(i64::MAX as u64) {
                cold_path();
                return None;
            }
            let result = host_call(
                #[inline(always)]
                || {
                    // Where set-id bits count, a write must clear those that were set after the file was opened.
                    if caller.credentials.new_privileges && way == Way::Write {
                        cold_path();
                        caller.credentials.assume()?;
                    }
                    io::transfer(file, way, span, offset)
                },
            );
            Some(task.count_transfer(way == Way::Write, result))
        },
    )?
}
