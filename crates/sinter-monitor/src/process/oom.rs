//! A process's `oom_score_adj`: proc_pid_oom_score_adj(5).

use alloc::sync::Arc;

use super::{Epoch, Process, Task};
use crate::abi::Result;
use crate::space::{self, Tenancy};

pub(super) struct Oom {
    adjustment: i32,
    floor: i32,
    /// The value with which its program, or its ancestor's, was started from outside.
    first: i32,
    /// Whether it has yet to leave its neighbours, after raising its value.
    must_leave: bool,
    /// Absent until it has memory, and after it has ended.
    tenancy: Option<Tenancy>,
}

impl Oom {
    /// That of a new process.
    pub(super) fn inherited(parent: Option<&Process>) -> Self {
        match parent {
            Some(parent) => Self { tenancy: None, must_leave: false, ..*parent.oom.lock() },
            None => Self::starting_at(space::pod_oom_adjustment()),
        }
    }

    fn starting_at(adjustment: i32) -> Self {
        Self { adjustment, floor: adjustment.min(0), first: adjustment, must_leave: false, tenancy: None }
    }
}

impl Process {
    /// Gives a program that has yet to be loaded the value with which it was started.
    pub(super) fn start_oom_at(&self, adjustment: i32) {
        *self.oom.lock() = Oom::starting_at(adjustment);
    }

    /// Changes its `oom_score_adj` together with that of all its kin, so that it has no reason to leave them.
    pub(super) fn set_oom_adjustment_of_family(&self, adjustment: i32) -> Result<()> {
        let mut oom = self.oom.lock();
        (oom.first, oom.floor) = (adjustment, oom.floor.min(adjustment));
        drop(oom);
        self.set_oom_adjustment(adjustment, false)
    }

    /// Its `oom_score_adj`.
    pub fn oom_adjustment(&self) -> i32 {
        self.oom.lock().adjustment
    }

    /// The lowest `oom_score_adj` that it can be given without `CAP_SYS_RESOURCE`.
    pub fn oom_floor(&self) -> i32 {
        self.oom.lock().floor
    }

    /// Changes its `oom_score_adj`, and with `is_floor` that lowest value too. Nobody's right to is checked.
    pub fn set_oom_adjustment(&self, adjustment: i32, is_floor: bool) -> Result<()> {
        let mut oom = self.oom.lock();
        if let Some(tenancy) = &oom.tenancy {
            tenancy.adjust(Some(adjustment)).inspect_err(|_| _ = tenancy.adjust(Some(oom.adjustment)))?;
        }
        (oom.adjustment, oom.must_leave) = (adjustment, adjustment > oom.first);
        if oom.must_leave {
            Epoch::end();
        }
        if is_floor {
            oom.floor = adjustment;
        }
        Ok(())
    }

    /// Whether it has asked to be killed before its kin. It then needs a space of its own.
    pub fn is_oom_volunteer(&self) -> bool {
        let oom = self.oom.lock();
        oom.adjustment > oom.first
    }

    /// What [`Process::import_oom`] takes.
    pub(super) fn export_oom(&self) -> [i32; 3] {
        let oom = self.oom.lock();
        [oom.adjustment, oom.floor, oom.first]
    }

    /// Gives a process that has no memory yet what it had in another domain.
    pub(super) fn import_oom(&self, [adjustment, floor, first]: [i32; 3]) {
        *self.oom.lock() = Oom { floor, first, ..Oom::starting_at(adjustment) };
    }

    /// Stops counting it in its space.
    pub(super) fn end_tenancy(&self) {
        self.oom.lock().tenancy = None;
    }
}

impl Task {
    /// Moves its process to a space of its own, if it has just asked to be killed before its kin.
    pub(super) fn leave_neighbours_if_oom_volunteer(&self) {
        // The child of a `vfork` is in its parent's memory, and gets a space at its exec.
        if self.vfork.is_none()
            && core::mem::take(&mut self.process.oom.lock().must_leave)
            && self.residence.as_ref().is_some_and(|residence| residence.can_leave_neighbours())
        {
            // This fails only while another task moves the process.
            let _ = self.move_apart(crate::space::Apart::Large);
        }
    }

    /// Counts its process in the space where the task is now.
    pub(super) fn renew_tenancy(&self) {
        let Some(space) = self.residence.as_ref().map(|residence| residence.space()) else { return };
        let mut oom = self.process.oom.lock();
        if oom.tenancy.as_ref().is_none_or(|tenancy| !Arc::ptr_eq(tenancy.space(), &space)) {
            oom.tenancy = Some(Tenancy::new(space, oom.adjustment));
        }
    }
}
