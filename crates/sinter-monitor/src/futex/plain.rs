//! Waiting, waking and requeueing.

use alloc::vec::Vec;

use linux_raw_sys::general::{
    FUTEX_OP_ADD, FUTEX_OP_ANDN, FUTEX_OP_CMP_EQ, FUTEX_OP_CMP_GE, FUTEX_OP_CMP_GT, FUTEX_OP_CMP_LE, FUTEX_OP_CMP_LT,
    FUTEX_OP_CMP_NE, FUTEX_OP_OPARG_SHIFT, FUTEX_OP_OR, FUTEX_OP_SET, FUTEX_OP_XOR,
};

use super::table::{self, Entry, Line, Pair, Purpose};
use super::{ANY, Key, Me, Word};
use crate::abi::Result;
use crate::abi::errno::{EAGAIN, EINVAL, ENOSYS};
use crate::wait::Until;

/// Waits for a wake-up with any bit of `bitset`, if the word holds `expected`.
#[inline]
pub fn wait(me: &Me, word: Word, expected: u32, bitset: u32, until: Until) -> Result<()> {
    let line = table::lock(word.key);
    if word.load()? != expected {
        return Err(EAGAIN);
    }
    me.join(line, word.key, Purpose::Wake(bitset));
    me.sleep(until).map(drop)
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

/// Linux wakes one waiter before it looks at the count.
#[inline]
fn at_least_one(count: i32) -> usize {
    count.max(1) as usize
}

/// Wakes up to `count` of those who wait for any bit of `bitset`, and returns how many.
#[inline]
pub fn wake(key: Key, count: i32, bitset: u32) -> usize {
    wake_in(&mut table::lock(key), key, at_least_one(count), bitset)
}

/// Wakes some waiters of `from` and moves others to `to`, if `from` holds what is expected. Returns how many of both.
pub fn requeue(from: Word, expected: Option<u32>, to: Key, [to_wake, to_move]: [i32; 2]) -> Result<usize> {
    if to_wake < 0 || to_move < 0 {
        return Err(EINVAL.because("a count is negative"));
    }
    let mut lines = Pair::lock(from.key, to);
    if expected.is_some() && Some(from.load()?) != expected {
        return Err(EAGAIN);
    }
    let (woken, mut movers) = (wake_in(&mut lines.first, from.key, to_wake as usize, ANY), Vec::new());
    let picks = |entry: &Entry| waits_for(entry, from.key, ANY);
    let moved = table::take(&mut lines.first, to_move as usize, picks, |entry| movers.push(entry));
    for entry in movers {
        let purpose = entry.purpose;
        lines.requeue(entry, to, purpose);
    }
    Ok(woken + moved)
}

/// `FUTEX_WAKE_OP`: changes `second` and wakes waiters of `first`, and those of `second` if its old value passes a test.
pub fn wake_and_change(first: Key, second: Word, counts: [i32; 2], encoded: u32) -> Result<usize> {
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
    let mut lines = Pair::lock(first, second.key);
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
    let woken = wake_in(&mut lines.first, first, at_least_one(counts[0]), ANY);
    Ok(woken + if passes { wake_in(lines.second(), second.key, at_least_one(counts[1]), ANY) } else { 0 })
}
