//! The process that launches a fused pod and is the parent of its spaces. It lasts while any container of the pod does.
//!
//! A client sends it one packet: a socket to attach to the monitor, and then perhaps the pidfd of a new member.

use std::fs::File;
use std::io::Error as IoError;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::net::SocketFlags;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::move_into_link_name_space;
use sinter::text::say;
use sinter::{Context, Pod, Result, Signals, end_with, packet, wait_readable};
use sinter_control::pod::Command;

use crate::bundle::annotations::Placement;
use crate::cgroup::Cgroup;
use crate::process::{self, Process};
use crate::state::Record;

/// Forks a keeper, which enters `cgroup` and the namespaces of `first`. Its messages go to `log`.
pub fn start(listener: OwnedFd, log: File, first: &Record, cgroup: &Cgroup, placement: &Placement) -> Result<Process> {
    // SAFETY: this process has one thread, so the child may do all that the parent could.
    match unsafe { libc::fork() } {
        -1 => Err(IoError::last_os_error()).context("cannot start the pod's keeper"),
        0 => {
            let outcome = detach(&listener, &log).and_then(|()| keep(listener, first, cgroup, placement));
            end_with(libc::W_EXITCODE(outcome.inspect_err(|error| say(error)).is_err().into(), 0))
        }
        keeper => Process::find(keeper),
    }
}

/// Lets go of all that the engine gave the runtime, since it waits for the end of those streams.
fn detach(listener: &OwnedFd, log: &File) -> Result<()> {
    const STEP: &str = "cannot detach the pod's keeper";
    dup2_stderr(log).context(STEP)?;
    File::open("/dev/null").and_then(|null| Ok(dup2_stdin(&null).and(dup2_stdout(&null))?)).context(STEP)?;
    let others = process::descriptors().into_iter().filter(|&number| number != listener.as_raw_fd());
    // SAFETY: they were just listed. Their owners are in frames to which a keeper never returns.
    unsafe { process::close(others) };
    rustix::process::setsid().and(rustix::thread::set_name(c"sinter-keeper")).context(STEP)?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).context(STEP)?;
    std::env::set_current_dir("/").context(STEP)
}

fn keep(listener: OwnedFd, first: &Record, cgroup: &Cgroup, placement: &Placement) -> Result<()> {
    let signals = Signals::capture()?;
    cgroup.enter()?;
    // The monitor counts its CPUs when it starts.
    first.pooled.as_ref().map_or(Ok(()), |limits| cgroup.limit(&super::pool::common(limits)))?;
    for kind in ["net", "ipc", "uts"] {
        let entered = move_into_link_name_space(first.init.namespace(kind)?.as_fd(), None);
        entered.context(format_args!("cannot enter the pod's {kind} namespace"))?;
    }
    let mut pod = Pod::launch(placement.pod_options()?)?;
    pod.publish();
    let mut members = Vec::from_iter(first.init.open());
    while !members.is_empty() {
        let own = [signals.as_fd(), listener.as_fd()];
        let watched: Vec<_> = own.into_iter().chain(members.iter().map(AsFd::as_fd)).chain(pod.descriptors()).collect();
        let ready = wait_readable(&watched, None)?;
        let (ended, of_pod) = ready[own.len()..].split_at(members.len());
        pod.attend(of_pod)?;
        let mut ended = ended.iter();
        members.retain(|_| ended.next() != Some(&true));
        // Other signals mean nothing to it: the containers decide how long the pod lasts.
        if ready[0] && signals.take().is_some() {
            pod.reap();
        }
        if ready[1] {
            let mut passed = receive(&listener).into_iter();
            passed.next().map_or(Ok(()), |socket| pod.connection().send(&Command::Attach, &[socket.as_fd()]))?;
            members.extend(passed);
        }
    }
    drop(listener);
    pod.finish(&signals).map(drop)
}

/// The descriptors of the next client. One that fails has none.
fn receive(listener: &OwnedFd) -> Vec<OwnedFd> {
    let mut passed = Vec::new();
    let _ = rustix::net::accept_with(listener, SocketFlags::CLOEXEC).and_then(|client| {
        set_socket_timeout(&client, Timeout::Recv, Some(super::PATIENCE))?;
        packet::receive(client.as_fd(), &mut [0], |descriptor| passed.push(descriptor))
    });
    passed
}
