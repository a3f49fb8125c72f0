//! Checks a call program before any of it runs. The checks come in the order of `sinter_verify_` in the header.

use alloc::vec::Vec;

use linux_raw_sys::general::{__NR_pread64, __NR_read};

use super::format::{Job, MAX_BYTES, MAX_ITEMS, MAX_REPEATS, MAX_STEPS, REPEAT, RawStep, Reason, Use, uses};
use crate::abi::{Address, Stat};
use crate::memory::Memory;

/// Where an argument comes from.
#[derive(Clone, Copy)]
pub(super) enum Argument {
    Value(usize),
    /// The word at this offset in the item.
    Field(usize),
    /// The address of this offset in the item.
    Address(usize),
    /// The result of this earlier step.
    Result(usize),
}

/// What must hold of an earlier step, or else a step is skipped.
pub(super) enum Condition {
    Always,
    Succeeded(usize),
    Failed(usize),
    Positive(usize),
    /// It read something, and whether that starts with `bytes` is `wanted`.
    Read {
        step: usize,
        bytes: Vec<u8>,
        wanted: bool,
    },
}

/// A verified step.
pub(super) struct Step {
    pub call: u32,
    pub arguments: [Argument; 4],
    pub condition: Condition,
}

type Verdict<T> = Result<T, Reason>;

fn require(holds: bool, reason: Reason) -> Verdict<()> {
    holds.then_some(()).ok_or(reason)
}

/// Whether the guest has mapped all of a range. Each access is checked again when it is made.
fn check_mapped(memory: &Memory, mut address: usize, length: usize) -> Verdict<()> {
    let end = address.checked_add(length).ok_or(Reason::ForeignMemory)?;
    while address < end {
        address = memory.region_at(address).ok_or(Reason::ForeignMemory)?.0.end;
    }
    Ok(())
}

/// The program's steps, or else the step at fault and why.
pub(super) fn verify(memory: &Memory, job: &Job) -> Result<Vec<Step>, (Option<usize>, Reason)> {
    check_job(memory, job).map_err(|reason| (None, reason))?;
    let mut steps = Vec::with_capacity(job.step_count);
    for index in 0..job.step_count {
        let raw = Address(job.steps).plus(index * size_of::<RawStep>()).read().map_err(|_| Reason::ForeignMemory);
        let step = raw.and_then(|raw| check_step(memory, job, &steps, &raw));
        steps.push(step.map_err(|reason| (Some(index), reason))?);
    }
    Ok(steps)
}

fn check_job(memory: &Memory, job: &Job) -> Verdict<()> {
    require((1..=MAX_STEPS).contains(&job.step_count) && job.item_count <= MAX_ITEMS, Reason::Size)?;
    let item_bytes = job.item_count.checked_mul(job.item_size).ok_or(Reason::Size)?;
    check_mapped(memory, job.steps, job.step_count * size_of::<RawStep>())?;
    check_mapped(memory, job.items, item_bytes)?;
    check_mapped(memory, job.results, job.item_count * job.step_count * size_of::<isize>())
}

fn check_step(memory: &Memory, job: &Job, earlier: &[Step], raw: &RawStep) -> Verdict<Step> {
    let uses = uses(raw.call).ok_or(Reason::UnknownCall)?;
    let in_item = |offset: usize, length| {
        require(offset <= job.item_size && length <= job.item_size - offset, Reason::OutsideItem)
    };
    let mut arguments = [Argument::Value(0); 4];
    for (index, &[source, value]) in raw.arguments.iter().enumerate() {
        require(index < uses.len() || source | value == 0, Reason::Malformed)?;
        arguments[index] = match source {
            0 => Argument::Value(value),
            1 => in_item(value, size_of::<usize>()).map(|()| Argument::Field(value))?,
            2 => Argument::Address(value),
            3 => require(value < earlier.len(), Reason::NotEarlier).map(|()| Argument::Result(value))?,
            _ => return Err(Reason::Malformed),
        };
    }
    for (index, &usage) in uses.iter().enumerate() {
        let length = match (usage, arguments.get(index + 1)) {
            (Use::Buffer, Some(&Argument::Value(length))) => length,
            (Use::Stat, _) => size_of::<Stat>(),
            (Use::Total, _) => size_of::<usize>(),
            _ => 1,
        };
        match arguments[index] {
            Argument::Address(_) if usage == Use::Number => return Err(Reason::Malformed),
            Argument::Value(_) if usage == Use::Constant => {}
            _ if usage == Use::Constant => return Err(Reason::Malformed),
            Argument::Field(_) if usage == Use::Total => return Err(Reason::Malformed),
            _ if usage == Use::Number => {}
            Argument::Value(address) => check_mapped(memory, address, length)?,
            Argument::Address(offset) => in_item(offset, length)?,
            Argument::Result(_) => return Err(Reason::NotAPointer),
            Argument::Field(_) => {}
        }
    }
    if raw.call as u32 == REPEAT {
        let [[_, first], [_, times], ..] = raw.arguments;
        require(first < earlier.len(), Reason::NotEarlier)?;
        require(times <= MAX_REPEATS, Reason::Size)?;
        require(earlier[first..].iter().all(|step| step.call != REPEAT), Reason::Malformed)?;
    }
    Ok(Step { call: raw.call as u32, arguments, condition: check_condition(memory, earlier, raw.condition)? })
}

fn check_condition(memory: &Memory, earlier: &[Step], [test, step, bytes, length]: [usize; 4]) -> Verdict<Condition> {
    require(test <= 5, Reason::Malformed)?;
    if test == 0 {
        return Ok(Condition::Always);
    }
    let call = earlier.get(step).ok_or(Reason::NotEarlier)?.call;
    match test {
        1 => return Ok(Condition::Succeeded(step)),
        2 => return Ok(Condition::Failed(step)),
        5 => return Ok(Condition::Positive(step)),
        _ => require(call == __NR_read || call == __NR_pread64, Reason::NotARead)?,
    }
    require((1..=MAX_BYTES).contains(&length), Reason::Size)?;
    check_mapped(memory, bytes, length)?;
    let bytes = Address(bytes).read_bytes(length).map_err(|_| Reason::ForeignMemory)?;
    Ok(Condition::Read { step, bytes, wanted: test == 3 })
}
