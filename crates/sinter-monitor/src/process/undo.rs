//! What a process owes to System V semaphores when it ends: `SEM_UNDO`.
//!
//! The host keeps the sum for the whole pod, and settles that if the pod is killed. When a process ends, the monitor
//! undoes its operations with `SEM_UNDO` too, which takes them out of that sum.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use sinter_machine::Lock;
use sinter_machine::sys::ipc::{self, Operation};

use super::Process;
use crate::abi::Result;
use crate::abi::errno::EAGAIN;
use crate::identity;

/// In a System V call's flags: fail where it would wait.
pub const IPC_NOWAIT: u32 = 0o4000;

/// In an operation's flags: undo it when the process ends.
pub const SEM_UNDO: i16 = 0x1000;
const GET_VALUE: u32 = 12;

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

    pub(super) fn has_adjustments(&self) -> bool {
        let own = (self.address(), i32::MIN, i16::MIN)..=(self.address(), i32::MAX, i16::MAX);
        ADJUSTMENTS.lock().range(own).next().is_some()
    }

    fn take_adjustments(&self) -> Vec<(i32, i16, i16)> {
        let own = (self.address(), i32::MIN, i16::MIN)..=(self.address(), i32::MAX, i16::MAX);
        ADJUSTMENTS
            .lock()
            .extract_if(own, |_, _| true)
            .map(|((_, set, number), change)| (set, number, change))
            .collect()
    }

    /// Takes its adjustments out of the host's sum for this monitor, and returns them.
    pub(super) fn export_adjustments(&self) -> Vec<(i32, i16, i16)> {
        let mut owed = self.take_adjustments();
        owed.retain(|&(set, number, change)| shift_sum(set, number, change.saturating_neg()).is_ok());
        owed
    }

    /// The reverse. One for a set that the process may no longer alter is lost.
    pub(super) fn import_adjustments(&self, owed: Vec<(i32, i16, i16)>) {
        for (set, number, change) in owed {
            if shift_sum(set, number, change).is_ok() {
                ADJUSTMENTS.lock().insert((self.address(), set, number), change);
            }
        }
    }

    pub(super) fn settle_semaphores(&self) {
        for (set, number, change) in self.take_adjustments() {
            // A failure means that the set has gone.
            let _ = identity::assume_pod().and_then(|()| settle(set, number, change));
        }
    }
}

/// Makes the host add `more` to a semaphore if the monitor is killed, and leaves its value as it is.
fn shift_sum(set: i32, number: i16, more: i16) -> Result<()> {
    let (plain, counted) = (IPC_NOWAIT as i16, IPC_NOWAIT as i16 | SEM_UNDO);
    let mut operations = [[number, more, plain], [number, more.saturating_neg(), counted]];
    // The value must rise first.
    operations.sort_unstable_by_key(|[_, change, _]| *change < 0);
    identity::assume_pod().and_then(|()| ipc::operate(set, &operations, None)).map(drop)
}

/// Changes a semaphore and the host's sum by `change`. As in Linux, the value stops at zero.
fn settle(set: i32, number: i16, change: i16) -> Result<()> {
    let (plain, counted) = (IPC_NOWAIT as i16, IPC_NOWAIT as i16 | SEM_UNDO);
    let mut missing = 0;
    loop {
        let operations = [[number, missing, plain], [number, change, counted]];
        match ipc::operate(set, &operations[usize::from(missing == 0)..], None) {
            Err(EAGAIN) => {}
            outcome => return outcome.map(drop),
        }
        let value = ipc::control_semaphores(set, (number as u16).into(), GET_VALUE, 0)? as i16;
        missing = change.saturating_add(value).saturating_neg().max(0);
    }
}
