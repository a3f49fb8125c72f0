//! Starting a program whose parent is outside the pod.

use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::AT_FDCWD;
use sinter_control::spawn::Spawn;
use sinter_control::standin::Request;
use sinter_machine::HostFd;

use super::run::{run, run_contained};
use crate::abi::errno::EINVAL;
use crate::abi::{Errno, Fd, Result};
use crate::file::Descriptors;
use crate::fs::Directories;
use crate::host::StandIn;
use crate::identity::{Credentials, Limits};
use crate::net;
use crate::process::{self, Container, Lineage, Origin, Realm, Task};
use crate::sched::Share;
use crate::signal::{ProcessSignals, SigSet};
use crate::syscall;

/// The wait status of a program that could not be started. Its stand-in has been told why, and chooses its own.
const NOT_STARTED: i32 = 126 << 8;

fn refuse(standin: &StandIn, errno: Errno) {
    standin.tell(Request::SpawnFailed { errno: errno.number(), cause: errno.take_reason().unwrap_or_default() });
}

/// Starts a program, and tells its stand-in the outcome. `root`, `cwd` and `inherited` came beside the request.
pub fn spawn(request: Spawn, (root, cwd, inherited): (HostFd, HostFd, Vec<HostFd>), standin: Arc<StandIn>) {
    if let Err(errno) = start(request, root, cwd, inherited, standin.clone()) {
        refuse(&standin, errno);
    }
}

fn start(request: Spawn, root: HostFd, cwd: HostFd, inherited: Vec<HostFd>, standin: Arc<StandIn>) -> Result<()> {
    let Spawn { label, ids, file, argv, env, umask, credentials, limits, class, fuse, container, .. } = request;
    let files = request.inherited.into_iter().map(Fd).zip(inherited).map(|(fd, host)| Ok((fd, net::adopt(host)?)));
    let files = Descriptors::inherit(files.collect::<Result<Vec<_>>>()?);
    let new_privileges = container.as_ref().is_some_and(|container| container.new_privileges);
    let container = container.map(|container| Container::find(&container.id)).transpose()?;
    if let Some(container) = &container {
        container.admit(ids.pid);
        net::tcp::check_all_for_redirects();
    }
    let namespaces = container.as_ref().map(|container| container.namespaces.clone()).unwrap_or_default();
    let main = if container.is_some() { run_contained } else { run };
    let origin = Origin {
        ids,
        realm: container.as_ref().map_or_else(Realm::of_pod, |container| container.realm.clone()),
        standin,
        lineage: Arc::new(Lineage { label, class, share: request.cpu_percent.map(Share::new), fuse, container }),
        signals: ProcessSignals::new(SigSet(request.ignored_signals)),
        limits: Limits::new(limits),
    };
    let file = CString::new(file).map_err(|_| EINVAL)?;
    let first = move |task: &mut Task| {
        let strings = || Ok((argv.into_iter().collect(), env.into_iter().collect()));
        match syscall::execute(task, (Fd(AT_FDCWD), &file, 0), strings) {
            Ok(()) => task.process.standin.tell(Request::Started),
            Err(errno) => {
                refuse(&task.process.standin, errno);
                task.process.signals.end(NOT_STARTED);
            }
        }
    };
    let resources =
        (Credentials::new(credentials, namespaces, new_privileges), files, Directories::new(root, cwd, umask));
    process::start_root(origin, resources, SigSet(request.blocked_signals), first, main)
}
