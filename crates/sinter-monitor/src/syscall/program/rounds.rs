//! Runs a verified program. Items go in groups, and a round is one step for every item of a group.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::{__NR_close, __NR_getpid, __NR_openat, __NR_read};

use super::format::{Job, MAX_BYTES};
use super::gathered;
use super::verify::{Argument, Condition, Step};
use crate::abi::errno::{ECANCELED, EINTR, EPERM, ERESTARTSYS};
use crate::abi::{Address, Errno, Result};
use crate::file::OpenFile;
use crate::fs::many::OPEN_FLAGS;
use crate::host::batch::{self, ENTRIES};
use crate::process::Task;
use crate::{sched, syscall};

/// The result of a step that did not run.
const SKIPPED: isize = -(ECANCELED.0 as isize);

/// One step for one item.
pub(super) struct Call {
    /// The item's place in its group.
    pub item: usize,
    pub arguments: [usize; 4],
    /// `None` until it has been made.
    pub result: Option<Result<usize>>,
}

/// The items that are being worked on.
struct Group<'a> {
    steps: &'a [Step],
    items: Address,
    item_size: usize,
    /// For each item, one for each step, as the guest gets them.
    results: &'a mut [isize],
    /// Files that a gathered open has made, by item. They are known to be plain host files that never wait.
    opened: Vec<Option<OpenFile>>,
}

/// Returns how many items are done. A signal ends the run after a group.
pub(super) fn run(task: &mut Task, job: &Job, steps: &[Step]) -> Result<usize> {
    let filter = task.process.container().and_then(|container| container.filter.as_ref());
    if filter.is_some_and(|filter| steps.iter().any(|step| !filter.always_allows(step.call))) {
        return Err(EPERM.because("the container's seccomp profile restricts one of the calls"));
    }
    let mut results = vec![0; ENTRIES.min(job.item_count) * steps.len()];
    let (mut done, mut calls) = (0, Vec::new());
    while done < job.item_count {
        let count = ENTRIES.min(job.item_count - done);
        let (items, results) = (Address(job.items).plus(done * job.item_size), &mut results[..count * steps.len()]);
        let mut group = Group { steps, items, item_size: job.item_size, results, opened: Vec::new() };
        for index in 0..steps.len() {
            group.round(task, index, count, &mut calls);
        }
        Address(job.results).plus(done * steps.len() * size_of::<isize>()).write(group.results)?;
        done += count;
        sched::checkpoint(&task.caller.thread);
        if task.caller.thread.is_interrupted() {
            break;
        }
    }
    Ok(done)
}

/// Makes a call as if the guest had.
pub(super) fn ordinary(task: &mut Task, number: u32, arguments: [usize; 4]) -> Result<usize> {
    if task.caller.thread.is_killed() {
        return Err(EINTR);
    }
    let context = &mut task.context;
    let saved = [context.rdi, context.rsi, context.rdx, context.r10];
    [context.rdi, context.rsi, context.rdx, context.r10] = arguments.map(|argument| argument as u64);
    let result = syscall::dispatch(task, number);
    let context = &mut task.context;
    [context.rdi, context.rsi, context.rdx, context.r10] = saved;
    task.resumed_deadline = None;
    result.map_err(|errno| if errno.0 >= ERESTARTSYS.0 { EINTR } else { errno })
}

fn code(errno: Errno) -> isize {
    -(errno.0 as isize)
}

impl Group<'_> {
    fn round(&mut self, task: &mut Task, index: usize, count: usize, calls: &mut Vec<Call>) {
        let (step, stride) = (&self.steps[index], self.steps.len());
        if step.call == __NR_getpid && matches!(step.condition, Condition::Always) {
            let pid = task.caller.pid as isize;
            return self.results.chunks_exact_mut(stride).for_each(|results| results[index] = pid);
        }
        calls.clear();
        for item in 0..count {
            match self.arguments(step, item) {
                Ok(arguments) => calls.push(Call { item, arguments, result: None }),
                Err(errno) => self.results[item * stride + index] = code(errno),
            }
        }
        if step.call == __NR_openat {
            calls.iter_mut().for_each(|call| call.arguments[2] |= OPEN_FLAGS as usize);
        }
        if calls.len() > 1 && !batch::is_denied() {
            match step.call {
                call if call == __NR_openat => gathered::open(task, calls, &mut self.opened),
                call if call == __NR_read => gathered::read(task, calls, &self.opened),
                call if call == __NR_close => gathered::close(task, calls, &mut self.opened),
                _ => {}
            }
        }
        if step.call == __NR_close {
            self.opened.clear();
        }
        for call in calls {
            let result = call.result.unwrap_or_else(|| ordinary(task, step.call, call.arguments));
            self.results[call.item * stride + index] = result.map_or_else(code, |value| value as isize);
        }
    }

    #[inline]
    fn result(&self, item: usize, step: usize) -> isize {
        self.results[item * self.steps.len() + step]
    }

    /// A step's arguments for an item, or `ECANCELED` if it is skipped.
    #[inline]
    fn arguments(&self, step: &Step, item: usize) -> Result<[usize; 4]> {
        if !self.holds(&step.condition, item)? {
            return Err(ECANCELED);
        }
        let mut arguments = [0; 4];
        for (value, &argument) in arguments.iter_mut().zip(&step.arguments) {
            *value = self.argument(argument, item)?;
        }
        Ok(arguments)
    }

    #[inline]
    fn argument(&self, argument: Argument, item: usize) -> Result<usize> {
        let in_item = |offset| self.items.plus(item * self.item_size).plus(offset);
        match argument {
            Argument::Value(value) => Ok(value),
            Argument::Field(offset) => in_item(offset).read(),
            Argument::Address(offset) => Ok(in_item(offset).0),
            Argument::Result(step) => usize::try_from(self.result(item, step)).map_err(|_| ECANCELED),
        }
    }

    #[inline]
    fn holds(&self, condition: &Condition, item: usize) -> Result<bool> {
        Ok(match *condition {
            Condition::Always => true,
            Condition::Succeeded(step) => self.result(item, step) >= 0,
            Condition::Failed(step) => matches!(self.result(item, step), code if code < 0 && code != SKIPPED),
            Condition::Read { step, ref bytes, wanted } => match usize::try_from(self.result(item, step)) {
                Err(_) => false,
                Ok(count) if count < bytes.len() => !wanted,
                Ok(_) => {
                    let found = &mut [0; MAX_BYTES][..bytes.len()];
                    Address(self.argument(self.steps[step].arguments[1], item)?).read_into(found)?;
                    (found == bytes) == wanted
                }
            },
        })
    }
}
