//! What a process owes to System V semaphores when it ends: `SEM_UNDO`. The host would settle only a whole space's.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use sinter_machine::Lock;
use sinter_machine::sys::ipc::{self, Operation, SET_VALUE};

use super::Process;
use crate::abi::errno::EAGAIN;
use crate::identity;

/// In a System V call's flags: fail where it would wait.
pub const IPC_NOWAIT: u32 = 0o4000;

/// The address of a process, a set, and a semaphore in that.
type Key = (usize, i32, i16);

static ADJUSTMENTS: Lock<BTreeMap<Key, i16>> = Lock::new(BTreeMap::new());

/// Drops every guest's adjustments for a set, or for one semaphore of it.
pub fn forget_adjustments(set: i32, number: Option<i16>) {
    ADJUSTMENTS.lock().retain(|key, _| key.1 != set || number.is_some_and(|number| key.2 != number));
}

impl Process {
    fn address(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// Has an operation that was just made undone when the process ends.
    pub fn undo_at_end(&self, set: i32, [number, change, _]: Operation) {
        let (mut adjustments, key) = (ADJUSTMENTS.lock(), (self.address(), set, number));
        match adjustments.get(&key).unwrap_or(&0).saturating_sub(change) {
            0 => adjustments.remove(&key),
            adjustment => adjustments.insert(key, adjustment),
        };
    }

    pub(super) fn settle_semaphores(&self) {
        let own = (self.address(), i32::MIN, i16::MIN)..=(self.address(), i32::MAX, i16::MAX);
        let owed: Vec<(Key, i16)> = ADJUSTMENTS.lock().extract_if(own, |_, _| true).collect();
        for ((_, set, number), change) in owed {
            // As in Linux, a value stops at zero. Any other failure means that the set has gone.
            let settle = || ipc::operate(set, &[[number, change, IPC_NOWAIT as i16]], None);
            if identity::assume_pod().and_then(|()| settle()) == Err(EAGAIN) {
                let _ = ipc::control_semaphores(set, (number as u16).into(), SET_VALUE, 0);
            }
        }
    }
}
