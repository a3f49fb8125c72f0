//! Starts a workload under a monitor, and stands in for it.
//!
//! By now this process has the container's namespaces, root, cgroup, user and limits. So the guest is described by
//! looking at it, and the stand-ins of the guest's children inherit all that, as does a monitor that it launches.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use sinter::text::say;
use sinter::{Connection, Context, Pod, Program, Result, Signals};
use sinter_control::container::Enclosure;
use sinter_control::options::Options;
use sinter_control::spawn::Container;

use super::Workload;
use super::rights::{self, Capabilities};
use crate::bundle::annotations::{Placement, Scheduling};
use crate::bundle::label;
use crate::process;

/// A workload that runs under Sinter.
pub struct Guest {
    /// Its container's id.
    pub container: String,
    /// Its class and quota.
    pub scheduling: Scheduling,
    /// Which monitor serves it.
    pub monitor: Monitor,
}

/// The monitor that serves a workload.
pub enum Monitor {
    /// A new one inside the container. The socket is its control socket.
    Launched(Box<Placement>, OwnedFd),
    /// The one that is inside the container already.
    Inside(Connection),
    /// That of a fused pod, and whether the workload may share a space with those of other containers.
    OfPod(Connection, bool),
}

impl Guest {
    fn describe(&self, workload: &Workload) -> Result<Program> {
        let process = &workload.process;
        let mut program = Program::inherit(process.args().iter().flatten().map(Into::into).collect())?;
        let spawn = &mut program.spawn;
        (spawn.blocked_signals, spawn.ignored_signals) = (0, 0);
        (spawn.class, spawn.cpu_percent) = (self.scheduling.class, self.scheduling.cpu_percent);
        spawn.credentials.capabilities.bounding = Some(Capabilities::of(process).bounding.bits());
        if let Monitor::OfPod(_, fuse) = self.monitor {
            let new_privileges = process.no_new_privileges() != Some(true);
            spawn.container = Some(Container { id: self.container.clone(), new_privileges });
            (spawn.label, spawn.fuse) = (Some(self.container.clone()), fuse);
        }
        Ok(program)
    }

    fn socket(&self) -> RawFd {
        match &self.monitor {
            Monitor::Launched(_, socket) => socket.as_raw_fd(),
            Monitor::Inside(connection) | Monitor::OfPod(connection, _) => connection.as_fd().as_raw_fd(),
        }
    }

    /// Runs the workload to its end, and returns its wait status. Whatever owns a descriptor of the runtime's must not
    /// be dropped afterwards.
    pub(super) fn serve(&self, workload: &Workload) -> Result<i32> {
        let is_inside = !matches!(self.monitor, Monitor::OfPod(..));
        if is_inside {
            rights::shed_as_exec_would()?;
        }
        let mut leftovers = process::descriptors();
        let program = self.describe(workload)?;
        let is_kept =
            |number| number == self.socket() || program.descriptors.iter().any(|it| it.1.as_raw_fd() == number);
        leftovers.retain(|&number| !is_kept(number));
        let signals = Signals::capture()?;
        // SAFETY: they were open above, and the caller drops none of their owners. An exec would have closed them.
        unsafe { process::close(leftovers) };
        if is_inside {
            confine(workload)?;
        }
        match &self.monitor {
            Monitor::Launched(placement, socket) => {
                let mut pod = Pod::launch(options(placement, workload)?)?;
                pod.publish_on(socket.try_clone().context("cannot copy the control socket")?);
                let outcome = program.start(pod.connection())?.serve(&signals, Some(&mut pod));
                // The kernel ends what is left of a container when its first process ends, and nothing may delay that.
                let was_killed = std::mem::ManuallyDrop::new(pod).was_killed();
                if was_killed { Ok(libc::SIGKILL) } else { outcome }
            }
            Monitor::Inside(connection) | Monitor::OfPod(connection, _) => {
                let standin = program.start(connection)?;
                // SAFETY: the connection is not used again, and the caller does not drop it.
                unsafe { process::close([self.socket()]) };
                match standin.step(&signals, None)? {
                    sinter::Step::Started => {
                        Ok(standin.serve(&signals, None).inspect_err(|it| say(it)).unwrap_or(libc::SIGKILL))
                    }
                    sinter::Step::Ended(status) => Ok(status),
                }
            }
        }
    }
}

fn options(placement: &Placement, Workload { process, seccomp, .. }: &Workload) -> Result<Options> {
    let enclosure = Enclosure {
        seccomp: seccomp.as_ref().map(|it| it.profile.clone()),
        new_privileges: process.no_new_privileges() != Some(true),
    };
    Ok(Options { enclosure: Some(enclosure), ..placement.pod_options()? })
}

/// Takes on the rest of what confines the container. Only then may the container's processes look into this one.
fn confine(Workload { process, seccomp, .. }: &Workload) -> Result<()> {
    // `libcontainer` has asked for the profile at the next exec, and this process makes none.
    if let Some(profile) = label(process.apparmor_profile()) {
        let changed = std::fs::write("/proc/thread-self/attr/apparmor/current", format!("changeprofile {profile}"));
        changed.context(format_args!("cannot take the AppArmor profile {profile}"))?;
    }
    rustix::thread::set_no_new_privs(true).context("cannot set no_new_privs")?;
    seccomp.as_ref().map_or(Ok(()), |seccomp| seccomp.install())?;
    set_dumpable_behavior(DumpableBehavior::Dumpable).context("cannot become dumpable")
}
