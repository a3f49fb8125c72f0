//! A task's futexes: how its addresses become keys, and what it leaves behind.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Task;
use crate::abi::{Address, Pid, Result};
use crate::futex::{self, Key, Word};

impl Task {
    /// The futex at an address, with or without `FUTEX_PRIVATE_FLAG`.
    #[inline(always)]
    pub fn futex_word(&self, address: Address, is_private: bool) -> Result<Word> {
        Word::check_address(address)?;
        let shared = if is_private { None } else { self.memory.shared_object(address)? };
        let key = match shared {
            Some((object, offset)) => Key::shared(object, offset),
            None => Key::private(self.memory.id(), address, is_private),
        };
        Ok(Word { key, address })
    }

    /// Whether a task with this id could still release a lock.
    pub fn can_own_locks(&self, tid: Pid) -> bool {
        self.process.realm.member(tid).is_ok_and(|member| !member.has_left_locks.load(SeqCst))
    }

    /// What a task does to its memory before it gives it up, at exit or exec. Nobody is left to tell of a fault.
    pub(super) fn leave_memory(&mut self) {
        let (word_at, tid) = (|address| self.futex_word(address, false), self.caller.tid);
        if let Some(head) = Address(self.member.robust_list.swap(0, Relaxed)).non_null() {
            let _ = futex::release_robust_list(head, tid, word_at);
        }
        self.member.has_left_locks.store(true, SeqCst);
        futex::abandon(tid);
        if let Some(address) = self.clear_tid.non_null() {
            let _ =
                address.write(&0u32).and_then(|()| word_at(address)).map(|word| futex::wake(word.key, 1, futex::ANY));
        }
        self.clear_tid = Address(0);
    }
}
