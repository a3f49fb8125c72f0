//! Runs a verified program. Items go in groups, and a round is one step for every item of a group.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{__NR_close, __NR_getpid, __NR_openat, __NR_read};

use super::batched;
use super::format::{ADD, Job, MAX_BYTES, REPEAT};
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
    /// Files that a batched open has made, by item. They are known to be plain host files that never wait.
    opened: Vec<Option<OpenFile>>,
}

/// Returns how many items are done. A signal ends the run after a group.
pub(super) fn run(task: &mut Task, job: &Job, steps: &[Step]) -> Result<usize> {
    let mut syscalls = steps.iter().map(|step| step.call).filter(|call| ![ADD, REPEAT].contains(call));
    if task.process.filter().is_some_and(|filter| syscalls.any(|call| !filter.always_allows(call))) {
        return Err(EPERM.because("the container's seccomp profile restricts one of the calls"));
    }
    let mut results = vec![0; ENTRIES.min(job.item_count) * steps.len()];
    let (mut done, mut calls) = (0, Vec::new());
    while done < job.item_count {
        let count = ENTRIES.min(job.item_count - done);
        let (items, results) = (Address(job.items).plus(done * job.item_size), &mut results[..count * steps.len()]);
        let mut group = Group { steps, items, item_size: job.item_size, results, opened: Vec::new() };
        for (index, step) in steps.iter().enumerate() {
            match step.arguments {
                [Argument::Value(first), Argument::Value(times), ..] if step.call == REPEAT => {
                    group.repeat(task, first..index, times, &mut calls)
                }
                _ => group.round(task, index, 0..count, &mut calls),
            }
        }
        Address(job.results).plus(done * steps.len() * size_of::<isize>()).write(group.results)?;
        done += count;
        sched::checkpoint(&task.caller.thread);
        if crate::wait::is_signalled(&task.caller.thread) {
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

fn add([total, number, ..]: [usize; 4]) -> Result<usize> {
    let total = Address(total);
    total.write(&total.read::<usize>()?.wrapping_add(number)).map(|()| 0)
}

fn code(errno: Errno) -> isize {
    -(errno.0 as isize)
}

impl Group<'_> {
    /// Runs `body` again for the items of which the condition of the step after it holds. That one's result counts the turns.
    fn repeat(&mut self, task: &mut Task, body: Range<usize>, times: usize, calls: &mut Vec<Call>) {
        let (own, stride) = (body.end, self.steps.len());
        let mut items: Vec<_> = (0..self.results.len() / stride).collect();
        items.iter().for_each(|item| self.results[item * stride + own] = 0);
        for _ in 0..times {
            items.retain(|&item| self.holds(&self.steps[own].condition, item) == Ok(true));
            if items.is_empty() {
                break;
            }
            items.iter().for_each(|item| self.results[item * stride + own] += 1);
            body.clone().for_each(|index| self.round(task, index, items.iter().copied(), calls));
            sched::checkpoint(&task.caller.thread);
        }
    }

    fn round(&mut self, task: &mut Task, index: usize, items: impl Iterator<Item = usize>, calls: &mut Vec<Call>) {
        let (step, stride) = (&self.steps[index], self.steps.len());
        if step.call == __NR_getpid && matches!(step.condition, Condition::Always) {
            let pid = task.caller.pid as isize;
            return self.results.chunks_exact_mut(stride).for_each(|results| results[index] = pid);
        }
        calls.clear();
        for item in items {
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
                call if call == __NR_openat => batched::open(task, calls, &mut self.opened),
                call if call == __NR_read => batched::read(task, calls, &self.opened),
                call if call == __NR_close => batched::close(task, calls, &mut self.opened),
                _ => {}
            }
        }
        if step.call == __NR_close {
            self.opened.clear();
        }
        for call in calls {
            let result = call.result.unwrap_or_else(|| match step.call {
                ADD => add(call.arguments),
                number => ordinary(task, number, call.arguments),
            });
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
            Condition::Positive(step) => self.result(item, step) > 0,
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
