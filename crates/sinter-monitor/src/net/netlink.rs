//! Netlink sockets. They are the host's, but for the number that one gets when it does not choose its own.

use alloc::vec::Vec;
use core::mem::offset_of;

use linux_raw_sys::net::AF_NETLINK;
use linux_raw_sys::netlink::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM, nlmsghdr};
use sinter_machine::sys::socket::{self, Name};
use zerocopy::IntoBytes;

use super::protocol::OnHost;
use super::{Base, Call, Outgoing, Protocol, tcp};
use crate::abi::errno::EADDRINUSE;
use crate::abi::{Pid, Result, Source};

/// Linux gives such a socket its process's id if that is free, and programs check replies against it. The host would
/// give it the space's.
pub struct Netlink;

/// The number in a `sockaddr_nl`, and its groups.
fn parts(name: &Name) -> Option<(&[u8], &[u8])> {
    name.as_bytes().get(4..12).filter(|_| name.family() == Some(AF_NETLINK)).map(|rest| rest.split_at(4))
}

fn named(pid: Pid, groups: &[u8]) -> Name {
    Name::new(&[&(AF_NETLINK as u16).to_ne_bytes(), &[0; 2], pid.as_bytes(), groups])
}

fn is_unnumbered(name: &Name) -> bool {
    parts(name).is_some_and(|(number, _)| number == [0; 4])
}

impl Netlink {
    /// Gives the socket a number, as its first use does.
    fn number(&self, base: &Base, call: &Call) -> Result<()> {
        let own = socket::own_name(base.host(call.caller)?.descriptor())?;
        if is_unnumbered(&own) { self.bind(base, call, &own) } else { Ok(()) }
    }
}

impl Protocol for Netlink {
    fn bind(&self, base: &Base, call: &Call, name: &Name) -> Result<()> {
        let wants_any = is_unnumbered(name) && is_unnumbered(&OnHost.own_name(base, call)?);
        match parts(name)
            .filter(|_| wants_any)
            .map(|(_, groups)| OnHost.bind(base, call, &named(call.caller.pid, groups)))
        {
            None | Some(Err(EADDRINUSE)) => OnHost.bind(base, call, name),
            Some(outcome) => outcome,
        }
    }

    fn connect(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        self.number(base, call).and_then(|()| OnHost.connect(base, call, name))
    }

    fn send(&self, base: &Base, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        let may_change = may_change_network(base.kind.protocol, source);
        let count = self.number(base, call).and_then(|()| OnHost.send(base, call, source, extra))?;
        if may_change {
            tcp::forget_verdicts();
        }
        Ok(count)
    }
}

/// Whether a request may change firewall rules, routes or interfaces. The kernel acts on it before the send returns.
fn may_change_network(protocol: u32, request: &Source) -> bool {
    /// A routing message's type ends in these two bits if it only asks.
    const GET: u8 = 2;
    if protocol != NETLINK_ROUTE {
        return matches!(protocol, NETLINK_NETFILTER | NETLINK_XFRM);
    }
    let (mut header, kind) = (Vec::new(), offset_of!(nlmsghdr, nlmsg_type));
    let copied = match request {
        Source::Guest(spans) => Source::Guest(&mut spans.to_vec()).append_to(&mut header, kind + 1),
        Source::Monitor(bytes) => Source::Monitor(bytes).append_to(&mut header, kind + 1),
    };
    copied.is_ok() && header.get(kind).is_some_and(|kind| kind & 3 != GET)
}
