//! The choice of a transport for a new connection.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use sinter_control::options::Local;
use sinter_control::report::Transport;
use sinter_machine::sys::socket::{self, Name};

use super::probe::{Finding, Probe};
use super::verdict::{self, Clearance, Likeness, Verdict};
use super::{Bound, Listener, table};
use crate::abi::Result;
use crate::abi::errno::{EADDRINUSE, EADDRNOTAVAIL, EINPROGRESS};
use crate::net::transport::host::stream::HostStream;
use crate::net::transport::local::ports::{Pool, Source};
use crate::net::transport::local::tcp::{Addresses, Connection, HeldPort};
use crate::net::transport::namespace::PortRange;
use crate::net::transport::stream::Stream;
use crate::net::{Base, Call, Opt, bypass, name, namespace, opening};
use crate::observe::Role;

/// A client's end, and whether its connection is made already.
pub(super) type Started = (Arc<dyn Stream>, bool);

/// Why a connection goes through the kernel.
type Reason = &'static str;
const OUTSIDE: Reason = "the server is outside the pod";
const UNCLEARED: Reason = "the kernel does not deliver it straight to a listener of the pod";

/// What a guest asks of `connect`.
pub(super) struct Dial<'a> {
    base: &'a Base,
    name: &'a Name,
    bound: Option<SocketAddr>,
    likeness: Likeness,
    /// Why the client cannot have a local connection.
    obstacle: Option<Reason>,
}

impl<'a> Dial<'a> {
    /// `to` is the address in `name`.
    pub fn new(base: &'a Base, bound: Option<Bound>, name: &'a Name, to: SocketAddr) -> Self {
        let bound_ip = bound.map(|bound| bound.address.ip()).filter(|ip| !ip.is_unspecified());
        let port = bound.map(|bound| bound.address.port()).filter(|&port| port != 0);
        let (to, options) = (destination(to, bound_ip), base.options.lock());
        let reuse = [Opt::ReuseAddress, Opt::ReusePort].map(|option| options.is_on(option));
        let obstacle = match namespace::reach() {
            Local::Off if !bypass::is_private_address(to.ip()) => Some("local connections are turned off"),
            _ if to.is_ipv4() && options.is_on(Opt::Ipv6Only) => Some("the socket is for IPv6 only"),
            _ if bound_ip.is_some_and(|ip| ip.is_ipv4() != to.is_ipv4()) => Some("the addresses are of two families"),
            _ if port.is_some() && reuse != [false; 2] => Some("the client may share its port with other sockets"),
            _ if base.existing_host().is_some_and(|host| host.is_shared()) => {
                Some("the client was passed out of the pod")
            }
            _ => options.needs_kernel(Transport::Local),
        };
        let likeness = Likeness {
            to,
            from: (bound_ip, port.filter(|_| bound.is_some_and(|bound| bound.is_port_chosen))),
            domain: base.kind.domain,
            owner: base.owner,
            groups: base.creator.as_ref().map_or_else(Vec::new, |creator| creator.groups.clone()),
            marks: options.packet_marks(),
            reuse,
        };
        Self { base, name, bound: bound.map(|bound| bound.address), likeness, obstacle }
    }

    pub fn start(&self, call: &mut Call) -> Result<Started> {
        match self.recall() {
            Some(Verdict::Local(clearance)) => self.connect_locally(call, &clearance),
            _ => opening::route(call, |_| table::find_listener(self.likeness.to), |call, it| self.choose(call, it)),
        }
    }

    fn recall(&self) -> Option<Verdict> {
        self.obstacle.is_none().then(|| verdict::recall(&self.likeness))?
    }

    /// Starts a connection that has no clearance. `listener` is the pod's for its destination.
    fn choose(&self, call: &Call, listener: Option<Arc<Listener>>) -> Result<Started> {
        let to = self.likeness.to;
        if listener.is_some() && self.obstacle.is_none() && bypass::is_private_address(to.ip()) {
            // The kernel has no way to the pod's address on a memif link, and so no say.
            let client = (self.likeness.from.0.unwrap_or(to.ip()), 0).into();
            return self.connect_locally(call, &self.clear(Finding { client, server: to, is_tracked: false }));
        }
        if let Some(stream) = bypass::access().map_or(Ok(None), |link| link.connect(self.base, self.bound, to))? {
            stream.attach(self.base, call.caller);
            return Ok((stream, false));
        }
        let obstacle = listener.map_or(Some(OUTSIDE), |listener| self.obstacle.or(server_obstacle(&listener, to)));
        match obstacle {
            None => self.probe(call, UNCLEARED),
            Some(reason) if verdict::follows_redirects() && self.obstacle.is_none() => self.probe(call, reason),
            Some(reason) => self.connect_on_host(call, reason),
        }
    }

    /// Starts the connection through the kernel, and makes it a local one if it arrives in the pod.
    fn probe(&self, call: &Call, reason: Reason) -> Result<Started> {
        let (to, host) = (self.likeness.to, self.base.host(call.caller)?);
        let probe = self.recall().is_none().then(|| Probe::begin(call.caller)).flatten();
        // The probe that this one has waited for may have been of its like.
        let probe = match (self.recall(), probe) {
            (Some(Verdict::Local(clearance)), _) => return self.connect_locally(call, &clearance),
            (None, Some(probe)) => probe,
            _ => return self.connect_on_host(call, reason),
        };
        let mut listeners =
            if verdict::follows_redirects() { table::listeners() } else { table::listeners_on(to.port()) };
        listeners.retain(|listener| listener.needs_kernel().is_none() && may_be_reached(listener.address().ip()));
        let connect = || start_on_host(self.base, call, self.name, reason);
        match probe.run((host, self.base.kind.domain), to, &listeners, connect)? {
            (_, Some(finding)) => self.connect_locally(call, &self.clear(finding)),
            (is_done, None) => {
                verdict::remember(self.likeness.clone(), Verdict::Kernel);
                adopt_host_connection(self.base, call, is_done)
            }
        }
    }

    /// Lets connections like this one be local.
    fn clear(&self, Finding { client: mut source, server, is_tracked }: Finding) -> Arc<Clearance> {
        source.set_port(0);
        let ports = Pool::new(Source { address: source, reuse: self.likeness.reuse }, server, PortRange::read());
        let clearance = Arc::new(Clearance { source, server, is_tracked, ports });
        verdict::remember(self.likeness.clone(), Verdict::Local(clearance.clone()));
        clearance
    }

    fn connect_locally(&self, call: &Call, clearance: &Clearance) -> Result<Started> {
        let &Clearance { source: mut client, server, is_tracked, .. } = clearance;
        let own_port = self.own_port();
        let Some(listener) = table::find_listener(server) else { return self.connect_on_host(call, OUTSIDE) };
        if let Some(reason) = server_obstacle(&listener, server) {
            return self.connect_on_host(call, reason);
        }
        let leased = || clearance.ports.lease(call).map(|lease| (lease.number(), HeldPort::Leased(lease)));
        let Some((number, port)) = own_port.or_else(leased) else {
            return self.connect_on_host(call, "local connections hold their share of the ports");
        };
        client.set_port(number);
        let addresses = Addresses { client, server, dialed: self.likeness.to, is_tracked };
        let connection = Connection::new(addresses, port, self.base.queue.clone());
        let stream = connection.client();
        self.base.set_on_host(false);
        stream.attach(self.base, call.caller);
        listener.receive(connection);
        Ok((stream, false))
    }

    /// The port that the client is bound to.
    fn own_port(&self) -> Option<(u16, HeldPort)> {
        let (bound, host) = (self.bound.filter(|bound| bound.port() != 0)?, self.base.existing_host()?);
        // A port that the kernel picked is taken back when a connection ends, as a probe's does.
        let outcome = socket::bind(host.descriptor(), &name::from_inet(bound, self.base.kind.domain));
        (outcome != Err(EADDRINUSE)).then(|| (bound.port(), HeldPort::Bound(host.clone())))
    }

    fn connect_on_host(&self, call: &Call, reason: Reason) -> Result<Started> {
        table::listeners_on(self.likeness.to.port()).iter().for_each(|listener| listener.expect_host_client());
        connect_on_host(self.base, call, self.name, reason)
    }
}

/// Linux takes a wildcard destination for the client's own IPv4 address, or else for loopback.
fn destination(mut to: SocketAddr, bound_ip: Option<IpAddr>) -> SocketAddr {
    if to.ip().is_unspecified() {
        let loopback = if to.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() };
        to.set_ip(bound_ip.filter(|ip| ip.is_ipv4() && to.is_ipv4()).unwrap_or(loopback));
    }
    to
}

/// Whether `--local` lets local connections go to this address, or to some that this wildcard stands for.
fn may_be_reached(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified() || namespace::reach() == Local::All || bypass::is_private_address(ip)
}

/// Why `listener` cannot take a local connection at the address `at`.
fn server_obstacle(listener: &Listener, at: SocketAddr) -> Option<Reason> {
    if may_be_reached(at.ip()) { listener.needs_kernel() } else { Some("the address is not a loopback one") }
}

/// Starts a connection through the kernel.
pub(super) fn connect_on_host(base: &Base, call: &Call, name: &Name, reason: Reason) -> Result<Started> {
    adopt_host_connection(base, call, start_on_host(base, call, name, reason)?)
}

/// Has the host socket start its connection, and says whether that is made already.
fn start_on_host(base: &Base, call: &Call, name: &Name, reason: Reason) -> Result<bool> {
    let host = base.host(call.caller)?;
    host.explain(Role::Client, reason);
    let outcome = match host.try_connect(call, name) {
        Err(EADDRNOTAVAIL) if verdict::release_idle_ports() => host.try_connect(call, name),
        outcome => outcome,
    };
    if outcome == Err(EINPROGRESS) { Ok(false) } else { outcome.map(|()| true) }
}

fn adopt_host_connection(base: &Base, call: &Call, is_done: bool) -> Result<Started> {
    let host = base.host(call.caller)?;
    let stream = Arc::new(HostStream { host: host.clone() });
    stream.attach(base, call.caller);
    host.introduce()?;
    Ok((stream, is_done))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_destination_is_the_machine_itself() {
        let resolve = |to: &str, bound: Option<&str>| {
            alloc::format!("{}", destination(to.parse().unwrap(), bound.map(|ip| ip.parse().unwrap())))
        };
        assert_eq!(resolve("0.0.0.0:80", None), "127.0.0.1:80");
        assert_eq!(resolve("0.0.0.0:80", Some("127.0.0.6")), "127.0.0.6:80");
        assert_eq!(resolve("[::]:80", Some("2001:db8::1")), "[::1]:80");
        assert_eq!(resolve("192.0.2.1:80", Some("127.0.0.6")), "192.0.2.1:80");
    }
}
