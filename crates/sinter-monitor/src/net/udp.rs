//! A UDP socket of a pod with a link. It is a host socket too, which takes all that is not for the link.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::*;
use sinter_machine::sys::socket::{self, Control, Name};
use sinter_machine::{HostFd, Lock};
use sinter_tcp::Datagram;

use super::handover::OnLink;
use super::transport::bypass::inbox::{Binding, Inbox, MOST_CAPACITY, USUAL_CAPACITY};
use super::transport::bypass::proxy::frontend::Datagrams;
use super::transport::bypass::{Access, cookie, options, scoped, wildcard};
use crate::abi::errno::{EAGAIN, EINVAL, EMSGSIZE, ENOBUFS, EPIPE};
use crate::abi::{Events, Result, Sink, Source};
use crate::net::protocol::OnHost;
use crate::net::{Base, Call, Incoming, Options, Outgoing, Protocol, name};

const SOL_UDP: u32 = 17;
const UDP_CORK: u32 = 1;
const UDP_SEGMENT: u32 = 103;

/// Options whose work only the kernel does.
const KERNEL_OPTIONS: [(u32, u32); 16] = [
    (SOL_SOCKET, SO_BINDTODEVICE),
    (SOL_SOCKET, SO_BINDTOIFINDEX),
    (SOL_SOCKET, SO_MARK),
    (SOL_SOCKET, SO_ATTACH_FILTER),
    (SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF),
    (SOL_SOCKET, SO_TIMESTAMP_OLD),
    (SOL_SOCKET, SO_TIMESTAMPNS_OLD),
    (SOL_SOCKET, SO_TIMESTAMPING_OLD),
    (SOL_IP, IP_RECVTTL),
    (SOL_IP, IP_RECVTOS),
    (SOL_IP, IP_RECVORIGDSTADDR),
    (SOL_IPV6, IPV6_RECVHOPLIMIT),
    (SOL_IPV6, IPV6_RECVTCLASS),
    (SOL_IPV6, IPV6_RECVORIGDSTADDR),
    (SOL_UDP, UDP_CORK),
    (SOL_UDP, UDP_SEGMENT),
];

#[derive(Default)]
struct Place {
    /// The host socket's name, once it has a port.
    own: Option<SocketAddr>,
    /// Its place on the link: the one in the first domain, and the other in a later one.
    binding: Option<Arc<Binding>>,
    proxied: Option<Arc<Datagrams>>,
    needs_kernel: bool,
    is_write_shut: bool,
}

/// The protocol of such a socket.
pub struct Udp {
    link: Access,
    inbox: Arc<Inbox>,
    place: Lock<Place>,
}

impl Udp {
    /// For a socket that has no name yet.
    pub fn new(link: Access, base: &Base) -> Self {
        Self { link, inbox: Inbox::new(base.queue.clone()), place: Lock::default() }
    }

    /// For one that has come from another domain, where it was on the link and was connected with these `ends`.
    pub fn joined(link: Access, base: &Base, ends: Option<[SocketAddr; 2]>) -> Result<Self> {
        let (this, options) = (Self::new(link, base), base.options.lock().clone());
        this.inbox.mail.lock().ends = ends.map(|ends| ends.map(scoped));
        this.configure(base, &options);
        this.follow_socket(base, base.existing_host().ok_or(EINVAL)?.descriptor()).map(|_| this)
    }

    fn proxied(&self) -> Option<Arc<Datagrams>> {
        matches!(self.link, Access::Proxied(_)).then(|| self.place.lock().proxied.clone())?
    }

    /// Follows the host socket's name, and returns it if it has a port.
    fn follow_name(&self, base: &Base, call: &Call) -> Result<Option<SocketAddr>> {
        self.follow_socket(base, base.host(call.caller)?.descriptor())
    }

    fn follow_socket(&self, base: &Base, host: &HostFd) -> Result<Option<SocketAddr>> {
        let own = name::to_inet(&socket::own_name(host)?, base.kind.domain).filter(|own| own.port() != 0);
        let is_ipv6_only = base.kind.domain == AF_INET6 && socket::get_int(host, SOL_IPV6, IPV6_V6ONLY)? != 0;
        let mut place = self.place.lock();
        if place.own == own {
            return Ok(own);
        }
        (place.own, place.binding) = (own, None);
        let earlier = place.proxied.take();
        match (self.link, own.filter(|_| !place.needs_kernel)) {
            (Access::Direct(link), Some(own)) => {
                place.binding = Some(link.bind(own, is_ipv6_only, cookie(host, SO_COOKIE)?, &self.inbox)?);
            }
            (Access::Proxied(link), Some(own)) => {
                drop((place, earlier));
                let proxied = link.bind((host, own), &self.inbox)?.map(Arc::new);
                let mut place = self.place.lock();
                if place.own == Some(own) && !place.needs_kernel {
                    place.proxied = proxied.clone();
                }
            }
            (_, None) => drop(place),
        }
        Ok(own)
    }

    /// The address to send to `to` from, if the way is through the link. The socket gets a port if it has none.
    fn source_for(
        &self,
        base: &Base,
        call: &Call,
        wished: Option<IpAddr>,
        to: SocketAddr,
    ) -> Result<Option<SocketAddr>> {
        let (own, needs_kernel) = {
            let place = self.place.lock();
            (place.own, place.needs_kernel)
        };
        let is_refused = to.is_ipv4() && base.options.lock().other(SOL_IPV6, IPV6_V6ONLY).is_some_and(|it| it != 0);
        let source = self.link.source_for(wished.or(own.map(|own| own.ip())), to)?.filter(|_| !is_refused);
        let reason = needs_kernel.then_some("a UDP socket has an option that only the kernel has");
        let Some(source) = source.filter(|_| options::allow_bypass(reason)) else { return Ok(None) };
        let own = match own {
            Some(own) => own,
            None => {
                let any = (wildcard(base.kind.domain == AF_INET), 0).into();
                // If this fails because another thread has bound the socket, that name serves.
                let outcome = OnHost.bind(base, call, &name::from_inet(any, base.kind.domain));
                self.follow_name(base, call)?.ok_or(outcome.err().unwrap_or(EINVAL))?
            }
        };
        let is_served = matches!(self.link, Access::Direct(_)) || self.proxied().is_some_and(|it| !it.has_lapsed());
        Ok(is_served.then(|| (source, own.port()).into()))
    }

    /// The ends for a datagram, if it is to go through the link.
    fn route(&self, base: &Base, call: &Call, extra: Option<&Outgoing>) -> Result<Option<[SocketAddr; 2]>> {
        let (named, control) = extra.map_or((None, &[][..]), |extra| (extra.to.as_ref(), &extra.control[..]));
        let parse = |name: &Name| name::to_inet(name, base.kind.domain).or_else(|| name::to_inet(name, AF_INET));
        let to = named.map_or_else(|| self.inbox.mail.lock().ends.map(|[_, peer]| peer), parse);
        let (Some(to), wished) = (to, control.iter().find_map(source_in)) else { return Ok(None) };
        let is_plain = !call.has(MSG_MORE | MSG_OOB) && control.iter().all(|message| source_in(message).is_some());
        let reason = (!is_plain).then_some("a datagram has a flag or control message that only the kernel has");
        let from = self.source_for(base, call, wished.filter(|ip| !ip.is_unspecified()), to)?;
        Ok(from.filter(|_| options::allow_bypass(reason)).map(|from| [from, to]))
    }

    fn take(&self, base: &Base, flags: u32, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        let mut mail = self.inbox.mail.lock();
        if let Some(errno) = mail.error.take() {
            return Err(errno);
        }
        let datagram = mail.front().ok_or(EAGAIN)?;
        let (length, copied) = (datagram.payload.len(), sink.put(&datagram.payload));
        if let Some(extra) = extra {
            extra.from = name::from_inet(scoped(datagram.remote), base.kind.domain);
            extra.flags = if copied.is_ok_and(|count| count < length) { MSG_TRUNC } else { 0 };
            self.describe(datagram, &base.options.lock(), extra);
        }
        if flags & MSG_PEEK == 0 {
            mail.pop();
            drop(mail);
            self.proxied().inspect(|proxied| proxied.note_read());
        }
        copied.map(|count| if flags & MSG_TRUNC != 0 { length } else { count })
    }

    /// Adds the control messages that say where a datagram came in, if they are asked for.
    fn describe(&self, datagram: &Datagram, options: &Options, extra: &mut Incoming) {
        let (index, is_on) =
            (self.link.index().to_ne_bytes(), |level, name| options.other(level, name).is_some_and(|it| it != 0));
        let ipv6 = match datagram.local.ip() {
            IpAddr::V4(ip) if is_on(SOL_IP, IP_PKTINFO) => {
                let data = [index, ip.octets(), ip.octets()].concat();
                extra.control.push(Control::Plain { level: SOL_IP, kind: IP_PKTINFO, data });
                ip.to_ipv6_mapped()
            }
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        if is_on(SOL_IPV6, IPV6_RECVPKTINFO) {
            let data = [&ipv6.octets()[..], &index].concat();
            extra.control.insert(0, Control::Plain { level: SOL_IPV6, kind: IPV6_PKTINFO, data });
        }
    }
}

/// The source address that a control message asks for, if that is what it is.
fn source_in<T>(message: &Control<T>) -> Option<IpAddr> {
    match message {
        Control::Plain { level: SOL_IP, kind: IP_PKTINFO, data } => Some((*data.get(4..)?.first_chunk::<4>()?).into()),
        Control::Plain { level: SOL_IPV6, kind: IPV6_PKTINFO, data } => {
            Some(IpAddr::from(*data.first_chunk::<16>()?).to_canonical())
        }
        _ => None,
    }
}

impl Protocol for Udp {
    fn bind(&self, base: &Base, call: &Call, name: &Name) -> Result<()> {
        OnHost.bind(base, call, name)?;
        self.follow_name(base, call).map(drop)
    }

    fn connect(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        let to = name::to_inet(name, base.kind.domain).or_else(|| name::to_inet(name, AF_INET));
        // A kernel that does not share the link knows no way to the peer.
        let from = to.filter(|_| !self.link.has_kernel()).map(|to| self.source_for(base, call, None, to));
        let from = match from.transpose()?.flatten() {
            None => OnHost.connect(base, call, name).and_then(|()| self.follow_name(base, call))?,
            from => from,
        };
        self.inbox.mail.lock().ends = from.zip(to).map(Into::into);
        self.proxied().inspect(|proxied| proxied.follow_inbox());
        Ok(())
    }

    fn send(&self, base: &Base, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        let Some([from, to]) = self.route(base, call, extra.as_deref())? else {
            let count = OnHost.send(base, call, source, extra)?;
            let is_named = self.place.lock().own.is_some();
            return if is_named { Ok(count) } else { self.follow_name(base, call).map(|_| count) };
        };
        let pending = self.inbox.mail.lock().error.take();
        if let Some(errno) = pending.or(self.place.lock().is_write_shut.then_some(EPIPE)) {
            return Err(errno);
        }
        if source.remaining() > u16::MAX.into() {
            return Err(EMSGSIZE);
        }
        let (mut payload, options) = (Vec::new(), options::for_packets(&base.options.lock()));
        source.append_to(&mut payload, usize::MAX)?;
        loop {
            let outcome = match (self.link, self.proxied()) {
                (Access::Direct(link), _) => link.send_datagram(from, to, &payload, &options),
                // Without its place the datagram is lost, as if it had been sent a moment earlier.
                (_, proxied) => proxied.map_or(Ok(()), |it| it.send(call, from.ip(), to, &payload, options)),
            };
            match outcome {
                Err(ENOBUFS) => call.pause()?,
                outcome => return outcome.map(|()| payload.len()),
            }
        }
    }

    fn receive(
        &self,
        base: &Base,
        call: &mut Call,
        sink: &mut Sink,
        mut extra: Option<&mut Incoming>,
    ) -> Result<usize> {
        if call.has(MSG_ERRQUEUE | MSG_OOB) {
            return OnHost.receive(base, call, sink, extra);
        }
        let (host, caller, flags) = (base.host(call.caller)?, call.caller, call.flags);
        if let Access::Direct(link) = self.link {
            link.queues.iter().for_each(|queue| queue.alarm.note_user());
        }
        // `None` means that a datagram waits in the first domain.
        let mut attempt = || {
            let from_host = |sink: &mut Sink, extra: Option<&mut Incoming>| {
                host.unless_quiet(|| host.try_receive(caller, flags, sink, extra))
            };
            // A peek and the read after it must see the same datagram, so the host goes first only for a read.
            if host.has_turn()
                && let Ok(count) = from_host(sink, extra.as_deref_mut())
            {
                return Ok(Some(count));
            }
            match self.take(base, flags, sink, extra.as_deref_mut()) {
                Err(EAGAIN) if self.proxied().is_some_and(|proxied| proxied.is_ready()) => Ok(None),
                Err(EAGAIN) => host.end_if_shut(flags, from_host(sink, extra.as_deref_mut())).map(Some),
                result => result.inspect(|_| host.set_bystander(flags & MSG_PEEK == 0)).map(Some),
            }
        };
        loop {
            match call.wait(&base.queue, Events::IN, &mut attempt)? {
                Some(count) => return Ok(count),
                None => self.proxied().map_or(Ok(()), |proxied| proxied.fetch())?,
            }
        }
    }

    fn shutdown(&self, base: &Base, call: &Call, how: u32) -> Result<()> {
        self.place.lock().is_write_shut |= how != SHUT_RD;
        OnHost.shutdown(base, call, how)
    }

    fn own_name(&self, base: &Base, call: &Call) -> Result<Name> {
        let ends = self.inbox.mail.lock().ends.filter(|_| !self.link.has_kernel());
        ends.map_or_else(|| OnHost.own_name(base, call), |[own, _]| Ok(name::from_inet(own, base.kind.domain)))
    }

    fn peer_name(&self, base: &Base, call: &Call) -> Result<Name> {
        let ends = self.inbox.mail.lock().ends.filter(|_| !self.link.has_kernel());
        ends.map_or_else(|| OnHost.peer_name(base, call), |[_, peer]| Ok(name::from_inet(peer, base.kind.domain)))
    }

    fn readiness(&self, base: &Base, wanted: Events) -> Events {
        let mut events = OnHost.readiness(base, wanted);
        let (is_ready, mail) = (self.proxied().is_some_and(|proxied| proxied.is_ready()), self.inbox.mail.lock());
        events |= if is_ready || mail.front().is_some() { Events::READABLE } else { Events::empty() };
        events | if mail.error.is_some() { Events::ERR } else { Events::empty() }
    }

    fn report(&self, _base: &Base, level: u32, name: u32) -> Option<Vec<u8>> {
        let errno = ((level, name) == (SOL_SOCKET, SO_ERROR)).then(|| self.inbox.mail.lock().error.take())??;
        Some(errno.number().to_ne_bytes().to_vec())
    }

    fn count(&self, _base: &Base, request: u32) -> Option<Result<usize>> {
        let is_wanted = request == FIONREAD && self.inbox.mail.lock().front().is_none();
        if let Some(Err(errno)) = self.proxied().filter(|it| is_wanted && it.is_ready()).map(|it| it.fetch()) {
            return Some(Err(errno));
        }
        self.inbox.mail.lock().front().filter(|_| request == FIONREAD).map(|datagram| Ok(datagram.payload.len()))
    }

    fn configure(&self, _base: &Base, options: &Options) {
        let size = options.other(SOL_SOCKET, SO_RCVBUF).map(|size| (2 * size.max(1024) as usize).min(MOST_CAPACITY));
        self.inbox.mail.lock().capacity = size.unwrap_or(USUAL_CAPACITY);
        self.proxied().inspect(|proxied| proxied.follow_inbox());
        if KERNEL_OPTIONS.iter().any(|&(level, name)| options.other(level, name).is_some_and(|value| value != 0)) {
            self.share();
        }
    }

    fn share_on_link(&self, _base: &Base, _call: &Call) -> Result<Option<OnLink>> {
        Ok((!self.place.lock().needs_kernel).then_some(OnLink::Port))
    }

    fn alias(&self) -> Option<[SocketAddr; 2]> {
        self.inbox.mail.lock().ends
    }

    fn share(&self) {
        let mut place = self.place.lock();
        place.needs_kernel = true;
        let (binding, proxied) = (place.binding.take(), place.proxied.take());
        drop(place);
        binding.inspect(|binding| binding.release());
        proxied.inspect(|proxied| proxied.give_way());
    }
}
