//! `connect`, and the wait for the handshake.

use alloc::sync::Arc;

use linux_raw_sys::net::{AF_UNSPEC, MSG_DONTWAIT};
use sinter_machine::sys::socket::Name;

use super::route::{Dial, connect_on_host};
use super::{Phase, Tcp};
use crate::abi::errno::{EAGAIN, EALREADY, EINPROGRESS, EISCONN};
use crate::abi::{Errno, Events, Result, Source};
use crate::net::protocol::OnHost;
use crate::net::transport::host::stream::disconnect;
use crate::net::transport::stream::Stream;
use crate::net::{Base, Call, Outgoing, Protocol, name};

const MSG_FASTOPEN: u32 = 0x2000_0000;

impl Tcp {
    pub(super) fn connect_to(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        if name.family() == Some(AF_UNSPEC) {
            self.leave(true);
            base.queue.wake_all();
            return base.existing_host().map_or(Ok(()), |host| disconnect(host));
        }
        match self.phase() {
            Phase::Idle => {}
            Phase::Connecting(stream) => return self.finish(base, call, &stream, EALREADY),
            Phase::Listening(_) | Phase::Connected(_) => return Err(EISCONN),
        }
        let bound = self.bound.get().map(|bound| *bound.lock());
        let (stream, is_done) = match name::to_inet(name, base.kind.domain) {
            Some(to) => Dial::new(base, bound, name, to).start(call),
            None => connect_on_host(base, call, name, "the address is not valid"),
        }?;
        let phase = if is_done { Phase::Connected } else { Phase::Connecting }(stream.clone());
        if self.enter(phase, |phase| matches!(phase, Phase::Idle)).is_none() {
            stream.close(true);
            return Err(EALREADY);
        }
        base.queue.wake_all();
        match is_done {
            true => Ok(()),
            false if call.has(MSG_DONTWAIT) => Err(EINPROGRESS),
            false => self.finish(base, call, &stream, EINPROGRESS),
        }
    }

    /// Waits for the handshake, and reports how it ended. `pending` is the error if the call may wait no longer.
    fn finish(&self, base: &Base, call: &mut Call, stream: &Arc<dyn Stream>, pending: Errno) -> Result<()> {
        let is_over = || if stream.is_connecting() { Err(EAGAIN) } else { Ok(()) };
        call.wait(&base.queue, Events::OUT, is_over).map_err(|errno| if errno == EAGAIN { pending } else { errno })?;
        let outcome = stream.outcome(call);
        let next = if outcome.is_ok() { Phase::Connected(stream.clone()) } else { Phase::Idle };
        let left = self.enter(next, |phase| matches!(phase, Phase::Connecting(own) if Arc::ptr_eq(own, stream)));
        if left.is_some() && outcome.is_err() {
            stream.close(true);
        }
        outcome
    }

    /// With `MSG_FASTOPEN` a send connects first. Otherwise the host has the right error for it.
    #[cold]
    pub(super) fn send_unconnected(
        &self,
        base: &Base,
        call: &mut Call,
        source: &mut Source,
        extra: Option<&mut Outgoing>,
    ) -> Result<usize> {
        let to = extra.as_ref().and_then(|extra| extra.to).filter(|_| call.has(MSG_FASTOPEN));
        call.flags &= !MSG_FASTOPEN;
        match to.filter(|to| to.family() != Some(AF_UNSPEC)) {
            Some(to) => self.connect_to(base, call, &to).and_then(|()| self.send(base, call, source, extra)),
            None => OnHost.send(base, call, source, extra),
        }
    }
}
