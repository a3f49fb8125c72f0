//! `ETXTBSY`: a program's file is either written or run.
//!
//! The monitor maps a program as it would a library, so the kernel knows nothing of this.

use alloc::sync::Arc;

use linux_raw_sys::general::S_IFREG;
use sinter_control::pod::Question;

use super::{Process, Task, all, domain};
use crate::abi::errno::ETXTBSY;
use crate::abi::{Pid, Result, Stat};
use crate::file::Description;
use crate::fs::{self, Executable, HostFile};
use crate::sched;

/// How long a writer that is no guest's descriptor has to go away, and how often that is looked at. It may be a mapping of a
/// process that has ended, or a copy of the host's descriptor in a monitor that is just starting.
const PATIENCE_NS: u64 = 1_000_000_000;
const LOOK_NS: u64 = 1_000_000;

/// A device and an inode.
type Inode = (u64, u64);

fn is_file(open: &Description, inode: Inode) -> bool {
    open.downcast().map(HostFile::inode) == Some(Ok(inode))
}

/// A process of this domain that runs the program in a file.
pub fn runner_of(inode: Inode) -> Option<Pid> {
    let runs_it = |process: &Arc<Process>| {
        let file = process.first_member().and_then(|_| process.image.lock().file.clone());
        file.is_some_and(|file| is_file(&file, inode))
    };
    all().into_iter().find(runs_it).map(|process| process.pid)
}

/// Whether a process of this domain has a descriptor that can write to a file.
fn is_written_here(inode: Inode) -> bool {
    let tables = all().into_iter().filter_map(|process| process.first_member()?.resources().files.upgrade());
    tables.flat_map(|table| table.list()).any(|(_, open)| open.is_writable() && is_file(&open, inode))
}

impl Task {
    /// Whether a guest of the pod is running the program in the file with this `stat`, which therefore must not be written.
    pub fn is_running(&self, stat: &Stat) -> bool {
        let Stat { device, inode, .. } = *stat;
        let is_elsewhere = || !domain::ask(&self.caller.thread, Question::Runner { device, inode }).pids.is_empty();
        fs::type_of(stat) == S_IFREG
            && stat.mode & 0o111 != 0
            && (runner_of((device, inode)).is_some() || is_elsewhere())
    }

    /// Fails if a file that is about to be run is open for writing.
    pub fn check_unwritten(&self, file: &Executable) -> Result<()> {
        let (thread, mut deadline) = (&self.caller.thread, None);
        while file.has_writer() {
            let is_guests =
                deadline.is_none() && fs::stat(&file.file).is_ok_and(|it| is_written_here((it.device, it.inode)));
            if is_guests || sched::now() > *deadline.get_or_insert(sched::now() + PATIENCE_NS) || thread.is_killed() {
                return Err(ETXTBSY.because("the file is open for writing"));
            }
            sched::park(thread, Some(sched::now() + LOOK_NS));
        }
        Ok(())
    }
}
