//! A task's futexes: how its addresses become keys, and what it leaves behind.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::sys::process::group_of;

use super::Task;
use crate::abi::{Address, Pid, Result};
use crate::futex::{self, Key, Owner, Word};

impl Task {
    /// The futex at an address, with or without `FUTEX_PRIVATE_FLAG`.
    #[inline(always)]
    pub fn futex_word(&self, address: Address, is_private: bool) -> Result<Word> {
        Word::check_address(address)?;
        let shared = if is_private { None } else { self.memory.shared_object(address)? };
        if !is_private && shared.is_none() {
            // Linux needs the page to tell whether it is shared.
            address.read::<u32>()?;
        }
        let key = match shared {
            Some((object, offset)) => Key::shared(object, offset),
            None => Key::private(self.memory.id(), address, is_private),
        };
        Ok(Word { key, address, is_on_host: shared.is_some_and(|(object, _)| object.is_exported()) })
    }

    /// Whom the id in a lock's word names.
    pub fn lock_owner(&self, tid: Pid) -> Owner {
        let pid_namespace = &self.process.pid_namespace;
        match pid_namespace.member(tid) {
            Ok(member) if !member.has_left_locks.load(SeqCst) => Owner::Task,
            Err(_) if pid_namespace.process(tid).is_err() && !pid_namespace.is_nested && group_of(tid).is_ok() => {
                Owner::Outside
            }
            Err(_) if super::domain::is_split() && pid_namespace.tree.lock().is_other_domains(tid) => Owner::Outside,
            _ => Owner::Gone,
        }
    }

    /// What a task does to its memory before it gives it up, at exit or exec. Nobody is left to tell of a fault.
    pub(super) fn leave_memory(&mut self) {
        // A thread that goes on in another domain keeps its locks.
        if self.process.is_away() {
            return self.member.has_left_locks.store(true, SeqCst);
        }
        let (word_at, tid) = (|address| self.futex_word(address, false), self.caller.tid);
        if let Some(head) = Address(self.member.robust_list.swap(0, Relaxed)).non_null() {
            let _ = futex::release_robust_list(head, tid, word_at);
        }
        self.member.has_left_locks.store(true, SeqCst);
        futex::abandon(tid);
        if let Some(address) = self.clear_tid.non_null() {
            let _ =
                address.write(&0u32).and_then(|()| word_at(address)).and_then(|word| futex::wake(word, 1, futex::ANY));
        }
        self.clear_tid = Address(0);
    }
}
