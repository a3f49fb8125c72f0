//! Giving traffic back to the kernel that shares the link: one connection, or all of it.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::net::{IPPROTO_TCP, SOCK_STREAM};
use sinter_nic::Flow;
use sinter_tcp::Snapshot;

use super::stream::Connection;
use super::{Bypass, repair};
use crate::abi::errno::{EBUSY, EOPNOTSUPP};
use crate::abi::{Events, Result};
use crate::host::notice;
use crate::identity;
use crate::net::transport::stream::{self, Successor};
use crate::net::{Base, Kind};

impl Connection {
    /// Has a kernel socket of `kind` carry on for it, with the same addresses. After a failure it is still on the link.
    /// `owner` is that socket's user and group, if they are not the pod's.
    pub(super) fn leave_as(&self, kind: Kind, owner: Option<[u32; 2]>) -> Result<Successor> {
        let bypass = super::get().filter(|bypass| bypass.has_kernel);
        let bypass = bypass.ok_or_else(|| EOPNOTSUPP.because("no kernel can take over a connection on memif"))?;
        bypass.give_up(&self.port)?;
        owner.map_or_else(identity::assume_pod, identity::assume_pod_for)?;
        let mut narrowed = bypass.narrowed.lock();
        // The stack stands still meanwhile, and none of these host calls sleeps.
        let successor = self.queue().look(|state| {
            let snapshot @ Snapshot { local, remote, .. } = match state.stack.snapshot(super::queue::now(), self.id) {
                Ok(snapshot) if snapshot.state.is_opening() => return Err(EBUSY.because("a connection is being made")),
                Ok(_) if self.is_streamed.load(Relaxed) => return Err(EBUSY.because("another domain is using it")),
                Ok(snapshot) => snapshot,
                Err(error) => return self.successor.get().cloned().ok_or(super::errno(error)),
            };
            let socket = repair::prepare(&snapshot, kind.domain)?;
            narrowed.release(bypass, Flow { port: local.port(), peer: remote })?;
            repair::resume(&socket, &snapshot);
            state.stack.forget(self.id);
            state.set_holder(self.id, None);
            stream::note_handover();
            let successor = Base::successor(socket, kind, self.waiters.clone(), self.role);
            Ok(self.successor.get_or_init(|| successor).clone())
        });
        drop(narrowed);
        self.waiters.wake_all();
        successor
    }
}

impl Bypass {
    /// Whether the link takes no more traffic.
    pub(super) fn is_withdrawn(&self) -> bool {
        self.withdrawal.get().is_some()
    }

    /// Gives all traffic to the kernel for good, and tells the user why.
    pub(super) fn withdraw(&self, reason: String) {
        let reason = self.withdrawal.get_or_init(|| reason);
        self.release_udp_ports();
        self.changes.wake_all();
        let groups = Vec::from_iter(self.groups.lock().values().cloned());
        let connections = Vec::from_iter(self.queues.iter().flat_map(|queue| queue.look(|state| state.held())));
        // The user has been told of a failure.
        let _ = self.narrow(groups.iter().map(|it| &*it.port).chain(connections.iter().map(|it| &*it.port)));
        // One that has no socket yet leaves when it gets one, and one of another domain's when that has been told.
        connections.iter().for_each(|connection| connection.waiters.wake(Events::PRI));
        let stays = |connection: &Connection| match connection.domain.load(SeqCst).into() {
            _ if connection.is_streamed.load(Relaxed) => false,
            0 => false,
            domain => {
                connection.leave_as(Kind { domain, style: SOCK_STREAM, protocol: IPPROTO_TCP as u32 }, None).is_err()
            }
        };
        let kept = connections.iter().filter(|connection| stays(connection)).count();
        let rest = if kept == 0 { String::new() } else { format!(", but for {kept} connections") };
        notice(format!("the pod's traffic goes through the kernel from now on{rest}: {reason}"));
    }
}
