//! Unix sockets that connect: `SOCK_STREAM` and `SOCK_SEQPACKET`.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::O_RDWR;
use linux_raw_sys::ioctl::{FIONREAD, TIOCOUTQ};
use linux_raw_sys::net::{AF_UNIX, MSG_DONTWAIT, MSG_OOB, SHUT_RD, SHUT_WR, SO_ERROR, SOCK_STREAM, SOL_SOCKET};
use sinter_machine::Once;
use sinter_machine::sys::socket::{self, Name};

use super::datagram::check_size;
use super::handover;
use super::names::{self, Binding};
use crate::abi::errno::ERESTARTNOINTR;
use crate::abi::errno::{EAGAIN, ECONNREFUSED, ECONNRESET, EINVAL, EISCONN, EOPNOTSUPP, EPIPE};
use crate::abi::{Events, Result, Sink, Source};
use crate::file::OpenFile;
use crate::identity::Caller;
use crate::net::protocol::OnHost;
use crate::net::transport::call::read_or_sleep;
use crate::net::transport::credentials::{Party, Sender};
use crate::net::transport::local::unix::endpoint::{Backlog, Embryo, Endpoint};
use crate::net::transport::local::unix::flight;
use crate::net::transport::local::unix::inbox::{Delivery, Inbox, Label};
use crate::net::transport::urgent::SIOCATMARK;
use crate::net::{Base, Call, Incoming, Kind, Options, Outgoing, Protocol, Socket, name, namespace, opening};
use crate::observe::{self, Flow, Role, Route};

/// A connection inside the pod.
struct Link {
    peer: Arc<Endpoint>,
    party: Party,
    flow: Flow,
}

/// The protocol of a Unix socket that connects. Until it has a link, the host socket does what is not done here.
pub struct UnixStream {
    pub(super) own: Arc<Endpoint>,
    link: Once<Link>,
    binding: Binding,
}

impl UnixStream {
    fn new(own: Arc<Endpoint>) -> Self {
        Self { own, link: Once::new(), binding: Binding::default() }
    }

    pub fn open(base: Base, flags: u32) -> OpenFile {
        let stream = Self::new(Endpoint::new(base.kind.style, base.queue.clone()));
        Socket::open(base, stream, flags)
    }

    pub fn pair(caller: &Caller, [first, second]: [Base; 2], flags: u32) -> [OpenFile; 2] {
        let [left, right] = [&first, &second].map(|base| Self::new(Endpoint::new(base.kind.style, base.queue.clone())));
        left.join(caller, right.own.clone(), Party::of(caller), Role::Client);
        right.join(caller, left.own.clone(), Party::of(caller), Role::Server);
        [Socket::open(first, left, flags), Socket::open(second, right, flags)]
    }

    /// False if the socket is linked already.
    fn join(&self, caller: &Caller, peer: Arc<Endpoint>, party: Party, role: Role) -> bool {
        let server = observe::Ends::unix(if role == Role::Server { &self.own } else { &peer }.name_bytes());
        let flow = Flow::open(observe::Protocol::Unix, Route::Local, role, server, caller.pid);
        Arc::ptr_eq(&self.link.get_or_init(|| Link { peer: peer.clone(), party, flow }).peer, &peer)
    }

    /// Its link, unless the kernel has taken that over.
    #[inline]
    fn live_link(&self, base: &Base) -> Option<&Link> {
        self.link.get().filter(|_| !handover::follow(&self.own, base))
    }

    /// Has a client that waits to be accepted connect through the kernel, where any holder of the listener can accept it.
    fn reconnect(&self, call: &Call, embryo: &Embryo) -> Result<()> {
        let client = self.binding.connect_as(&embryo.party, &self.own, call)?;
        handover::hand_over(call, [&embryo.client, &embryo.server], [Some(client), None])
    }

    fn is_listening(&self) -> bool {
        self.own.backlog.lock().is_some()
    }

    /// Connects to `listener`, which is the pod's socket of that name, or else through the host.
    fn reach(&self, base: &Base, call: &mut Call, name: &Name, listener: Option<Arc<Endpoint>>) -> Result<()> {
        let caller = call.caller;
        if let Some(listener) = listener.filter(|_| !namespace::always_takes_channels() || base.kind != Kind::UNIX)
            && call.wait(&base.queue, Events::OUT, || self.connect_inside(caller, &listener))?
        {
            base.queue.wake(Events::WRITABLE);
            return Ok(());
        }
        let host = base.host(caller)?;
        host.explain(Role::Client, "the server is outside the pod");
        host.connect(call, name)?;
        base.set_on_host(true);
        host.introduce()
    }

    /// One attempt to connect to a socket of the pod. False if the host is to be asked.
    fn connect_inside(&self, caller: &Caller, listener: &Endpoint) -> Result<bool> {
        let server = Endpoint::new(listener.style, Arc::default());
        server.inbox.lock().wants_sender = true;
        listener.name.get().inspect(|name| _ = server.name.get_or_init(|| Arc::clone(name)));
        let mut slot = listener.backlog.lock();
        let Some(backlog) = slot.as_mut().filter(|backlog| !backlog.is_shared) else { return Ok(false) };
        let mut inbox = listener.inbox.lock();
        if inbox.is_shut {
            return Err(ECONNREFUSED);
        }
        if backlog.embryos.len() >= backlog.limit {
            inbox.block(&self.own.queue, 0);
            return Err(EAGAIN);
        }
        drop(inbox);
        if !self.join(caller, server.clone(), backlog.party.clone(), Role::Client) {
            return Err(EISCONN);
        }
        backlog.embryos.push_back(Embryo { server, client: self.own.clone(), party: Party::of(caller) });
        drop(slot);
        listener.queue.wake(Events::READABLE);
        Ok(true)
    }

    /// Fails a `connect` of a connected socket. What is wrong with the name comes first, and a connected socket of the
    /// host's learns that without disturbing a listener.
    #[cold]
    fn connect_again(&self, call: &Call, name: &Name) -> Result<()> {
        let [probe, _peer] = call.on_host(|| socket::pair(AF_UNIX, self.own.style, 0))?;
        match call.toward(Some(name), |to| socket::connect(&probe, to.unwrap_or(name))) {
            Ok(()) | Err(EAGAIN) => Err(EISCONN),
            refused => refused,
        }
    }

    /// Tells the clients that found the backlog full.
    fn admit_clients(&self) {
        let unblocked = self.own.inbox.lock().unblock();
        unblocked.iter().for_each(|queue| queue.wake(Events::WRITABLE));
    }

    /// One attempt to accept. The host's clients and the pod's take turns.
    fn try_accept(&self, base: &Base, caller: &Caller, waits: bool) -> Result<(OpenFile, Name)> {
        let host = base.host(caller)?;
        let from_host = || {
            let (accepted, name) = host.accept()?;
            Ok((Socket::open(base.child(caller, accepted.queue().clone()).backed_by(accepted), OnHost, O_RDWR), name))
        };
        if host.has_turn()
            && let Ok(accepted) = from_host()
        {
            return Ok(accepted);
        }
        let embryo = self.own.backlog.lock().as_mut().and_then(|backlog| backlog.embryos.pop_front());
        let Some(Embryo { server, client, party }) = embryo else {
            return from_host().map_err(|errno| {
                if errno == EAGAIN && waits && self.own.inbox.lock().is_shut { EINVAL } else { errno }
            });
        };
        host.set_bystander(true);
        self.admit_clients();
        let (child, stream, name) = (base.child(caller, server.queue.clone()), Self::new(server), client.to_name());
        let options = child.options.lock().clone();
        stream.own.configure(&options);
        stream.join(caller, client, party, Role::Server);
        Ok((Socket::open(child, stream, O_RDWR), name))
    }

    /// One attempt to write into the peer's inbox.
    #[inline]
    fn put(&self, inbox: &mut Inbox, call: (&Caller, bool), source: &mut Source, label: &mut Label) -> Result<usize> {
        let ((caller, is_urgent), limit) = (call, self.own.send_bytes());
        if self.own.has_moved.load(Relaxed) {
            return Err(ERESTARTNOINTR);
        }
        if inbox.is_shut {
            return Err(EPIPE);
        }
        let (is_stream, wanted, room) =
            (self.own.style == SOCK_STREAM, source.remaining(), limit.saturating_sub(inbox.cost()));
        if is_stream && wanted == 0 {
            return Ok(0);
        }
        if room < wanted.max(1) {
            inbox.block(&self.own.queue, limit / 4);
        }
        if room == 0 {
            return Err(EAGAIN);
        }
        if inbox.wants_sender {
            label.sender.get_or_insert_with(|| Sender::of(caller));
        }
        let count = if is_stream { inbox.put_bytes(source, room, label) } else { inbox.put_datagram(source, label) }?;
        if is_urgent && count == wanted {
            inbox.urgent.set(inbox.bytes.len());
        }
        inbox.reader.wake();
        Ok(count)
    }
}

impl Protocol for UnixStream {
    fn bind(&self, base: &Base, call: &Call, name: &Name) -> Result<()> {
        self.binding.bind(&self.own, base, call, name)
    }

    fn connect(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        if self.link.get().is_some() {
            return self.connect_again(call, name);
        }
        if self.own.needs_name() {
            self.bind(base, call, &name::from_unix(&[]))?;
        }
        let is_open = |listener: &Arc<Endpoint>| !base.is_on_host() && listener.backlog.lock().is_some();
        let find = |call: &Call| names::find(call, self.own.style, name).filter(is_open);
        opening::route(call, find, |call, listener| self.reach(base, call, name, listener))
    }

    fn listen(&self, base: &Base, call: &Call, backlog: i32) -> Result<()> {
        if self.link.get().is_some() {
            return Err(EINVAL.because("the socket is connected"));
        }
        opening::open(call.caller, || {
            OnHost.listen(base, call, backlog)?;
            base.host(call.caller)?.listen_by_deputy(call, backlog);
            base.set_on_host(true);
            let (limit, party) = (namespace::backlog_limit(backlog), Party::of(call.caller));
            let mut slot = self.own.backlog.lock();
            let (embryos, is_shared) = slot.take().map_or((VecDeque::new(), false), |old| (old.embryos, old.is_shared));
            *slot = Some(Backlog { embryos, limit, party, is_shared });
            drop(slot);
            self.admit_clients();
            base.host(call.caller)?.introduce()
        })
    }

    fn accept(&self, base: &Base, call: &mut Call) -> Result<(OpenFile, Name)> {
        if !self.is_listening() {
            return Err(EINVAL.because("the socket is not listening"));
        }
        let (caller, waits) = (call.caller, !call.has(MSG_DONTWAIT));
        call.wait_in_turn(&base.queue, || self.try_accept(base, caller, waits))
    }

    #[inline]
    fn send(&self, base: &Base, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        let Some(Link { peer, flow, .. }) = self.live_link(base) else { return OnHost.send(base, call, source, extra) };
        let (caller, is_urgent) = (call.caller, call.has(MSG_OOB));
        if self.own.style != SOCK_STREAM {
            check_size(&self.own, call, source)?;
            self.own.inbox.lock().error.take().map_or(Ok(()), Err)?;
        } else if is_urgent && source.remaining() == 0 {
            return Err(EOPNOTSUPP);
        } else if extra.as_ref().is_some_and(|extra| extra.to.is_some_and(|to| !to.as_bytes().is_empty())) {
            return Err(EISCONN);
        }
        let mut label = self.own.label(caller, extra)?;
        let count = call.wait(&base.queue, Events::OUT, || {
            self.put(&mut peer.inbox.lock(), (caller, is_urgent), source, &mut label)
        })?;
        flow.sent(count);
        peer.queue.wake(if is_urgent { Events::READABLE | Events::PRI } else { Events::READABLE });
        Ok(count)
    }

    #[inline]
    fn receive(
        &self,
        base: &Base,
        call: &mut Call,
        sink: &mut Sink,
        mut extra: Option<&mut Incoming>,
    ) -> Result<usize> {
        let Some(Link { peer, flow, .. }) = self.live_link(base) else {
            return OnHost.receive(base, call, sink, extra);
        };
        let (own, flags, offset, is_stream) = (&*self.own, call.flags, call.peek_offset, self.own.style == SOCK_STREAM);
        if call.has(MSG_OOB) {
            let inbox = &mut *own.inbox.lock();
            return if is_stream { inbox.take_urgent(flags, sink, extra) } else { Err(EOPNOTSUPP) };
        }
        loop {
            let (mut delivery, mut has_come) = (Delivery::default(), false);
            let attempt = |inbox: &mut Inbox| {
                let taken = match is_stream {
                    true => inbox.take_bytes(sink, flags, offset.unwrap_or(0), &mut delivery),
                    false => {
                        inbox.error.take().map_or_else(|| inbox.take_datagram(sink, flags, offset, &mut delivery), Err)
                    }
                };
                has_come = taken.is_ok();
                match taken {
                    Err(EAGAIN) if own.has_moved.load(Relaxed) => Err(ERESTARTNOINTR),
                    Err(EAGAIN) if inbox.is_shut => inbox.error.take().map_or(Ok(Some(0)), Err),
                    // The files are closed, and the senders told of the room, before the read waits.
                    Err(EAGAIN) if delivery.has_lost() => Ok(None),
                    taken => taken.map(Some),
                }
            };
            let result = read_or_sleep(call, (&own.inbox, &own.queue), |inbox| &mut inbox.reader, attempt);
            if let Some(extra) = extra.as_deref_mut().filter(|_| has_come && !peer.name_bytes().is_empty()) {
                extra.from = peer.to_name();
            }
            own.finish_read(&mut delivery, extra.as_deref_mut().filter(|_| has_come));
            if let Some(count) = result? {
                flow.received(count);
                return Ok(count);
            }
        }
    }

    fn shutdown(&self, base: &Base, call: &Call, how: u32) -> Result<()> {
        let link = self.live_link(base);
        if link.is_none() {
            OnHost.shutdown(base, call, how)?;
        }
        if how != SHUT_WR {
            self.own.shut(|_| ());
        }
        if let Some(Link { peer, .. }) = link {
            if how != SHUT_RD {
                peer.shut(|_| ());
            }
            [&base.queue, &peer.queue].into_iter().for_each(|queue| queue.wake_all());
        }
        Ok(())
    }

    fn own_name(&self, _base: &Base, _call: &Call) -> Result<Name> {
        Ok(name::from_unix(self.own.name_bytes()))
    }

    fn peer_name(&self, base: &Base, call: &Call) -> Result<Name> {
        self.link.get().map_or_else(|| OnHost.peer_name(base, call), |link| Ok(link.peer.to_name()))
    }

    /// As Linux's `unix_poll`.
    fn readiness(&self, base: &Base, wanted: Events) -> Events {
        let Some(Link { peer, .. }) = self.live_link(base) else { return self.readiness_unlinked(base, wanted) };
        let (mut events, inbox) = (Events::empty(), self.own.inbox.lock());
        let is_shut = inbox.is_shut;
        events.set(Events::READABLE, is_shut || !inbox.is_empty() || inbox.has_marks());
        events.set(Events::PRI, inbox.urgent.is_pending());
        events.set(Events::RDHUP, is_shut);
        events.set(Events::ERR, inbox.error.is_some());
        drop(inbox);
        if is_shut || wanted.intersects(Events::WRITABLE | Events::WRBAND) {
            let (mut outbox, resume_at) = (peer.inbox.lock(), self.own.send_bytes() / 4);
            events.set(Events::HUP, is_shut && outbox.is_shut);
            if outbox.cost() <= resume_at {
                events |= Events::WRITABLE | Events::WRBAND;
            } else {
                outbox.block(&base.queue, resume_at);
            }
        }
        events
    }

    fn report(&self, _base: &Base, level: u32, name: u32) -> Option<Vec<u8>> {
        let link = self.link.get().filter(|_| level == SOL_SOCKET)?;
        let error = || self.own.inbox.lock().error.take().map_or(0, |errno| errno.number());
        if name == SO_ERROR { Some(error().to_ne_bytes().to_vec()) } else { link.party.report(name) }
    }

    fn count(&self, base: &Base, request: u32) -> Option<Result<usize>> {
        let link = self.live_link(base)?;
        Some(Ok(match request {
            FIONREAD => self.own.inbox.lock().bytes.len(),
            TIOCOUTQ => link.peer.inbox.lock().cost(),
            SIOCATMARK if self.own.style == SOCK_STREAM => self.own.inbox.lock().is_at_mark().into(),
            _ => return None,
        }))
    }

    fn skips_kernel(&self) -> bool {
        self.link.get().is_some() && !self.own.has_moved.load(Relaxed)
    }

    fn takes_local_messages(&self) -> bool {
        self.own.style != SOCK_STREAM
    }

    fn configure(&self, base: &Base, options: &Options) {
        handover::follow(&self.own, base);
        self.own.configure(options);
    }

    fn hand_over(&self, base: &Base, call: &Call) -> Result<()> {
        if let Some(Link { peer, party, .. }) = self.live_link(base) {
            handover::hand_over(call, [&self.own, peer], party.kernel_pair(self.own.style)?)?;
            handover::follow(&self.own, base);
        }
        self.share();
        let embryos = self.own.backlog.lock().as_mut().map(|backlog| core::mem::take(&mut backlog.embryos));
        for embryo in embryos.into_iter().flatten() {
            if self.reconnect(call, &embryo).is_err() {
                embryo.client.shut(|inbox| inbox.error = Some(ECONNRESET));
            }
            embryo.server.die();
        }
        self.admit_clients();
        Ok(())
    }

    fn unix_alias(&self) -> Option<super::Alias> {
        self.link.get().map(|link| super::Alias::new([self.own.name_bytes(), link.peer.name_bytes()], &link.party))
    }

    fn share(&self) {
        if let Some(backlog) = &mut *self.own.backlog.lock() {
            backlog.is_shared = true;
        }
    }

    fn close(&mut self, _options: &Options) {
        self.binding.withdraw(&self.own);
        let backlog = self.own.backlog.lock().take();
        let had_unread = self.own.die();
        if let Some(link) = self.link.get().filter(|_| !self.own.has_moved.load(Relaxed)) {
            link.peer.shut(|inbox| inbox.error = inbox.error.or(had_unread.then_some(ECONNRESET)));
        }
        for embryo in backlog.into_iter().flat_map(|backlog| backlog.embryos) {
            embryo.server.die();
            embryo.client.shut(|inbox| inbox.error = Some(ECONNRESET));
        }
        flight::collect();
    }
}

impl UnixStream {
    fn readiness_unlinked(&self, base: &Base, wanted: Events) -> Events {
        let Some(host) = base.existing_host().filter(|_| base.is_on_host()) else {
            return Events::WRITABLE | Events::WRBAND | Events::HUP;
        };
        let is_queued = self.own.backlog.lock().as_ref().map(|backlog| !backlog.embryos.is_empty());
        match is_queued.filter(|_| !self.own.inbox.lock().is_shut) {
            None => host.readiness(wanted),
            Some(is_queued) if host.arm(Events::IN).is_err() || is_queued || host.is_readable() => Events::READABLE,
            Some(_) => Events::empty(),
        }
    }
}
