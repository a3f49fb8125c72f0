//! The agent that answers a profile's `SCMP_ACT_NOTIFY`. It needs the filter's descriptor, with the pid that the node knows.
//!
//! The filter is installed at the exec, when `create` has long ended. So a small process stays behind to pass it on.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use libcontainer::oci_spec::runtime::LinuxSeccomp;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde_json::{Value, json};
use sinter::{Context, Error, Result};

use crate::bundle::Bundle;
use crate::commands::OCI_VERSION;

/// Sends bytes with a descriptor beside them.
pub(super) fn send(socket: BorrowedFd, bytes: &[u8], file: BorrowedFd) -> io::Result<()> {
    let (mut room, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn pass_on(socket: &UnixStream, agent: &UnixStream, mut message: Value) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1), ScmCredentials(1))];
    let (mut control, mut filter) = (RecvAncillaryBuffer::new(&mut room), None);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    for part in control.drain() {
        match part {
            RecvAncillaryMessage::ScmRights(mut files) => filter = files.next(),
            RecvAncillaryMessage::ScmCredentials(sender) => message["pid"] = sender.pid.as_raw_pid().into(),
            _ => {}
        }
    }
    if message["state"]["pid"].is_null() {
        message["state"]["pid"] = message["pid"].clone();
    }
    filter.map_or(Ok(()), |filter| send(agent.as_fd(), message.to_string().as_bytes(), filter.as_fd()))
}

/// Connects to the agent for a new process of the container `id`, whose first process may be running already. Returns the
/// socket into which that process is to send its filter.
pub fn connect(
    profile: &LinuxSeccomp,
    bundle: &Bundle,
    (id, folder): (&str, &Path),
    first: Option<i32>,
) -> Result<OwnedFd> {
    let path = profile.listener_path().as_ref().ok_or_else(|| Error::new("SCMP_ACT_NOTIFY needs a listenerPath"))?;
    let step = format!("cannot reach the seccomp agent at {}", path.display());
    let (agent, (ours, theirs)) = (UnixStream::connect(path).context(&step)?, UnixStream::pair().context(&step)?);
    rustix::net::sockopt::set_socket_passcred(&ours, true).context(&step)?;
    let status = if first.is_some() { "running" } else { "creating" };
    let state = json!({
        "ociVersion": OCI_VERSION, "id": id, "status": status, "pid": first, "bundle": folder.to_string_lossy(),
        "annotations": bundle.spec.annotations(),
    });
    let message = json!({ "ociVersion": OCI_VERSION, "fds": ["seccompFd"], "metadata": profile.listener_metadata(), "state": state });
    // SAFETY: the runtime has one thread here.
    if unsafe { nix::unistd::fork() }.context(&step)?.is_parent() {
        return Ok(theirs.into());
    }
    // An engine waits for the end of the runtime's output. If this fails, the filter's calls give ENOSYS.
    let [low, high] =
        [ours.as_raw_fd().min(agent.as_raw_fd()), ours.as_raw_fd().max(agent.as_raw_fd())].map(i32::cast_unsigned);
    for (first, last) in [(0, low - 1), (low + 1, high - 1), (high + 1, u32::MAX)] {
        // SAFETY: this process uses only those two descriptors, and drops nothing before it ends.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
    let status = pass_on(&ours, &agent, message).is_err().into();
    // SAFETY: the call has no precondition.
    unsafe { libc::_exit(status) }
}
