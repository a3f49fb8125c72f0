//! Syscalls as text, for `sinter trace`.

mod form;
mod names;
mod signature;

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::{__NR_brk, __NR_exit, __NR_exit_group, __NR_mmap, __NR_mremap, __NR_shmat};
use sinter_control::watch::{Outcome, Step};

use self::form::{Call, Form};
use super::{dispatch, row};
use crate::abi::Result;
use crate::abi::errno::{ENOSYS, ERESTARTSYS};
use crate::observe;
use crate::process::Task;

/// Like [`dispatch`], and records the call.
#[cold]
#[inline(never)]
pub fn dispatch_traced(task: &mut Task, number: u32) -> Result<usize> {
    let context = &task.context;
    let registers = [context.rdi, context.rsi, context.rdx, context.r10, context.r8, context.r9];
    let (name, forms) = match row(number) {
        Some(row) => (row.name.into(), signature::of(row, &registers)),
        None => (format!("syscall_{number:#x}"), [Form::Hex; 6].into()),
    };
    // What the call fills in, and all that follows it, is shown afterwards.
    let early = forms.iter().take_while(|form| !form.is_output()).count();
    let show =
        |call: &Call, range| -> Vec<String> { Iterator::map(range, |index| call.show(forms[index], index)).collect() };
    let mut arguments = show(&Call { registers, result: None }, 0..early);
    arguments.extend((early < forms.len()).then(String::new));
    record(task, Step::Enter { name, arguments: arguments.join(", ") });

    // A reason that nobody took must not be mistaken for this call's.
    ENOSYS.take_reason();
    let result = dispatch(task, number);
    let outcome = outcome(number, result);
    let arguments = show(&Call { registers, result: result.ok() }, early..forms.len()).join(", ");
    record(task, Step::Leave { arguments, outcome });
    result
}

fn record(task: &Task, step: Step) {
    observe::trace(task.caller.pid, task.caller.tid, step);
}

fn outcome(number: u32, result: Result<usize>) -> Outcome {
    match result {
        _ if [__NR_exit, __NR_exit_group].contains(&number) => Outcome::None,
        Ok(address) if [__NR_brk, __NR_mmap, __NR_mremap, __NR_shmat].contains(&number) => {
            Outcome::Address(address as u64)
        }
        Ok(value) => Outcome::Number(value as i64),
        Err(errno) if errno.0 >= ERESTARTSYS.0 => Outcome::Interrupted,
        Err(errno) => Outcome::Failed {
            errno: errno.number(),
            name: format!("{errno:?}"),
            reason: errno.take_reason().map(String::from),
        },
    }
}
