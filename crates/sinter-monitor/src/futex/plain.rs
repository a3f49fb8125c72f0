//! Waiting, waking and requeueing.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    FUTEX_OP_ADD, FUTEX_OP_ANDN, FUTEX_OP_CMP_EQ, FUTEX_OP_CMP_GE, FUTEX_OP_CMP_GT, FUTEX_OP_CMP_LE, FUTEX_OP_CMP_LT,
    FUTEX_OP_CMP_NE, FUTEX_OP_OPARG_SHIFT, FUTEX_OP_OR, FUTEX_OP_SET, FUTEX_OP_XOR,
};

use super::table::{self, Entry, Line, Pair, Purpose, Waiter};
use super::{ANY, Expiry, Key, Me, Word, host};
use crate::abi::Result;
use crate::abi::errno::{EAGAIN, EINVAL, ENOSYS};
use crate::sched::Thread;

/// Waits for a wake-up with any bit of `bitset`, if the word holds `expected`.
#[inline]
pub fn wait(me: &Me, word: Word, expected: u32, bitset: u32, until: Expiry) -> Result<()> {
    if word.is_on_host {
        return host::wait(me, word, expected, bitset, until);
    }
    let line = table::lock(word.key);
    if word.load()? != expected {
        return Err(EAGAIN);
    }
    if word.key.is_exported() {
        drop(line);
        return host::wait(me, word, expected, bitset, until);
    }
    me.join(line, word.key, Purpose::Wake(bitset));
    me.sleep(until).map(drop)
}

/// Waits for a wake-up of any of `words`, if each holds the value beside it. Returns the index of one that was woken.
pub fn wait_for_any(thread: &Arc<Thread>, words: &[(Word, u32)], until: Expiry) -> Result<usize> {
    let (mut waiters, mut outcome) = (Vec::new(), Ok(()));
    for &(word, expected) in words {
        let line = table::lock(word.key);
        outcome = match word.load() {
            Ok(value) if value != expected => Err(EAGAIN),
            Ok(_) if word.is_on_host || word.key.is_exported() => {
                Err(ENOSYS.because("only the kernel can wake this word"))
            }
            loaded => loaded.map(drop),
        };
        if outcome.is_err() {
            break;
        }
        waiters.push(Waiter::new(thread.clone()));
        waiters.last().inspect(|waiter| waiter.join(line, word.key, Purpose::Wake(ANY)));
    }
    while outcome.is_ok() && waiters.iter().all(|waiter| waiter.is_in_line()) {
        outcome = until.block(thread);
    }
    let woken = waiters.iter().enumerate().filter(|(_, waiter)| waiter.leave().is_none()).map(|(index, _)| index).max();
    woken.map_or_else(|| outcome.and(Err(EAGAIN)), Ok)
}

#[inline]
fn waits_for(entry: &Entry, key: Key, bitset: u32) -> bool {
    entry.key == key && matches!(entry.purpose, Purpose::Wake(bits) if bits & bitset != 0)
}

#[inline(always)]
fn wake_in(line: &mut Line, key: Key, most: usize, bitset: u32) -> usize {
    let mut last = None;
    let woken = table::take(line, most, |entry| waits_for(entry, key, bitset), |entry| last = Some(entry.wake(0)));
    last.into_iter().for_each(|waiter| line.remember(waiter));
    woken
}

/// Wakes those who wait in memory that another domain has just come to share. They wait again in the kernel.
pub fn wake_exported() {
    let picks = |entry: &Entry| entry.key.is_exported() && matches!(entry.purpose, Purpose::Wake(_));
    for index in 0..table::BUCKETS {
        table::take(&mut table::lock_bucket(index), usize::MAX, picks, |entry| _ = entry.wake(0));
    }
}

/// Linux wakes one waiter before it looks at the count.
#[inline]
fn at_least_one(count: i32) -> usize {
    count.max(1) as usize
}

/// Wakes up to `count` of those who wait for any bit of `bitset`, and returns how many.
#[inline]
pub fn wake(word: Word, count: i32, bitset: u32) -> Result<usize> {
    if word.is_on_host {
        return host::wake(word, count, bitset);
    }
    Ok(wake_in(&mut table::lock(word.key), word.key, at_least_one(count), bitset))
}

/// Wakes some waiters of `from` and moves others to `to`, if `from` holds what is expected. Returns how many of both.
pub fn requeue(from: Word, expected: Option<u32>, to: Word, [to_wake, to_move]: [i32; 2]) -> Result<usize> {
    if to_wake < 0 || to_move < 0 {
        return Err(EINVAL.because("a count is negative"));
    }
    if from.is_on_host {
        return host::requeue(from, expected, to, [to_wake, to_move]);
    }
    // A waiter cannot be moved into the kernel. It is woken instead, which every waiter has to expect.
    let (to_wake, to_move) = if to.is_on_host { (to_wake.saturating_add(to_move), 0) } else { (to_wake, to_move) };
    let mut lines = Pair::lock(from.key, to.key);
    if expected.is_some() && Some(from.load()?) != expected {
        return Err(EAGAIN);
    }
    let (woken, mut movers) = (wake_in(&mut lines.first, from.key, to_wake as usize, ANY), Vec::new());
    let picks = |entry: &Entry| waits_for(entry, from.key, ANY);
    let moved = table::take(&mut lines.first, to_move as usize, picks, |entry| movers.push(entry));
    for entry in movers {
        let purpose = entry.purpose;
        lines.requeue(entry, to.key, purpose);
    }
    Ok(woken + moved)
}

/// `FUTEX_WAKE_OP`: changes `second` and wakes waiters of `first`, and those of `second` if its old value passes a test.
pub fn wake_and_change(first: Word, second: Word, counts: [i32; 2], encoded: u32) -> Result<usize> {
    let (operation, comparison) = (encoded >> 28, encoded >> 24 & 15);
    let (mut operand, bound) = (((encoded << 8) as i32 >> 20) as u32, (encoded << 20) as i32 >> 20);
    if operation & FUTEX_OP_OPARG_SHIFT != 0 {
        operand = 1 << (operand & 31);
    }
    let change: fn(u32, u32) -> u32 = match operation & !FUTEX_OP_OPARG_SHIFT {
        FUTEX_OP_SET => |_, operand| operand,
        FUTEX_OP_ADD => u32::wrapping_add,
        FUTEX_OP_OR => |old, operand| old | operand,
        FUTEX_OP_ANDN => |old, operand| old & !operand,
        FUTEX_OP_XOR => |old, operand| old ^ operand,
        _ => return Err(ENOSYS),
    };
    let lines = (!first.is_on_host && !second.is_on_host).then(|| Pair::lock(first.key, second.key));
    let order = (second.update(|old| Some(change(old, operand)))? as i32).cmp(&bound);
    let passes = match comparison {
        FUTEX_OP_CMP_EQ => order.is_eq(),
        FUTEX_OP_CMP_NE => order.is_ne(),
        FUTEX_OP_CMP_LT => order.is_lt(),
        FUTEX_OP_CMP_LE => order.is_le(),
        FUTEX_OP_CMP_GT => order.is_gt(),
        FUTEX_OP_CMP_GE => order.is_ge(),
        _ => return Err(ENOSYS),
    };
    let Some(mut lines) = lines else {
        // A waiter that comes after the change sees the new value, so no wake-up is lost between these steps.
        return Ok(wake(first, counts[0], ANY)? + if passes { wake(second, counts[1], ANY)? } else { 0 });
    };
    let woken = wake_in(&mut lines.first, first.key, at_least_one(counts[0]), ANY);
    Ok(woken + if passes { wake_in(lines.second(), second.key, at_least_one(counts[1]), ANY) } else { 0 })
}
