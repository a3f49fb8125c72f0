//! `sinter dump`.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;

use sinter_machine::HostFd;

use super::domains;
use crate::abi::errno::{EMFILE, EPERM, ESRCH};
use crate::abi::{Errno, Pid, Result};
use crate::process::{PidNamespace, domain};
use crate::sched::Thread;

/// Writes a core of a process of this domain.
pub(super) fn of_own(thread: &Arc<Thread>, pid: Pid, file: Option<HostFd>) -> Result<()> {
    let process = PidNamespace::of_pod().process(pid).ok().filter(|process| !process.has_ended()).ok_or(ESRCH)?;
    if !domain::may_be_watched() {
        return Err(EPERM);
    }
    crate::dump::write_live(&process, thread, &file.ok_or(EMFILE)?)
}

/// The same in whichever domain has the process. The error is for the user.
pub(super) fn of_any(thread: &Arc<Thread>, pid: Pid, file: Option<HostFd>) -> core::result::Result<(), String> {
    let is_own = PidNamespace::of_pod().process(pid).is_ok();
    let outcome = if is_own { of_own(thread, pid, file) } else { domains::dump(thread, pid, file) };
    outcome.map_err(|errno: Errno| match errno {
        ESRCH => "it is no guest of this pod".into(),
        EPERM => "it is not dumpable, and the pod was started without CAP_SYS_PTRACE".into(),
        _ => errno.take_reason().map_or_else(|| format!("{errno:?}"), String::from),
    })
}
