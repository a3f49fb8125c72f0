//! futex(2) and robust lists.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{
    CLOCK_MONOTONIC, CLOCK_REALTIME, FUTEX_CLOCK_REALTIME, FUTEX_CMP_REQUEUE, FUTEX_CMP_REQUEUE_PI, FUTEX_LOCK_PI,
    FUTEX_LOCK_PI2, FUTEX_PRIVATE_FLAG, FUTEX_REQUEUE, FUTEX_TRYLOCK_PI, FUTEX_UNLOCK_PI, FUTEX_WAIT,
    FUTEX_WAIT_BITSET, FUTEX_WAIT_REQUEUE_PI, FUTEX_WAITV_MAX, FUTEX_WAKE, FUTEX_WAKE_BITSET, FUTEX_WAKE_OP,
};

use crate::abi::errno::{EINVAL, ENOSYS, EPERM, ERESTARTNOHAND, ERESTARTSYS};
use crate::abi::{Address, Pid, Result, Timespec};
use crate::futex::{self, ANY, Expiry, ROBUST_HEAD_BYTES};
use crate::process::Task;
use crate::time;
use crate::wait::Until;

/// What ends a wait whose timeout is a time of one of the two clocks.
#[inline]
fn until_time(task: &Task, timeout: Address, is_realtime: bool) -> Result<Expiry> {
    let Some(time) = Timespec::read_ns(timeout)? else { return Ok(Expiry::Plain(Until::Signal)) };
    if !is_realtime {
        return Ok(Expiry::Plain(Until::Deadline(time)));
    }
    if !task.waiter.follows_clock.load(Relaxed) {
        // C libraries abort on any other error here. Until this succeeds, a step is noticed only at the old deadline.
        task.waiter.follows_clock.store(time::wake_at_steps(&task.caller.thread).is_ok(), Relaxed);
    }
    Ok(Expiry::TimeOfDay(time))
}

pub(super) fn futex(
    task: &mut Task,
    address: Address,
    operation: u32,
    value: u32,
    timeout: Address,
    second: Address,
    third: u32,
) -> Result<usize> {
    let (is_private, is_realtime) = (operation & FUTEX_PRIVATE_FLAG != 0, operation & FUTEX_CLOCK_REALTIME != 0);
    let command = operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);
    if is_realtime && !matches!(command, FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI | FUTEX_LOCK_PI2) {
        return Err(ENOSYS);
    }
    let (until, bitset) = match command {
        FUTEX_WAKE => return futex::wake(task.futex_word(address, is_private)?, value as i32, ANY),
        FUTEX_WAIT => {
            let deadline = Timespec::read_ns(timeout)?.map(|ns| task.restartable_deadline(ns));
            (Expiry::Plain(Until::deadline(deadline)), ANY)
        }
        FUTEX_WAIT_BITSET if third != 0 => (until_time(task, timeout, is_realtime)?, third),
        _ => return uncommon(task, [address, second], operation, [value, third], timeout),
    };
    match futex::wait(&task.waiter, task.futex_word(address, is_private)?, value, bitset, until) {
        Err(ERESTARTSYS) if timeout.0 != 0 => Err(ERESTARTNOHAND),
        result => result.map(|()| 0),
    }
}

#[inline(never)]
fn uncommon(
    task: &Task,
    words: [Address; 2],
    operation: u32,
    [value, third]: [u32; 2],
    timeout: Address,
) -> Result<usize> {
    let word = |which: usize| task.futex_word(words[which], operation & FUTEX_PRIVATE_FLAG != 0);
    let until = || until_time(task, timeout, operation & FUTEX_CLOCK_REALTIME != 0);
    let (me, tid, identify) = (&task.waiter, task.caller.tid, |tid| task.lock_owner(tid));
    // Some operations have a second count in the timeout's place.
    let counts = [value as i32, timeout.0 as i32];
    match operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
        FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if third == 0 => Err(EINVAL.because("the bitset is empty")),
        FUTEX_WAKE_BITSET => futex::wake(word(0)?, counts[0], third),
        FUTEX_REQUEUE => futex::requeue(word(0)?, None, word(1)?, counts),
        FUTEX_CMP_REQUEUE => futex::requeue(word(0)?, Some(third), word(1)?, counts),
        FUTEX_WAKE_OP => futex::wake_and_change(word(0)?, word(1)?, counts, third),
        FUTEX_LOCK_PI => futex::lock(me, tid, word(0)?, Some(until_time(task, timeout, true)?), identify).map(|()| 0),
        FUTEX_LOCK_PI2 => futex::lock(me, tid, word(0)?, Some(until()?), identify).map(|()| 0),
        FUTEX_TRYLOCK_PI => futex::lock(me, tid, word(0)?, None, identify).map(|()| 0),
        FUTEX_UNLOCK_PI => futex::unlock(tid, word(0)?).map(|()| 0),
        FUTEX_WAIT_REQUEUE_PI => {
            futex::wait_then_lock(me, tid, (word(0)?, value), word(1)?, until()?, identify).map(|()| 0)
        }
        FUTEX_CMP_REQUEUE_PI => futex::requeue_to_lock(word(0)?, third, word(1)?, counts),
        _ => Err(ENOSYS),
    }
}

pub(super) fn set_robust_list(task: &mut Task, head: Address, size: usize) -> Result<()> {
    if size != ROBUST_HEAD_BYTES {
        return Err(EINVAL);
    }
    task.member.robust_list.store(head.0, Relaxed);
    Ok(())
}

pub(super) fn get_robust_list(task: &mut Task, tid: Pid, head: Address, size: Address) -> Result<()> {
    let member = if tid == 0 { task.member.clone() } else { task.process.pid_namespace.member(tid)? };
    if !task.member.may_inspect(&member) {
        return Err(EPERM);
    }
    size.write(&ROBUST_HEAD_BYTES)?;
    head.write(&member.robust_list.load(Relaxed))
}

/// The `FUTEX_PRIVATE_FLAG` of the flags that the newer calls take. Linux has only 32-bit words, as here.
fn private_flag(flags: u32) -> Result<u32> {
    const SIZE_U32: u32 = 2;
    if flags & !FUTEX_PRIVATE_FLAG == SIZE_U32 { Ok(flags & FUTEX_PRIVATE_FLAG) } else { Err(EINVAL) }
}

fn narrow(value: u64) -> Result<u32> {
    value.try_into().map_err(|_| EINVAL.because("the value is wider than the word"))
}

pub(super) fn futex_wake(task: &mut Task, word: Address, bitset: u64, count: i32, flags: u32) -> Result<usize> {
    let (operation, bitset) = (FUTEX_WAKE_BITSET | private_flag(flags)?, narrow(bitset)?);
    // Unlike the older call, this one wakes nobody when it is asked to.
    if count == 0 && bitset != 0 {
        return task.futex_word(word, operation != FUTEX_WAKE_BITSET).map(|_| 0);
    }
    futex(task, word, operation, count as u32, Address(0), Address(0), bitset)
}

pub(super) fn futex_wait(
    task: &mut Task,
    word: Address,
    value: u64,
    bitset: u64,
    flags: u32,
    timeout: Address,
    clock: u32,
) -> Result<usize> {
    let clock_flag = match clock {
        CLOCK_REALTIME => FUTEX_CLOCK_REALTIME,
        _ if clock == CLOCK_MONOTONIC || timeout.0 == 0 => 0,
        _ => return Err(EINVAL),
    };
    futex(
        task,
        word,
        FUTEX_WAIT_BITSET | private_flag(flags)? | clock_flag,
        narrow(value)?,
        timeout,
        Address(0),
        narrow(bitset)?,
    )
}

pub(super) fn futex_requeue(
    task: &mut Task,
    waiters: Address,
    flags: u32,
    to_wake: i32,
    to_move: i32,
) -> Result<usize> {
    if flags != 0 || waiters.0 == 0 {
        return Err(EINVAL);
    }
    // Each is a value, an address, and flags below a reserved word.
    let [from, to]: [[u64; 3]; 2] = waiters.read()?;
    let word =
        |[_, address, flags]: [u64; 3]| task.futex_word(Address(address as usize), private_flag(narrow(flags)?)? != 0);
    futex::requeue(word(from)?, Some(narrow(from[0])?), word(to)?, [to_wake, to_move])
}

pub(super) fn futex_waitv(
    task: &mut Task,
    waiters: Address,
    count: u32,
    flags: u32,
    timeout: Address,
    clock: u32,
) -> Result<usize> {
    let is_known_clock = timeout.0 == 0 || matches!(clock, CLOCK_MONOTONIC | CLOCK_REALTIME);
    if flags != 0 || waiters.0 == 0 || !(1..=FUTEX_WAITV_MAX).contains(&count) || !is_known_clock {
        return Err(EINVAL);
    }
    let until = until_time(task, timeout, clock == CLOCK_REALTIME)?;
    let read = |index: usize| {
        let [value, address, flags]: [u64; 3] = waiters.plus(index * size_of::<[u64; 3]>()).read()?;
        let (is_private, value) = (private_flag(narrow(flags)?)? != 0, narrow(value)?);
        Ok((task.futex_word(Address(address as usize), is_private)?, value))
    };
    match futex::wait_for_any(&task.caller.thread, &(0..count as usize).map(read).collect::<Result<Vec<_>>>()?, until) {
        Err(ENOSYS) => Err(super::on_linux(task, "futex_waitv on memory that is shared beyond its domain", ENOSYS)),
        outcome => outcome,
    }
}
