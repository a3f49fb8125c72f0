//! Descriptors that refer to processes.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::Process;
use crate::abi::errno::ESRCH;
use crate::abi::{Events, Pid, Result, Stat};
use crate::file::File;
use crate::fs;
use crate::host::Watched;
use crate::wait::WaitQueue;

/// A descriptor for a process of this domain, or for a child of one.
pub struct PidFile(pub Arc<Process>);

impl File for PidFile {
    fn readiness(&self, _: Events) -> Events {
        match (self.0.has_ended(), self.0.zombie_status()) {
            (false, _) => Events::empty(),
            (true, Some(_)) => Events::READABLE,
            (true, None) => Events::READABLE | Events::HUP,
        }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.0.ended)
    }

    fn stat(&self) -> Result<Stat> {
        Ok(Stat { inode: self.0.started_at, links: 1, mode: 0o700, block_size: 4096, ..Stat::default() })
    }

    fn details(&self) -> String {
        let pid = self.0.unless_reaped().map_or(-1, |process| process.pid);
        format!("Pid:\t{pid}\nNSpid:\t{pid}\n")
    }

    fn link_text(&self) -> Vec<u8> {
        b"anon_inode:[pidfd]".into()
    }
}

/// A descriptor for any other process.
pub struct OutsiderFile {
    /// The process.
    pub pid: Pid,
    /// It can be read once that has ended.
    pub host: Watched,
}

impl File for OutsiderFile {
    fn readiness(&self, wanted: Events) -> Events {
        self.host.readiness(wanted)
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(self.host.queue())
    }

    fn stat(&self) -> Result<Stat> {
        fs::stat(self.host.descriptor())
    }

    fn details(&self) -> String {
        format!("Pid:\t{}\n", self.pid)
    }

    fn link_text(&self) -> Vec<u8> {
        b"anon_inode:[pidfd]".into()
    }
}

impl Process {
    /// Itself, or `ESRCH` once it has been reaped.
    pub fn unless_reaped(self: &Arc<Self>) -> Result<Arc<Self>> {
        if self.has_ended() && self.zombie_status().is_none() { Err(ESRCH) } else { Ok(self.clone()) }
    }
}
