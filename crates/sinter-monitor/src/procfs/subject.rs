//! The process or thread that a directory of `/proc` describes.

use alloc::ffi::CString;
use alloc::format;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{O_NOFOLLOW, O_PATH, O_WRONLY};
use sinter_machine::HostFd;
use sinter_machine::sys::path::{self, How, Name};

use crate::abi::errno::{EACCES, EINVAL, ENOENT};
use crate::abi::{Address, Pid, Result};
use crate::file::{Descriptors, OpenFile};
use crate::fs::{self, HostFile, View};
use crate::identity::{self, Caller};
use crate::process::{self, Member, Process};
use crate::sched::{self, Thread};
use crate::space::Residence;

#[derive(Clone)]
pub(super) struct Subject {
    /// The top of the proc file system in which it was found.
    pub(super) proc: OpenFile,
    pub(super) process: Arc<Process>,
    /// The thread and its id, for a directory under `task`.
    pub(super) thread: Option<(Pid, Weak<Member>)>,
    /// Whether the reader is in another domain, whose monitor has checked that it may inspect the process.
    pub(super) is_vouched_for: bool,
}

impl Subject {
    pub(super) fn id(&self) -> Pid {
        self.thread.as_ref().map_or(self.process.pid, |(tid, _)| *tid)
    }

    /// The thread whose state stands for the subject's. A zombie has none, even while its other threads run.
    pub(super) fn member(&self) -> Option<Arc<Member>> {
        let other = self.thread.as_ref().filter(|(tid, _)| *tid != self.process.pid);
        other.map_or_else(|| self.process.leader(), |(_, member)| member.upgrade())
    }

    /// Whether it has not been reaped.
    pub(super) fn exists(&self) -> bool {
        match &self.thread {
            Some((tid, _)) if *tid != self.process.pid => self.process.pid_namespace.member(*tid).is_ok(),
            _ => self.process.pid_namespace.process(self.id()).is_ok_and(|found| Arc::ptr_eq(&found, &self.process)),
        }
    }

    pub(super) fn check_inspection(&self, caller: &Caller) -> Result<()> {
        let Ok(reader) = process::member_of(caller) else {
            return if self.is_vouched_for { Ok(()) } else { Err(EACCES) };
        };
        let member = self.member().or_else(|| self.process.first_member());
        if member.is_none_or(|member| reader.may_inspect(&member)) { Ok(()) } else { Err(EACCES) }
    }

    pub(super) fn files(&self) -> Result<Arc<Descriptors>> {
        self.member().and_then(|member| member.resources().files.upgrade()).ok_or(ENOENT)
    }

    pub(super) fn view(&self) -> Result<Arc<View>> {
        self.member().as_deref().map_or(Err(ENOENT), view_of)
    }

    fn on_standin<T>(&self, caller: &Caller, name: &[u8], call: impl FnOnce(Name) -> Result<T>) -> Result<T> {
        let path = CString::new([format!("{}/", self.process.pid).as_bytes(), name].concat()).map_err(|_| EINVAL)?;
        fs::as_caller(caller, None, || call((fs::host_directory(&self.proc)?, &path)))
    }

    /// An entry of its stand-in's directory. The stand-in has its namespaces, cgroup, session and terminal.
    pub(super) fn standin_entry(&self, caller: &Caller, name: &[u8]) -> Result<OpenFile> {
        let how = How { flags: (O_PATH | O_NOFOLLOW).into(), ..How::default() };
        self.on_standin(caller, name, |name| path::open(name, how))
            .map(|file| fs::describe(HostFile::new(file), O_PATH))
    }

    /// Opens a file of its stand-in's for writing, with the pod's own rights.
    pub(super) fn open_standin_file(&self, name: &str) -> Result<HostFd> {
        let path = CString::new(format!("{}/{name}", self.process.pid)).map_err(|_| EINVAL)?;
        let (proc, how) = (fs::host_directory(&self.proc)?, How { flags: O_WRONLY.into(), ..How::default() });
        sched::host_call(|| identity::assume_pod().and_then(|()| path::open((proc, &path), how)))
    }

    /// What a file of its stand-in's holds.
    pub(super) fn standin_text(&self, caller: &Caller, name: &str) -> Result<Vec<u8>> {
        self.on_standin(caller, name.as_bytes(), fs::read_all)
    }

    /// A range of its memory, or nothing if that has gone.
    pub(super) fn memory(&self, caller: &Caller, range: Range<usize>) -> Vec<u8> {
        let read = || Address(range.start).read_bytes(range.len());
        self.member().and_then(|member| visit(&member, caller, read).ok()).unwrap_or_default()
    }
}

/// A caller for the monitor's own `thread`, which has the rights of `member` and is no task.
pub fn stranger(thread: &Arc<Thread>, member: &Member) -> Caller {
    let (signals, credentials, limits) = (member.signals.clone(), member.credentials(), member.process.limits.clone());
    Caller { thread: thread.clone(), signals, credentials, limits, pid: 0, tid: 0 }
}

/// Runs `look` in a thread's space, where guest copies reach its memory.
pub fn visit<T>(member: &Member, caller: &Caller, look: impl FnOnce() -> Result<T>) -> Result<T> {
    // A caller that reads for another domain is no task.
    let (theirs, own) = (member.resources(), process::member_of(caller).ok().map(|own| own.resources().memory));
    if own.as_ref().is_some_and(|own| Arc::ptr_eq(&theirs.memory, own)) {
        return look();
    }
    Residence::visit(&theirs.residence, &caller.thread, own.as_deref(), look)
}

pub(super) fn view_of(member: &Member) -> Result<Arc<View>> {
    member.resources().directories.upgrade().map(|directories| directories.view()).ok_or(ENOENT)
}
