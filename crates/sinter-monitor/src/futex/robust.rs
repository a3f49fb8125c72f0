//! The list of locks that a task holds, which is walked when it exits or execs: set_robust_list(2).

use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};

use super::{ANY, Word, wake};
use crate::abi::{Address, Pid, Result};

/// The size of `struct robust_list_head`.
pub const ROBUST_HEAD_BYTES: usize = 24;
/// In a pointer of the list, marks a priority-inheritance lock.
const INHERITS: usize = 1;

/// Marks a lock of `tid`'s as left by a dead owner, as `handle_futex_death` does.
fn release(word: Word, tid: Pid, inherits: bool, was_pending: bool) -> Result<()> {
    let is_mine = |value| value & FUTEX_TID_MASK == tid as u32;
    let old = word.update(|value| is_mine(value).then_some(value & FUTEX_WAITERS | FUTEX_OWNER_DIED))?;
    // A task that died between freeing the lock and waking its waiter owes that wake-up too.
    let owes_wake = if is_mine(old) { old & FUTEX_WAITERS != 0 } else { was_pending && old & FUTEX_TID_MASK == 0 };
    if owes_wake && !inherits {
        wake(word, 1, ANY)?;
    }
    Ok(())
}

/// Releases the locks on the running task's list. A fault ends the walk. `word_at` resolves a shared futex.
pub fn release_robust_list(head: Address, tid: Pid, word_at: impl Fn(Address) -> Result<Word>) -> Result<()> {
    let [mut link, offset, pending]: [usize; 3] = head.read()?;
    let release_at = |link: usize, was_pending| {
        release(word_at(Address(link & !INHERITS).plus(offset))?, tid, link & INHERITS != 0, was_pending)
    };
    for _ in 0..ROBUST_LIST_LIMIT {
        if link & !INHERITS == head.0 {
            break;
        }
        let next = Address(link & !INHERITS).read();
        if link & !INHERITS != pending & !INHERITS {
            release_at(link, false)?;
        }
        link = next?;
    }
    if pending & !INHERITS == 0 { Ok(()) } else { release_at(pending, true) }
}
