//! A task as it sees itself.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::standin::Request;
use sinter_machine::context::Context;
use sinter_machine::descriptor_cache::Cache;

use super::clone::Vfork;
use super::{Member, Process, Resources, Service};
use crate::abi::errno::{EINTR, ERESTARTNOHAND, ERESTARTSYS};
use crate::abi::{Address, Fd, Result};
use crate::aio::Inbox;
use crate::file::{Description, Descriptors, FileUse};
use crate::fs::Directories;
use crate::futex::Waiter;
use crate::identity::{Caller, Credentials, Ids};
use crate::memory::{Memory, TrapHistory};
use crate::sched;
use crate::signal::SigSet;
use crate::signal::frame::Frames;
use crate::space::Residence;

/// A guest thread. Its fiber owns it.
pub struct Task {
    /// Its registers.
    pub context: Context,
    /// What lower layers know of it.
    pub caller: Caller,
    /// Its descriptors. [Publish](Task::publish) a change of table.
    pub files: Arc<Descriptors>,
    /// Those of their files that it keeps using.
    pub file_cache: Cache<Description>,
    /// Its root, working directory and umask. Publish a change likewise.
    pub directories: Arc<Directories>,
    /// Its memory.
    pub memory: Arc<Memory>,
    /// Its process.
    pub process: Arc<Process>,
    /// How others see it.
    pub member: Arc<Member>,
    /// Its alternate stack and last fault.
    pub frames: Frames,
    /// The instruction of that fault.
    pub fault_site: Option<usize>,
    /// What it knows of changes to its code.
    pub traps: TrapHistory,
    /// The mask to put back once the signal that ended the present call has been dealt with.
    pub saved_mask: Option<SigSet>,
    /// The deadline of the present call, kept if the call restarts with no handler run.
    pub resumed_deadline: Option<u64>,
    /// The word that is cleared, and woken, when it ends.
    pub clear_tid: Address,
    /// Its part in futex waits.
    pub waiter: Arc<Waiter>,
    /// How far it has caught up with changes to its process.
    pub epoch: super::Epoch,
    /// How far it has got with being a server.
    pub service: Service,
    /// How it hears of its requests, once it has used an io_uring.
    pub inbox: Option<Arc<Inbox>>,
    /// Its own wait status, if it has called `exit`.
    pub exit_status: i32,
    /// Absent only in the middle of exec.
    pub(super) residence: Option<Arc<Residence>>,
    /// The parent that waits for it to call exec or to end.
    pub(super) vfork: Option<Vfork>,
    /// What runs it, and the tasks that it makes.
    pub(super) main: fn(&mut Task),
}

impl Resources {
    pub(super) fn new(
        credentials: &Arc<Credentials>,
        files: &Arc<Descriptors>,
        directories: &Arc<Directories>,
        residence: &Arc<Residence>,
    ) -> Self {
        Self {
            credentials: credentials.clone(),
            files: Arc::downgrade(files),
            directories: Arc::downgrade(directories),
            memory: residence.memory().clone(),
            space: residence.space(),
            apart: residence.apart(),
            residence: Arc::downgrade(residence),
        }
    }
}

impl Task {
    /// The file of a descriptor that was not opened with `O_PATH`, for the length of a call.
    #[inline(always)]
    pub fn file(&self, fd: Fd) -> Result<FileUse<'_>> {
        self.files.borrow(&self.file_cache, fd)
    }

    /// Lets others see a change of credentials, descriptor table, directories or memory.
    pub fn publish(&self) {
        if let Some(residence) = &self.residence {
            let resources = Resources::new(&self.caller.credentials, &self.files, &self.directories, residence);
            let _old = core::mem::replace(&mut *self.member.resources.lock(), resources);
            self.renew_tenancy();
        }
    }

    /// Replaces the task's credentials. Its stand-in follows the ids of the process's oldest thread.
    pub fn set_credentials(&mut self, new: Credentials) {
        let old = core::mem::replace(&mut self.caller.credentials, Arc::new(new));
        self.publish();
        let Credentials { user, group, capabilities, .. } = *self.caller.credentials;
        let acting = |user: Ids, group: Ids| [user.effective, user.filesystem, group.effective, group.filesystem];
        if acting(user, group) != acting(old.user, old.group) {
            self.process.dumpable.store(false, Relaxed);
            self.process.parent_death_signal.store(0, Relaxed);
        }
        let shows = (user, group, capabilities.effective) != (old.user, old.group, old.capabilities.effective);
        if shows && self.process.first_member().is_some_and(|first| Arc::ptr_eq(&first, &self.member)) {
            let (uids, gids) = (user.all(), group.all());
            self.process.standin.tell(Request::SetCredentials { uids, gids, capabilities: capabilities.effective });
        }
    }

    /// Fits the first stack to `RLIMIT_STACK`. The child of a `vfork` leaves its parent's stack alone.
    pub fn fit_stack(&self) {
        if self.vfork.is_none() {
            self.memory.note_stack_use(self.context.rsp as usize);
            self.memory.fit_stack(self.caller.limits.soft(linux_raw_sys::general::RLIMIT_STACK));
        }
    }

    /// Gives the task a descriptor table of its own, if it shares one.
    pub fn unshare_files(&mut self) -> Result<()> {
        if Arc::strong_count(&self.files) > 1 {
            self.files = Arc::new(self.files.duplicate()?);
            self.publish();
        }
        Ok(())
    }

    /// Makes a call with another signal mask, as `ppoll` does. A signal that ends the call is handled under that mask.
    #[inline]
    pub fn with_signal_mask<T>(
        &mut self,
        mask: Option<SigSet>,
        call: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(mask) = mask else { return call(self) };
        let old = self.caller.signals.blocked();
        self.caller.signals.set_blocked(mask);
        let result = call(self);
        match result {
            Err(EINTR | ERESTARTSYS | ERESTARTNOHAND) => self.saved_mask = Some(old),
            _ => self.caller.signals.set_blocked(old),
        }
        result
    }

    /// The deadline for a relative timeout. A call that restarts after a stop gets the one it had before.
    pub fn restartable_deadline(&mut self, timeout_ns: u64) -> u64 {
        *self.resumed_deadline.get_or_insert_with(|| sched::soon().saturating_add(timeout_ns))
    }
}
