//! Replacing a process's program.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::RLIMIT_STACK;
use sinter_machine::context::Snapshot;

use super::{Service, Task};
use crate::abi::errno::{EOWNERDEAD, ERESTARTNOINTR};
use crate::abi::{Events, Result};
use crate::identity::{Credentials, Limit};
use crate::loader::Program;
use crate::signal::Signal;
use crate::signal::frame::Frames;
use crate::space::Residence;
use crate::wait::Until;

/// The largest limit on its stack that a privileged program inherits.
const SECURE_STACK_BYTES: u64 = 8 << 20;

impl Task {
    /// Makes the task the only thread of its process, and runs `program` in it under `name`. Whatever fails here ends
    /// the process, as it does in Linux after the point of no return.
    pub fn exec(&mut self, program: Program, name: &[u8]) -> Result<()> {
        let credentials = self.credentials_after_exec(program.file(), name)?;
        self.become_only_thread()?;
        let signal = |task: &Self| if task.memory.is_lost() { Signal::SIGKILL } else { Signal::SIGSEGV };
        self.replace_image(program, name, credentials).inspect_err(|_| self.process.signals.end(signal(self).number()))
    }

    pub(super) fn become_only_thread(&mut self) -> Result<()> {
        if !self.caller.signals.kill_others() {
            return Err(ERESTARTNOINTR);
        }
        let process = &self.process;
        let alone = || (process.members.lock().len() == 1).then_some(());
        process.changes.wait(&self.caller.thread, Events::IN, Until::Killed, alone)?;
        if self.caller.tid != process.pid {
            let mut tree = process.pid_namespace.tree.lock();
            tree.threads.remove(&self.caller.tid);
            tree.threads.insert(process.pid, self.member.clone());
            self.member.tid.store(process.pid, Relaxed);
        }
        Ok(())
    }

    fn replace_image(
        &mut self,
        program: Program,
        name: &[u8],
        (credentials, is_secure): (Credentials, bool),
    ) -> Result<()> {
        self.leave_memory();
        self.settle_peak();
        self.member.has_left_locks.store(false, Relaxed);
        self.caller.tid = self.process.pid;
        self.set_credentials(credentials);
        if is_secure {
            self.process.dumpable.store(false, Relaxed);
            self.process.parent_death_signal.store(0, Relaxed);
            self.process.scatters.store(true, Relaxed);
            // Whoever shares them could otherwise move the program's directory under it.
            self.directories = Arc::new(self.directories.duplicate());
            if let Some(stack) = self.caller.limits.get(RLIMIT_STACK) {
                self.caller.limits.set(RLIMIT_STACK, Limit { soft: stack.soft.min(SECURE_STACK_BYTES), ..stack });
            }
        }
        self.process.has_called_exec.store(true, Relaxed);
        self.process.tell_parent_of_exec();
        self.note_exec_in_domain();
        self.process.signals.forget_handlers();
        self.process.delete_timers();
        self.process.aio.destroy_all(&self.caller.thread);
        (self.frames, self.service) = (Frames::default(), Service::default());
        self.unshare_files()?;
        self.files.close_where(|_, close_on_exec| close_on_exec);

        let refuses_huge_pages = self.memory.refuses_huge_pages();
        let (old, fuse) = (self.residence.take(), self.process.lineage.fuse && !self.process.is_oom_volunteer());
        let was_home = old.as_ref().is_some_and(|old| old.space().is_home());
        // The worker that it leaves may end with its space, and its counts with it.
        self.caller.thread.collect_usage();
        let residence = Residence::relocate(old, &self.caller.thread, program.fixed_addresses(), fuse)?;
        // A kill of its old space must not miss it.
        if self.memory.is_lost() {
            return Err(EOWNERDEAD);
        }
        residence.memory().refuse_huge_pages(refuses_huge_pages)?;
        self.memory = residence.memory().clone();
        self.residence = Some(Arc::new(residence));
        self.publish();
        // Later spaces are forked from this one, and so are in its cgroups.
        if let Some(container) = self.process.container().filter(|_| was_home && !self.process.lineage.fuse) {
            container.claim_space()?;
        }
        self.member.set_name(name);
        self.process.dumpable.store(!is_secure, Relaxed);

        let image = program.load(
            &self.memory,
            (&self.caller.credentials, is_secure),
            self.caller.limits.soft(RLIMIT_STACK),
            self.process.scatters.load(Relaxed),
            // A program can keep a GS base only on plain Linux.
            self.can_leave(),
        )?;
        self.memory.check_loaded(&self.caller.limits)?;
        self.context = Snapshot::new(image.entry, image.stack_pointer).into();
        *self.process.image.lock() = Arc::new(image);
        self.vfork = None;
        self.move_if_outgrown(self.memory.committed_bytes())
    }
}
