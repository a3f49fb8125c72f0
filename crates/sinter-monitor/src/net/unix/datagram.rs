//! Unix datagram sockets. One with a name reads both its inbox and its host socket.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::ioctl::{FIONREAD, TIOCOUTQ};
use linux_raw_sys::net::{
    AF_UNSPEC, MSG_DONTWAIT, MSG_OOB, MSG_PEEK, SHUT_RD, SHUT_WR, SO_ERROR, SOCK_DGRAM, SOL_SOCKET,
};
use sinter_machine::Lock;
use sinter_machine::sys::socket::{self, Name};

use super::handover;
use super::names::{self, Binding};
use crate::abi::errno::ERESTARTNOINTR;
use crate::abi::errno::{EAGAIN, ECONNREFUSED, EMSGSIZE, ENOTCONN, EOPNOTSUPP, EPERM, EPIPE};
use crate::abi::{Events, Result, Sink, Source};
use crate::file::OpenFile;
use crate::identity::Caller;
use crate::net::protocol::OnHost;
use crate::net::transport::credentials::{Party, Sender};
use crate::net::transport::host::HostSocket;
use crate::net::transport::local::unix::endpoint::{Endpoint, Partner};
use crate::net::transport::local::unix::flight;
use crate::net::transport::local::unix::inbox::{Delivery, Inbox, Label};
use crate::net::{Base, Call, Incoming, Options, Outgoing, Protocol, Socket, name, namespace, opening};
use crate::observe::Role;

/// The protocol of a Unix datagram socket.
pub struct UnixDatagram {
    pub(super) own: Arc<Endpoint>,
    /// Keeps alive the endpoint that `own` has as its partner, which has a name even after its socket is gone.
    peer: Lock<Option<Arc<Endpoint>>>,
    binding: Binding,
    /// Who made it, if it is one of a pair.
    maker: Option<Party>,
    is_write_shut: AtomicBool,
    /// Where the datagram is that the guest has peeked at, for the next read must take that one.
    peeked: Lock<Option<Inlet>>,
}

/// Where a datagram waits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Inlet {
    Inbox,
    Host,
}

/// Refuses what no datagram can be.
pub(super) fn check_size(own: &Endpoint, call: &Call, source: &Source) -> Result<()> {
    if call.has(MSG_OOB) {
        return Err(EOPNOTSUPP);
    }
    if source.remaining() + 32 > own.send_bytes() {
        Err(EMSGSIZE.because("the datagram exceeds SO_SNDBUF"))
    } else {
        Ok(())
    }
}

impl UnixDatagram {
    fn new(base: &Base, maker: Option<Party>) -> Self {
        let own = Endpoint::new(SOCK_DGRAM, base.queue.clone());
        let (peer, binding, is_write_shut, peeked) = Default::default();
        Self { own, peer, binding, maker, is_write_shut, peeked }
    }

    pub fn open(base: Base, flags: u32) -> OpenFile {
        let datagram = Self::new(&base, None);
        Socket::open(base, datagram, flags)
    }

    pub fn pair(caller: &Caller, [first, second]: [Base; 2], flags: u32) -> [OpenFile; 2] {
        let [left, right] = [&first, &second].map(|base| Self::new(base, Some(Party::of(caller))));
        left.set_peer(Some(right.own.clone()), Partner::None);
        right.set_peer(Some(left.own.clone()), Partner::None);
        [Socket::open(first, left, flags), Socket::open(second, right, flags)]
    }

    /// Connects it to a socket of the pod, or else to `other`. What an earlier partner sent is dropped.
    fn set_peer(&self, peer: Option<Arc<Endpoint>>, other: Partner) {
        peer.as_ref().inspect(|peer| peer.was_chosen.store(true, Relaxed));
        *self.own.partner.lock() = peer.as_ref().map_or(other, |peer| Partner::Local(Arc::downgrade(peer)));
        let old = core::mem::replace(&mut *self.peer.lock(), peer.clone());
        if old.is_some_and(|old| peer.is_none_or(|peer| !Arc::ptr_eq(&old, &peer))) {
            let mut inbox = self.own.inbox.lock();
            let (rights, unblocked) = (inbox.clear(), inbox.unblock());
            drop(inbox);
            drop(rights);
            unblocked.iter().for_each(|queue| queue.wake(Events::WRITABLE));
        }
    }

    /// Connects it to `peer`, which is the pod's socket of that name, or else through the host.
    fn join(&self, base: &Base, call: &mut Call, name: &Name, peer: Option<Arc<Endpoint>>) -> Result<()> {
        peer.as_ref().map(|peer| self.is_partner_of(peer)).transpose()?;
        // A host socket follows, so that it turns away the same senders, and can take over in another domain.
        if peer.is_none() || base.existing_host().is_some() || namespace::hands_over() {
            let host = base.host(call.caller)?;
            if peer.is_none() {
                host.explain(Role::Client, "the server is outside the pod");
                host.connect(call, name)?;
            } else {
                call.toward(Some(name), |to| socket::connect(host.descriptor(), to.unwrap_or(name)))?;
            }
            host.introduce()?;
        }
        self.set_peer(peer, if name.family() == Some(AF_UNSPEC) { Partner::None } else { Partner::Host });
        Ok(())
    }

    /// One of a pair stays without a name, which would open it to strangers on the host.
    fn name_if_needed(&self, base: &Base, call: &Call) -> Result<()> {
        if self.own.needs_name() && self.maker.is_none() {
            self.bind(base, call, &name::from_unix(&[]))
        } else {
            Ok(())
        }
    }

    /// Goes over to its successor, if its pair has been handed over.
    #[inline]
    fn follow_handover(&self, base: &Base) {
        if handover::follow(&self.own, base) && self.peer().is_some() {
            self.set_peer(None, Partner::Host);
        }
    }

    fn peer(&self) -> Option<Arc<Endpoint>> {
        self.peer.lock().clone()
    }

    pub(super) fn is_connected(&self) -> bool {
        self.own.was_chosen.load(Relaxed) || !matches!(*self.own.partner.lock(), Partner::None)
    }

    fn is_connected_outside(&self) -> bool {
        matches!(*self.own.partner.lock(), Partner::Host)
    }

    /// The host socket, if anything can come through it.
    fn inlet<'a>(&self, base: &'a Base) -> Option<&'a Arc<HostSocket>> {
        base.existing_host().filter(|_| self.own.name.get().is_some() || self.is_connected_outside())
    }

    /// Whether `to` is connected to this socket. `EPERM` if it is connected to another.
    fn is_partner_of(&self, to: &Endpoint) -> Result<bool> {
        match &*to.partner.lock() {
            Partner::None => Ok(false),
            Partner::Local(partner) if core::ptr::eq(partner.as_ptr(), &*self.own) => Ok(true),
            _ => Err(EPERM.because("the receiver is connected to another socket")),
        }
    }

    /// Whether an inbox takes more from this socket, given the most that it may hold. If not, the socket is told when
    /// it does. A partner is limited by its send buffer, and others by the number of datagrams.
    fn has_room(&self, inbox: &mut Inbox, most_datagrams: Option<usize>, most_bytes: usize) -> bool {
        let has_room = most_datagrams.map_or(inbox.cost() < most_bytes, |most| inbox.datagrams() <= most);
        if !has_room {
            inbox.block(&self.own.queue, most_datagrams.map_or(self.own.send_bytes() / 4, |_| usize::MAX));
        }
        has_room
    }

    /// How many datagrams `to` holds for this socket, unless they are partners.
    fn datagram_limit(&self, to: &Endpoint) -> Result<Option<usize>> {
        Ok((!self.is_partner_of(to)?).then(|| to.most_datagrams.load(Relaxed)))
    }

    fn send_inside(&self, call: &mut Call, to: &Endpoint, source: &mut Source, mut label: Label) -> Result<usize> {
        let (caller, most_datagrams) = (call.caller, self.datagram_limit(to)?);
        label.from = self.own.name.get().cloned();
        let count = call.wait(&self.own.queue, Events::OUT, || {
            let inbox = &mut *to.inbox.lock();
            if self.own.has_moved.load(Relaxed) || to.is_passed_out.load(Relaxed) {
                return Err(ERESTARTNOINTR);
            }
            if self.is_write_shut.load(Relaxed) || inbox.is_shut {
                return Err(if inbox.is_dead && !self.is_write_shut.load(Relaxed) { ECONNREFUSED } else { EPIPE });
            }
            if !self.has_room(inbox, most_datagrams, self.own.send_bytes()) {
                return Err(EAGAIN);
            }
            if inbox.wants_sender {
                label.sender.get_or_insert_with(|| Sender::of(caller));
            }
            inbox.put_datagram(source, &mut label)
        })?;
        to.queue.wake(Events::READABLE);
        Ok(count)
    }

    /// One attempt to receive. The host's senders and the pod's take turns.
    fn try_receive(
        &self,
        base: &Base,
        call: (&Caller, u32, Option<usize>),
        sink: &mut Sink,
        mut extra: Option<&mut Incoming>,
    ) -> Result<usize> {
        self.follow_handover(base);
        let ((caller, flags, offset), host) = (call, self.inlet(base));
        let is_hosts_turn = host.is_some_and(|host| self.peeked.lock().map_or(host.has_turn(), |it| it == Inlet::Host));
        let note = |inlet| _ = host.inspect(|_| *self.peeked.lock() = (flags & MSG_PEEK != 0).then_some(inlet));
        let from_host = |extra: Option<&mut Incoming>, sink: &mut Sink| {
            let host = host.ok_or(EAGAIN)?;
            host.unless_quiet(|| host.try_receive(caller, flags, sink, extra)).inspect(|_| note(Inlet::Host))
        };
        if is_hosts_turn && let Ok(count) = from_host(extra.as_deref_mut(), sink) {
            return Ok(count);
        }
        let (mut delivery, mut inbox) = (Delivery::default(), self.own.inbox.lock());
        let (taken, is_shut) = (inbox.take_datagram(sink, flags, offset, &mut delivery), inbox.is_shut);
        drop(inbox);
        if taken == Err(EAGAIN) {
            return from_host(extra, sink).or_else(|errno| {
                if errno == EAGAIN && is_shut && flags & MSG_DONTWAIT == 0 { Ok(0) } else { Err(errno) }
            });
        }
        note(Inlet::Inbox);
        host.inspect(|host| host.set_bystander(true));
        self.own.finish_read(&mut delivery, extra);
        taken
    }
}

impl Protocol for UnixDatagram {
    fn bind(&self, base: &Base, call: &Call, name: &Name) -> Result<()> {
        self.own.most_datagrams.store(namespace::most_datagrams(), Relaxed);
        opening::open(call.caller, || self.binding.bind(&self.own, base, call, name))?;
        base.host(call.caller)?.introduce()
    }

    fn connect(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        self.name_if_needed(base, call)?;
        opening::route(call, |call| names::find(call, SOCK_DGRAM, name), |call, peer| self.join(base, call, name, peer))
    }

    fn send(&self, base: &Base, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        self.follow_handover(base);
        self.name_if_needed(base, call)?;
        let name = extra.as_ref().and_then(|extra| extra.to).filter(|to| !to.as_bytes().is_empty());
        let send_to = |call: &mut Call, to: Option<Arc<Endpoint>>| {
            if to.is_none() && name.is_none() && !self.is_connected_outside() {
                return Err(ENOTCONN);
            }
            let Some(to) = to.filter(|to| !to.is_passed_out.load(Relaxed)) else {
                return if self.is_write_shut.load(Relaxed) {
                    Err(EPIPE)
                } else {
                    OnHost.send(base, call, source, extra)
                };
            };
            check_size(&self.own, call, source)?;
            let mut label = self.own.label(call.caller, extra)?;
            label.from_host = self.own.name.get().and(base.existing_host()).map(|host| host.weak_descriptor());
            let result = self.send_inside(call, &to, source, label);
            if result == Err(ECONNREFUSED) && name.is_none() {
                self.set_peer(None, Partner::None);
            }
            result
        };
        match name {
            Some(name) => opening::route(call, |call| names::find(call, SOCK_DGRAM, &name), send_to),
            None => send_to(call, self.peer()),
        }
    }

    fn receive(
        &self,
        base: &Base,
        call: &mut Call,
        sink: &mut Sink,
        mut extra: Option<&mut Incoming>,
    ) -> Result<usize> {
        if call.has(MSG_OOB) {
            return Err(EOPNOTSUPP);
        }
        let request = (call.caller, call.flags, call.peek_offset);
        call.wait(&base.queue, Events::IN, || self.try_receive(base, request, sink, extra.as_deref_mut()))
    }

    fn shutdown(&self, base: &Base, call: &Call, how: u32) -> Result<()> {
        self.follow_handover(base);
        if base.existing_host().is_some() {
            OnHost.shutdown(base, call, how)?;
        }
        self.is_write_shut.fetch_or(how != SHUT_RD, Relaxed);
        if how != SHUT_WR {
            self.own.shut(|_| ());
        }
        base.queue.wake_all();
        Ok(())
    }

    fn own_name(&self, _base: &Base, _call: &Call) -> Result<Name> {
        Ok(name::from_unix(self.own.name_bytes()))
    }

    fn peer_name(&self, base: &Base, call: &Call) -> Result<Name> {
        match self.peer() {
            Some(peer) => Ok(peer.to_name()),
            None if self.is_connected_outside() => OnHost.peer_name(base, call),
            None => Err(ENOTCONN),
        }
    }

    /// As Linux's `unix_dgram_poll`.
    fn readiness(&self, base: &Base, wanted: Events) -> Events {
        self.follow_handover(base);
        let (mut events, inbox) = (Events::empty(), self.own.inbox.lock());
        let (is_shut, is_queued) = (inbox.is_shut, !inbox.is_empty());
        drop(inbox);
        let host = self.inlet(base);
        let is_armed = host.is_none_or(|host| host.arm(Events::IN).is_ok());
        events.set(Events::READABLE, is_shut || is_queued || !is_armed || host.is_some_and(|host| host.is_readable()));
        events.set(Events::RDHUP, is_shut);
        events.set(Events::HUP, is_shut && self.is_write_shut.load(Relaxed));
        if wanted.intersects(Events::WRITABLE | Events::WRBAND) {
            let is_writable = match (self.peer(), host.filter(|_| self.is_connected_outside())) {
                (Some(peer), _) if peer.is_passed_out.load(Relaxed) => {
                    base.existing_host().is_none_or(|host| !host.readiness(Events::OUT).is_empty())
                }
                (Some(peer), _) => {
                    let limit = self.datagram_limit(&peer).unwrap_or(None);
                    self.has_room(&mut peer.inbox.lock(), limit, self.own.send_bytes() / 4 + 1)
                }
                (None, Some(host)) => !host.readiness(Events::OUT).is_empty(),
                (None, None) => true,
            };
            events.set(Events::WRITABLE | Events::WRBAND, is_writable);
        }
        events
    }

    fn report(&self, base: &Base, level: u32, name: u32) -> Option<Vec<u8>> {
        match (level, name) {
            (SOL_SOCKET, SO_ERROR) if base.existing_host().is_none() => Some(0i32.to_ne_bytes().to_vec()),
            (SOL_SOCKET, _) => self.maker.as_ref()?.report(name),
            _ => None,
        }
    }

    fn count(&self, base: &Base, request: u32) -> Option<Result<usize>> {
        self.follow_handover(base);
        match request {
            FIONREAD => {
                let inbox = self.own.inbox.lock();
                let (is_empty, bytes) = (inbox.is_empty(), inbox.next_datagram_bytes());
                drop(inbox);
                if self.inlet(base).is_some()
                    && (is_empty || *self.peeked.lock().get_or_insert(Inlet::Inbox) == Inlet::Host)
                {
                    return None;
                }
                Some(Ok(bytes))
            }
            TIOCOUTQ => Some(Ok(self.peer()?.inbox.lock().cost())),
            _ => None,
        }
    }

    fn skips_kernel(&self) -> bool {
        self.peer().is_some() && self.maker.is_some()
    }

    fn takes_local_messages(&self) -> bool {
        true
    }

    fn configure(&self, _base: &Base, options: &Options) {
        self.own.configure(options);
    }

    fn hand_over(&self, base: &Base, call: &Call) -> Result<()> {
        self.follow_handover(base);
        if let Some((peer, maker)) = self.peer().zip(self.maker.as_ref()) {
            handover::hand_over(call, [&self.own, &peer], maker.kernel_pair(SOCK_DGRAM)?)?;
            self.follow_handover(base);
            return Ok(());
        }
        handover::pass_out(call, &self.own, &self.binding)
    }

    fn unix_alias(&self) -> Option<super::Alias> {
        self.maker.as_ref().filter(|_| self.own.has_moved.load(Relaxed)).map(|maker| super::Alias::new([&[]; 2], maker))
    }

    fn share(&self) {
        self.binding.withdraw(&self.own);
    }

    fn close(&mut self, _options: &Options) {
        self.binding.withdraw(&self.own);
        *self.own.partner.lock() = Partner::None;
        self.own.die();
        flight::collect();
    }
}
