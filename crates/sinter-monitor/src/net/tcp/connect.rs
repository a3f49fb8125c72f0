//! `connect`: the choice of a transport, and the wait for the handshake.

use alloc::sync::Arc;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use linux_raw_sys::net::{AF_UNSPEC, MSG_DONTWAIT};
use sinter_control::options::Local;
use sinter_machine::sys::socket::{self, Name};

use super::host::{self, HostStream};
use super::redirect::Hold;
use super::{Listener, Phase, Stream, Tcp, redirect, table};
use crate::abi::errno::{EAGAIN, EALREADY, ECONNREFUSED, EINPROGRESS, EISCONN};
use crate::abi::{Errno, Events, Result, Source};
use crate::net::protocol::OnHost;
use crate::net::{Base, Call, Opt, Outgoing, Protocol, bypass, name, namespace, opening};
use crate::observe::Role;

const MSG_FASTOPEN: u32 = 0x2000_0000;

/// A way to a listener inside the pod.
struct LocalRoute {
    listener: Arc<Listener>,
    /// With port 0 if the socket has none yet.
    from: SocketAddr,
    to: SocketAddr,
}

/// What a guest asks of `connect`.
#[derive(Clone, Copy)]
struct Dial {
    /// The socket's address and port, as far as it is bound.
    from: (Option<IpAddr>, u16),
    to: SocketAddr,
}

/// A client's end, and whether its connection is made already.
type Started = (Arc<dyn Stream>, bool);

/// Why a connection does not stay inside the pod.
type Reason = &'static str;
const OUTSIDE: Reason = "the server is outside the pod";

fn bound_address(base: &Base) -> Option<SocketAddr> {
    name::to_inet(&socket::own_name(base.existing_host()?.descriptor()).ok()?, base.kind.domain)
}

impl Dial {
    fn new(base: &Base, mut to: SocketAddr) -> Self {
        let bound = bound_address(base);
        let bound_ip = bound.map(|bound| bound.ip()).filter(|ip| !ip.is_unspecified());
        if to.ip().is_unspecified() {
            let loopback = if to.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() };
            to.set_ip(bound_ip.filter(|ip| ip.is_ipv4() && to.is_ipv4()).unwrap_or(loopback));
        }
        Self { from: (bound_ip, bound.map_or(0, |bound| bound.port())), to }
    }

    fn origin(&self, base: &Base) -> redirect::Origin {
        (base.owner, self.from.0, self.to)
    }

    /// Makes the connection locally, to where the firewall is known to divert it. `None` if it is not.
    fn divert(&self, base: &Base, call: &Call) -> Option<Result<Started>> {
        let (source, to) = redirect::diversion(&self.origin(base))?;
        let LocalRoute { listener, from, to } =
            local_route(base, table::find_listener(to)?, Self { from: (Some(source), self.from.1), to }).ok()?;
        Some(listener.connect(base, call.caller, [from, to], self.to).map(|stream| (stream, false)))
    }

    /// Replaces a connection that has just been started through the kernel, if that has diverted it to the pod.
    fn reclaim(&self, base: &Base, call: &Call, started: Started) -> Result<Started> {
        let host = base.host(call.caller)?;
        if !redirect::intercept_diverted(base, host, self.origin(base)) {
            return Ok(started);
        }
        host::disconnect(host)?;
        // The listener can have closed meanwhile.
        self.divert(base, call).unwrap_or(Err(ECONNREFUSED))
    }

    fn start(self, base: &Base, call: &mut Call, name: &Name) -> Result<Started> {
        if let Some(diverted) = self.divert(base, call) {
            return diverted;
        }
        opening::route(call, |_| table::find_listener(self.to), |call, listener| self.reach(base, call, name, listener))
    }

    fn reach(self, base: &Base, call: &Call, name: &Name, listener: Option<Arc<Listener>>) -> Result<Started> {
        match listener.ok_or(OUTSIDE).and_then(|listener| local_route(base, listener, self)) {
            Ok(route) => connect_inside(base, call, name, route, self),
            Err(reason) => match connect_on_link(base, call, self.to)? {
                Some(stream) => Ok((stream, false)),
                None => {
                    let _hold = Hold::for_diversion(&self.origin(base));
                    self.reclaim(base, call, connect_on_host(base, call, name, reason)?)
                }
            },
        }
    }
}

fn local_route(base: &Base, listener: Arc<Listener>, dial: Dial) -> core::result::Result<LocalRoute, Reason> {
    let Dial { from: (bound_ip, port), to } = dial;
    let options = base.options.lock().clone();
    // The kernel has no way to the pod's address on a memif link.
    let private = Some(to.ip()).filter(|&ip| bypass::is_private_address(ip));
    let route = match private.map_or_else(namespace::reach, |_| Local::All) {
        Local::Off => Err("local connections are turned off"),
        Local::Loopback if !to.ip().is_loopback() => Err("the address is not a loopback one"),
        _ if to.is_ipv4() && options.get(base.kind, Opt::Ipv6Only) != 0 => Err("the socket is for IPv6 only"),
        _ if bound_ip.is_some_and(|ip| ip.is_ipv4() != to.is_ipv4()) => Err("the addresses are of two families"),
        _ => options.needs_kernel().or(listener.needs_kernel()).map_or(Ok(()), Err),
    };
    let source = route.and_then(|()| private.or_else(|| namespace::own_source_for(to.ip())).ok_or(OUTSIDE));
    let source = source.inspect_err(|_| listener.expect_host_client())?;
    Ok(LocalRoute { listener, from: (bound_ip.unwrap_or(source), port).into(), to })
}

impl Tcp {
    pub(super) fn connect_to(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        if name.family() == Some(AF_UNSPEC) {
            self.leave(true);
            base.queue.wake_all();
            return base.existing_host().map_or(Ok(()), |host| host::disconnect(host));
        }
        match self.phase() {
            Phase::Idle => {}
            Phase::Connecting(stream) => return self.finish(base, call, &stream, EALREADY),
            Phase::Listening(_) | Phase::Connected(_) => return Err(EISCONN),
        }
        let (stream, is_done) = match name::to_inet(name, base.kind.domain) {
            Some(to) => Dial::new(base, to).start(base, call, name),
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

/// Starts a connection through the pod's link, if it has one and that is the way.
fn connect_on_link(base: &Base, call: &Call, to: SocketAddr) -> Result<Option<Arc<dyn Stream>>> {
    let Some(bypass) = bypass::get() else { return Ok(None) };
    Ok(bypass.connect(base, bound_address(base), to)?.inspect(|stream| stream.attach(base, call.caller)))
}

/// Starts a connection to a listener of the pod, and says whether it is made already.
fn connect_inside(base: &Base, call: &Call, name: &Name, route: LocalRoute, dial: Dial) -> Result<Started> {
    let LocalRoute { listener, from, to } = route;
    let way = (base.owner, from.ip(), to);
    if redirect::is_suspect(&way) {
        let _hold = Hold::new();
        let started = connect_on_host(base, call, name, "a firewall rule may divert the connection")?;
        let host = base.host(call.caller)?;
        if !redirect::intercept(base, host, way) {
            listener.expect_host_client();
            return dial.reclaim(base, call, started);
        }
        host::disconnect(host)?;
    }
    Ok((listener.connect(base, call.caller, [from, to], to)?, false))
}

/// Starts a connection through the kernel, and says whether it is made already.
fn connect_on_host(base: &Base, call: &Call, name: &Name, reason: Reason) -> Result<Started> {
    let host = base.host(call.caller)?;
    host.explain(Role::Client, reason);
    let is_done = match host.try_connect(call, name) {
        Err(EINPROGRESS) => false,
        outcome => outcome.map(|()| true)?,
    };
    let stream = Arc::new(HostStream { host: host.clone(), leaves_pod: reason == OUTSIDE });
    stream.attach(base, call.caller);
    host.introduce()?;
    Ok((stream, is_done))
}
