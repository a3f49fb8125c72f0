//! What differs between kinds of sockets.

use alloc::vec::Vec;

use linux_raw_sys::general::O_RDWR;
use linux_raw_sys::net::{IP_FREEBIND, SHUT_RDWR, SOL_IP};
use sinter_control::report::Transport;
use sinter_machine::HostFd;
use sinter_machine::sys::socket::{self, Name};

use super::handover::OnLink;
use super::options::Options;
use super::{Base, Call, Incoming, Outgoing, Socket, bypass, name};
use crate::abi::{Events, Result, Sink, Source};
use crate::file::OpenFile;
use crate::observe::Role;

/// A socket's protocol. What it leaves out is done by the host socket.
pub trait Protocol: Send + Sync + 'static {
    /// `bind`.
    fn bind(&self, base: &Base, call: &Call, name: &Name) -> Result<()> {
        let host = base.host(call.caller)?;
        if name::to_inet(name, base.kind.domain).is_some_and(|own| bypass::is_private_address(own.ip())) {
            // The kernel does not know the address, and is only to hold the name.
            socket::set_int(host.descriptor(), SOL_IP, IP_FREEBIND, 1)?;
        }
        bypass::proxy::frontend::settle();
        call.bind(host.descriptor(), name)
    }

    /// `connect`.
    fn connect(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        base.host(call.caller)?.connect(call, name)
    }

    /// `listen`.
    fn listen(&self, base: &Base, call: &Call, backlog: i32) -> Result<()> {
        let host = base.host(call.caller)?;
        call.on_host(|| socket::listen(host.descriptor(), backlog))
    }

    /// `accept`: the new socket, and its peer's name.
    fn accept(&self, base: &Base, call: &mut Call) -> Result<(OpenFile, Name)> {
        let (host, caller) = (base.host(call.caller)?, call.caller);
        let (accepted, name) = call.wait_in_turn(&base.queue, || host.accept())?;
        accepted.explain(Role::Server, "the listener came from outside the pod");
        Ok((Socket::open(base.child(caller, accepted.queue().clone()).backed_by(accepted), OnHost, O_RDWR), name))
    }

    /// Sends a datagram, or as much of a stream as there is room for. It waits only until it can send some.
    fn send(&self, base: &Base, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        base.host(call.caller)?.send(call, source, extra)
    }

    /// Like [`Protocol::send`], with bytes that are read from a file straight into the socket's buffer. `None` if the
    /// protocol has no such way, or the host would have to wait for the file.
    fn send_cached(&self, _call: &mut Call, _file: &HostFd, _offset: u64, _length: usize) -> Option<Result<usize>> {
        None
    }

    /// Receives a datagram, or as much of a stream as has come. It waits only until there is some.
    fn receive(&self, base: &Base, call: &mut Call, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        base.host(call.caller)?.receive(call, sink, extra)
    }

    /// `shutdown`. `how` is at most [`SHUT_RDWR`].
    fn shutdown(&self, base: &Base, call: &Call, how: u32) -> Result<()> {
        let host = base.host(call.caller)?;
        let outcome = host.shut_down(how.min(SHUT_RDWR));
        if !base.kind.is_tcp() {
            host.note_shutdown();
        }
        outcome
    }

    /// `getsockname`.
    fn own_name(&self, base: &Base, call: &Call) -> Result<Name> {
        socket::own_name(base.host(call.caller)?.descriptor())
    }

    /// `getpeername`.
    fn peer_name(&self, base: &Base, call: &Call) -> Result<Name> {
        socket::peer_name(base.host(call.caller)?.descriptor())
    }

    /// As [`File::readiness`](crate::file::File::readiness).
    fn readiness(&self, base: &Base, wanted: Events) -> Events {
        base.existing_host().map_or(Events::ERR, |host| host.readiness(wanted))
    }

    /// The value of an option that tells the socket's state, unless the host knows it.
    fn report(&self, _base: &Base, _level: u32, _name: u32) -> Option<Vec<u8>> {
        None
    }

    /// The answer to `FIONREAD` or one of its kin, unless the host knows it.
    fn count(&self, _base: &Base, _request: u32) -> Option<Result<usize>> {
        None
    }

    /// Whether the socket is connected, and not through the kernel.
    fn skips_kernel(&self) -> bool {
        false
    }

    /// What carries the connection of a TCP socket that has one.
    fn transport(&self) -> Option<Transport> {
        None
    }

    /// Whether whole messages can reach the socket without passing the kernel, and so any filter.
    fn takes_local_messages(&self) -> bool {
        false
    }

    /// An option has changed.
    fn configure(&self, _base: &Base, _options: &Options) {}

    /// Makes the kernel carry its connection, or those that wait for it, since another domain is to hold it too.
    fn hand_over(&self, _base: &Base, _call: &Call) -> Result<()> {
        Ok(())
    }

    /// Comes before [`Protocol::hand_over`] for a process that moves, and takes its place if the socket stays on the link.
    fn share_on_link(&self, _base: &Base, _call: &Call) -> Result<Option<OnLink>> {
        Ok(None)
    }

    /// For a listener that was handed over: takes the clients that wait for it and that the kernel has no way to queue.
    fn export_waiting(&self, _base: &Base) -> Vec<HostFd> {
        Vec::new()
    }

    /// For a TCP connection that was handed over, or a connected UDP socket on the link: its addresses, its own first.
    fn alias(&self) -> Option<[core::net::SocketAddr; 2]> {
        None
    }

    /// For a Unix connection that was handed over: what the kernel's would get wrong.
    fn unix_alias(&self) -> Option<super::unix::Alias> {
        None
    }

    /// The socket is about to be passed out of the pod, as its host socket.
    fn share(&self) {}

    /// The last close. It must not wait.
    fn close(&mut self, _options: &Options) {}
}

/// The protocol of a socket that is the host's in everything.
pub struct OnHost;

impl Protocol for OnHost {}
