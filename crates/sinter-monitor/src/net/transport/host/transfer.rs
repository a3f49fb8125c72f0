//! Sending and receiving on a host socket.

use alloc::vec::Vec;

use linux_raw_sys::general::CAP_SYS_ADMIN;
use linux_raw_sys::net::{
    IPPROTO_UDP, MSG_CTRUNC, MSG_DONTWAIT, MSG_ERRQUEUE, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_WAITALL, SCM_CREDENTIALS,
    SOCK_DGRAM, SOL_SOCKET,
};
use sinter_control::options::Local;
use sinter_machine::HostFd;
use sinter_machine::sys::io;
use sinter_machine::sys::socket::{self, Bytes, Control, Name, Receipt, Room};

use super::HostSocket;
use super::export::export;
use super::shared;
use crate::abi::errno::{EAGAIN, EINVAL, EPERM};
use crate::abi::{Events, Result, Sink, Source};
use crate::file::OpenFile;
use crate::identity::{self, Caller};
use crate::net::transport::credentials::Sender;
use crate::net::{Call, Incoming, Outgoing, adopt, name, namespace};
use crate::observe::{Ends, Flow, Protocol, Role, Route};
use crate::sched;

#[inline]
fn bytes_of<'a>(source: &'a Source) -> Bytes<'a> {
    match source {
        Source::Guest(spans) => Bytes::Guest(spans),
        Source::Monitor(bytes) => Bytes::Monitor(bytes),
    }
}

#[inline]
fn room_of<'a>(sink: &'a mut Sink) -> Room<'a> {
    match sink {
        Sink::Guest(spans) => Room::Guest(spans),
        Sink::Monitor(room) => Room::Monitor(room),
    }
}

impl HostSocket {
    /// Its entry in the statistics, if it is a connected socket of a protocol that they know.
    #[inline]
    pub fn flow(&self, caller: &Caller) -> Option<&Flow> {
        self.flow.get_or_init(|| self.open_flow(caller)).as_ref()
    }

    #[inline]
    pub fn existing_flow(&self) -> Option<&Flow> {
        self.flow.get()?.as_ref()
    }

    #[cold]
    fn open_flow(&self, caller: &Caller) -> Option<Flow> {
        let peer = socket::peer_name(&self.descriptor).ok()?;
        let own = socket::own_name(&self.descriptor).ok()?;
        let inet = || Some(Ends::Inet(name::to_inet(&own, self.kind.domain)?, name::to_inet(&peer, self.kind.domain)?));
        let (protocol, ends) = match self.kind {
            kind if kind.is_tcp() => (Protocol::Tcp, inet()?),
            kind if kind.is_unix() => {
                let bound = [&peer, &own].into_iter().filter_map(name::to_unix).find(|name| !name.is_empty());
                (Protocol::Unix, Ends::unix(bound.unwrap_or_default()))
            }
            kind if kind.style == SOCK_DGRAM && [0, IPPROTO_UDP as u32].contains(&kind.protocol) => {
                (Protocol::Udp, inet()?)
            }
            _ => return None,
        };
        let (role, reason) = *self.explanation.lock();
        // Then an accepted connection may well come from inside the pod.
        let is_off = role == Role::Server && protocol == Protocol::Tcp && namespace::reach() == Local::Off;
        let reason = if is_off { "local connections are turned off" } else { reason };
        shared::enrol(self, &own, &peer);
        let flow = Flow::open(protocol, Route::Host(reason), role, ends, caller.pid);
        flow.set_channel(shared::reason(self));
        Some(flow)
    }

    /// As [`Protocol::send`](crate::net::Protocol::send).
    #[inline]
    pub fn send(&self, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        let extra = extra.as_deref();
        shared::send(self, call, source, extra, |call, source| self.send_to_kernel(call, source, extra))
    }

    /// One attempt to send bytes of the monitor's, past any channel.
    pub fn send_in_kernel(&self, bytes: Bytes) -> Result<usize> {
        let sent = socket::send(&self.descriptor, bytes, None, &[], 0);
        self.cache.note_call(Events::WRITABLE);
        sent
    }

    #[inline]
    fn send_to_kernel(&self, call: &mut Call, source: &mut Source, extra: Option<&Outgoing>) -> Result<usize> {
        let (to, control) = extra.map_or((None, &[][..]), |extra| (extra.to.as_ref(), &extra.control[..]));
        let count = if self.kind.is_inet() && control.is_empty() {
            let flags = call.flags;
            self.retry(call, Events::OUT, || {
                let sent = socket::send(&self.descriptor, bytes_of(source), to, &[], flags);
                self.cache.note_call(Events::WRITABLE);
                sent
            })?
        } else {
            self.send_as_caller(call, source, to, control)?
        };
        source.skip(count);
        self.flow(call.caller).inspect(|flow| flow.sent(count));
        Ok(count)
    }

    /// As [`Protocol::send_cached`](crate::net::Protocol::send_cached), by the host's `sendfile`.
    pub fn send_file(&self, call: &mut Call, from: &HostFd, offset: u64, length: usize) -> Option<Result<usize>> {
        shared::send_file(self, call, length, |call, length| self.send_file_to_kernel(call, from, offset, length))
    }

    fn send_file_to_kernel(
        &self,
        call: &mut Call,
        from: &HostFd,
        mut offset: u64,
        length: usize,
    ) -> Option<Result<usize>> {
        if self.is_shared() {
            return None;
        }
        let sent = loop {
            let sent = sched::host_call(|| io::send_file((from, Some(&mut offset)), &self.descriptor, length));
            self.cache.note_call(Events::WRITABLE);
            match sent {
                Err(EINVAL) => return None,
                Err(EAGAIN) => {}
                sent => break sent,
            }
            if let Err(errno) = self.await_writable(call) {
                break Err(errno);
            }
        };
        Some(sent.inspect(|&count| _ = self.flow(call.caller).inspect(|flow| flow.sent(count))))
    }

    /// For families that check who sends, or tell the receiver.
    fn send_as_caller(
        &self,
        call: &mut Call,
        source: &Source,
        to: Option<&Name>,
        control: &[Control<OpenFile>],
    ) -> Result<usize> {
        let mut exported = Vec::new();
        let mut messages = Vec::new();
        for message in control {
            match *message {
                Control::Rights(ref files) if self.kind.is_unix() => {
                    exported = files.iter().map(|file| export(call, file)).collect::<Result<_>>()?;
                }
                Control::Rights(_) => messages.push(Control::Rights(Vec::new())),
                Control::Plain { level: SOL_SOCKET, kind: SCM_CREDENTIALS, .. } if self.kind.is_unix() => {}
                Control::Plain { level, kind, ref data } => {
                    messages.push(Control::Plain { level, kind, data: data.clone() })
                }
            }
        }
        messages.extend((!exported.is_empty()).then(|| Control::Rights(exported.iter().collect())));
        let sender = self.kind.is_unix().then(|| Sender::named_in(call.caller, control)).transpose()?;
        // Few receivers of a stream ask who sent each part, and those say so by their protocol.
        let is_noticed = sender.is_some_and(|named| named.is_some() || self.kind.style == SOCK_DGRAM);
        let sender = sender.map(|named| named.unwrap_or_else(|| Sender::of(call.caller)));
        let may_claim_pid = call.caller.credentials.has(CAP_SYS_ADMIN);
        if is_noticed
            && messages.is_empty()
            && !call.has(MSG_OOB)
            && !may_claim_pid
            && sender == Some(Sender::of(call.caller))
            && let Some(count) = self.send_by_deputy(call, source, to)
        {
            return Ok(count);
        }
        // The kernel would say as much by itself.
        let ids = sender.filter(|it| is_noticed || (it.uid, it.gid) != identity::real_ids_of_pod());
        let claims = [sender.filter(|_| may_claim_pid), ids];
        loop {
            let sent = call.toward(to, |to| self.send_from(claims, source, to, &mut messages, call.flags));
            self.cache.note_call(Events::WRITABLE);
            match sent {
                // The host does not tell a socket when one that it is not connected to has room.
                Err(EAGAIN) if to.is_some() => call.pause()?,
                Err(EAGAIN) => self.await_writable(call)?,
                result => return result,
            }
        }
    }

    /// Sends with the first credentials that the host lets the pod claim: the `whole`, or the `ids` with the space's pid.
    fn send_from(
        &self,
        [whole, ids]: [Option<Sender>; 2],
        source: &Source,
        to: Option<&Name>,
        messages: &mut Vec<Control<&HostFd>>,
        flags: u32,
    ) -> Result<usize> {
        let own_pid = |sender| Sender { pid: sinter_machine::worker::current().pid(), ..sender };
        for claim in whole.into_iter().chain(ids.map(own_pid)) {
            messages.push(claim.to_message());
            let result = socket::send(&self.descriptor, bytes_of(source), to, messages, flags);
            messages.pop();
            if result != Err(EPERM) {
                return result;
            }
        }
        socket::send(&self.descriptor, bytes_of(source), to, messages, flags)
    }

    /// As [`Protocol::receive`](crate::net::Protocol::receive).
    #[inline]
    pub fn receive(&self, call: &mut Call, sink: &mut Sink, mut extra: Option<&mut Incoming>) -> Result<usize> {
        let (caller, flags) = (call.caller, call.flags);
        if call.has(MSG_ERRQUEUE | MSG_OOB) {
            return self.try_receive(caller, flags, sink, extra);
        }
        let mut attempt = || self.end_if_shut(flags, shared::receive(self, caller, flags, sink, extra.as_deref_mut()));
        if call.has(MSG_DONTWAIT) {
            return attempt();
        }
        // A call that waits hears of whatever has come since the socket was last found empty. If the wait is ended
        // first, the kernel has the last word.
        let mut was_skipped = false;
        let outcome = self.retry(call, Events::IN, || {
            was_skipped = self.cached_readiness(Events::IN) == Some(Events::empty());
            if was_skipped { Err(EAGAIN) } else { attempt() }
        });
        if was_skipped {
            attempt().or_else(|errno| if errno == EAGAIN { outcome } else { Err(errno) })
        } else {
            outcome
        }
    }

    /// One attempt to receive from the kernel.
    #[inline]
    pub fn try_receive(
        &self,
        caller: &Caller,
        flags: u32,
        sink: &mut Sink,
        extra: Option<&mut Incoming>,
    ) -> Result<usize> {
        let version = self.cache.version();
        let outcome = self.receive_from_host(flags, sink, extra);
        if flags & !(MSG_DONTWAIT | MSG_WAITALL | MSG_NOSIGNAL) == 0 {
            self.cache.note_receive(version, outcome, sink);
        } else {
            self.cache.note_call(Events::READABLE);
        }
        let count = outcome?;
        if flags & MSG_PEEK == 0 && count != 0 {
            self.flow(caller).inspect(|flow| flow.received(count));
        }
        Ok(count)
    }

    #[inline]
    fn receive_from_host(&self, flags: u32, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        let flags = flags & !MSG_WAITALL;
        let count = match extra {
            None => socket::receive(&self.descriptor, room_of(sink), None, flags)?,
            Some(extra) => {
                let mut receipt =
                    Receipt { from: Name::NONE, control_room: extra.control_room, control: Vec::new(), flags: 0 };
                let count = socket::receive(&self.descriptor, room_of(sink), Some(&mut receipt), flags)?;
                hand_over(receipt, extra);
                count
            }
        };
        sink.skip(count);
        Ok(count)
    }
}

fn hand_over(receipt: Receipt, incoming: &mut Incoming) {
    (incoming.from, incoming.flags) = (receipt.from, receipt.flags);
    for message in receipt.control {
        incoming.control.push(match message {
            Control::Plain { level, kind, data } => Control::Plain { level, kind, data },
            Control::Rights(descriptors) => {
                let count = descriptors.len();
                let files: Vec<_> = descriptors.into_iter().map_while(|descriptor| adopt(descriptor).ok()).collect();
                incoming.flags |= if files.len() < count { MSG_CTRUNC } else { 0 };
                Control::Rights(files)
            }
        });
    }
}
