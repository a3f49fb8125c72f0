//! Calls on Unix sockets that a guest's stand-in makes for it.
//!
//! The kernel tells a peer the pid of whoever connected, listened or sent, and service managers and message buses act
//! on it. The stand-in has the guest's pid. Whatever it cannot do, the monitor does, and the peer sees the space's pid.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::standin::{MESSAGE_BYTES, MOST_GROUPS, Request, SocketCall, SocketCaller};
use sinter_machine::sys::socket::Name;
use zerocopy::IntoBytes;

use super::HostSocket;
use crate::abi::Source;
use crate::net::{Call, name};

impl HostSocket {
    /// Has the stand-in make the call that `make` makes of an abstract name, and returns its result if it succeeded.
    fn by_deputy<'a>(
        &self,
        call: &Call,
        to: Option<&'a Name>,
        make: impl FnOnce(&'a [u8]) -> SocketCall<'a>,
    ) -> Option<usize> {
        let (origin, own) = (call.origin?, &call.caller.credentials);
        if self.is_blocking.load(Relaxed) || own.groups.len() > MOST_GROUPS {
            return None;
        }
        let (mut file, mut abstract_name) = (None, &[][..]);
        if let Some(to) = to {
            match call.lookup(to).ok()? {
                Some(lookup) => file = Some(lookup.find(true).ok()?),
                None => abstract_name = name::to_unix(to)?.strip_prefix(&[0])?,
            }
        }
        let target = file.as_ref().map(|file| file.downcast::<crate::fs::HostFile>().ok_or(())).transpose().ok()?;
        let descriptors: Vec<_> =
            [&*self.descriptor].into_iter().chain(target.map(|file| &**file.descriptor())).collect();
        let ids = [own.user.real, own.user.effective, own.group.real, own.group.effective];
        let request = Request::Socket(SocketCaller { ids, groups: own.groups.as_bytes() }, make(abstract_name));
        let (count, _) = origin.standin().call(&call.caller.thread, request, &descriptors).ok()?;
        usize::try_from(count).ok()
    }

    /// Listens once more, which gives later clients the guest's pid.
    pub fn listen_by_deputy(&self, call: &Call, backlog: i32) {
        self.by_deputy(call, None, |_| SocketCall::Listen(backlog));
    }

    /// Whether the stand-in has connected the socket.
    pub(super) fn connect_by_deputy(&self, call: &Call, to: &Name) -> bool {
        self.by_deputy(call, Some(to), SocketCall::Connect).is_some()
    }

    /// How many bytes the stand-in has sent, if it could. They have to fit in one request.
    pub(super) fn send_by_deputy(&self, call: &Call, source: &Source, to: Option<&Name>) -> Option<usize> {
        let mut bytes = Vec::new();
        match source {
            Source::Guest(spans) if source.remaining() < MESSAGE_BYTES => {
                Source::Guest(&mut spans.to_vec()).append_to(&mut bytes, MESSAGE_BYTES).ok()?;
            }
            _ => return None,
        }
        self.by_deputy(
            call,
            to,
            |name| if to.is_some() { SocketCall::SendTo(&bytes, name) } else { SocketCall::Send(&bytes) },
        )
    }
}
