//! Epoll instances, signalfds and pidfds on their way to and from another domain, or a process outside the pod.
//!
//! They travel as the kernel's. What arrives is a host file, which is given its own kind again.

use linux_raw_sys::general::S_IFMT;
use sinter_machine::HostFd;
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::{event, file, process as host};

use crate::abi::Result;
use crate::abi::errno::{EINVAL, ESRCH};
use crate::file::{Description, OpenFile};
use crate::fs::{self, HostFile, Kind};
use crate::host::Watched;
use crate::poll::Epoll;
use crate::process::{OutsiderFile, PidFile, PidNamespace, SignalFd, Task};

/// What stands for the pidfd of a process that has ended.
fn always_readable() -> Result<HostFd> {
    let counter = event::counter(0)?;
    io::write(&counter, &1u64.to_ne_bytes(), At::default()).map(|_| counter)
}

/// The kernel's file for one of those three kinds.
pub fn export_event_file(task: &Task, open: &OpenFile) -> Option<Result<HostFd>> {
    Some(if let Some(epoll) = open.downcast::<Epoll>() {
        epoll.share_for_good((&task.caller, task))
    } else if let Some(signals) = open.downcast::<SignalFd>() {
        signals.share(open.flags())
    } else if let Some(PidFile(process)) = open.downcast() {
        match if process.has_ended() { Err(ESRCH) } else { host::open_pidfd(process.pid) } {
            Err(ESRCH) => always_readable(),
            opened => opened,
        }
    } else {
        file::duplicate(open.downcast::<OutsiderFile>()?.host.descriptor())
    })
}

/// A file that has been inherited or received, as what it is to the processes of `pid_namespace`.
pub fn import_event_file(open: OpenFile, pid_namespace: &PidNamespace) -> Result<OpenFile> {
    let Some(host) = open.downcast::<HostFile>() else { return Ok(open) };
    if host.kind()? != Kind::Other || open.file.stat()?.mode & S_IFMT != 0 {
        return Ok(open);
    }
    let (descriptor, flags) = (host.descriptor().clone(), open.flags());
    Ok(match &open.file.link_text()[..] {
        b"anon_inode:[eventpoll]" => Description::open(Epoll::joined(open, None)?, flags),
        b"anon_inode:[signalfd]" => Description::open(SignalFd::joined(descriptor, Default::default()), flags),
        b"anon_inode:[pidfd]" if !pid_namespace.is_nested => {
            match fs::descriptor_field(&descriptor, "Pid:")?.parse().map_err(|_| EINVAL)? {
                // The process is in a pid namespace that cannot be seen from here.
                0 => open,
                pid => match pid_namespace.process_or_proxy(pid) {
                    Ok(process) => Description::open(PidFile(process), flags),
                    Err(_) => Description::open(OutsiderFile { pid, host: Watched::new(descriptor) }, flags),
                },
            }
        }
        _ => open,
    })
}
