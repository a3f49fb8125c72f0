//! Starting a program whose parent is outside the pod.

use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::AT_FDCWD;
use sinter_control::spawn::Spawn;
use sinter_control::standin::Request;
use sinter_machine::HostFd;

use super::deliver::{Interrupted, deliver};
use super::run::run;
use crate::abi::errno::{EBUSY, EINVAL};
use crate::abi::{Errno, Fd, Result};
use crate::file::Descriptors;
use crate::fs::Directories;
use crate::host::StandIn;
use crate::identity::{Credentials, Limits};
use crate::net;
use crate::process::domain::{Arrival, Hooks};
use crate::process::{self, Container, Lineage, Origin, PidNamespace, Task, enclosure};
use crate::sched::{Quota, Thread};
use crate::signal::{ProcessSignals, SigSet};
use crate::syscall;

/// The wait status of a program that could not be started. Its stand-in has been told why, and chooses its own.
const NOT_STARTED: i32 = 126 << 8;

fn refuse(standin: &StandIn, errno: Errno) {
    standin.tell(Request::SpawnFailed { errno: errno.number(), cause: errno.take_reason().unwrap_or_default() });
}

/// Starts a program, and tells its stand-in the outcome. `root`, `cwd`, `inherited` and `cgroup` came beside the request.
pub fn spawn(
    request: Spawn,
    (root, cwd, inherited): (HostFd, HostFd, Vec<HostFd>),
    cgroup: Option<HostFd>,
    standin: Arc<StandIn>,
) {
    if let Err(errno) = start(request, root, cwd, inherited, cgroup, standin.clone()) {
        refuse(&standin, errno);
    }
}

/// Takes up a process that has moved here from another domain. `number` is this one's.
pub fn take_up(arrival: Arrival, thread: &Arc<Thread>, number: u32) -> Result<()> {
    let resume = |task: &mut Task, interrupted: Option<Errno>| {
        if deliver(task, interrupted.map(|errno| Interrupted { errno })) {
            run(task);
        }
    };
    arrival.complete(
        thread,
        number,
        Hooks {
            main: run,
            resume,
            find: crate::procfs::find_again,
            unpack: syscall::uring::unpack,
            restore_owner: syscall::restore_owner,
        },
    )
}

fn start(
    request: Spawn,
    root: HostFd,
    cwd: HostFd,
    inherited: Vec<HostFd>,
    cgroup: Option<HostFd>,
    standin: Arc<StandIn>,
) -> Result<()> {
    let Spawn { label, ids, file, argv, env, umask, credentials, limits, class, fuse, container, .. } = request;
    let new_privileges = container.as_ref().map(|it| it.new_privileges).or_else(enclosure::allows_new_privileges);
    let container = container.map(|container| Container::find(&container.id)).transpose()?;
    if let Some(container) = &container {
        container.admit(ids.pid);
        net::tcp::follow_redirects();
    } else if enclosure::allows_new_privileges().is_some() {
        // The engine may have changed the firewall.
        net::tcp::forget_verdicts();
    }
    let has_way_out = container.is_none() && process::domain::has_way_out();
    let namespaces = container.as_ref().map(|container| container.namespaces.clone()).unwrap_or_default();
    let origin = Origin {
        ids,
        pid_namespace: container
            .as_ref()
            .map_or_else(PidNamespace::of_pod, |container| container.pid_namespace.clone()),
        standin,
        lineage: Arc::new(Lineage { label, class, quota: request.cpu_percent.map(Quota::new), fuse, container }),
        signals: ProcessSignals::new(SigSet(request.ignored_signals)),
        limits: Limits::new(limits),
    };
    if origin.pid_namespace.process_or_proxy(ids.pid).is_ok_and(|it| it.pid == ids.pid && !it.has_ended()) {
        return Err(EBUSY.because("the caller is in that pod already, so run the program directly"));
    }
    let adopt =
        |(fd, host)| Ok((Fd(fd), process::domain::import_event_file(net::adopt(host)?, &origin.pid_namespace)?));
    let files =
        Descriptors::inherit(request.inherited.into_iter().zip(inherited).map(adopt).collect::<Result<Vec<_>>>()?);
    let file = CString::new(file).map_err(|_| EINVAL)?;
    let first = move |task: &mut Task| {
        let strings = || Ok((argv.into_iter().collect(), env.into_iter().collect()));
        let sealed =
            (!has_way_out).then(|| task.process.standin.call(&task.caller.thread, Request::Seal, &[])).transpose();
        let sealed = sealed.map_err(|errno| errno.because("cannot install the stand-in's seccomp filter"));
        let executed = sealed.and_then(|_| syscall::execute(task, (Fd(AT_FDCWD), &file, 0), strings));
        // Later spaces are forked from this one, and so are in its cgroup.
        match executed.and_then(|()| cgroup.map_or(Ok(()), |cgroup| process::join_cgroup(&cgroup))) {
            Ok(()) => {
                task.process.standin.tell(Request::Started);
                task.settle_in_domain();
            }
            Err(errno) => {
                refuse(&task.process.standin, errno);
                task.process.signals.end(NOT_STARTED);
            }
        }
    };
    let mut credentials = Credentials::new(credentials, namespaces, new_privileges == Some(true));
    credentials.gains_on_linux = has_way_out && !request.bars_privileges;
    let resources = (credentials, files, Directories::new(root, cwd, umask));
    process::start_root(origin, resources, SigSet(request.blocked_signals), first, run)
}
