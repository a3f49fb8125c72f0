//! TCP through the kernel.

use alloc::sync::Arc;
use core::net::SocketAddr;

use sinter_control::report::Transport;
use sinter_machine::HostFd;
use sinter_machine::sys::socket::{self, Name};

use super::HostSocket;
use super::shared;
use crate::abi::errno::EISCONN;
use crate::abi::{Errno, Events, Result, Sink, Source};
use crate::identity::Caller;
use crate::net::transport::status::Status;
use crate::net::transport::stream::Stream;
use crate::net::{Base, Call, Incoming, Options, Outgoing, name};

/// A connection of the socket's own host socket, which also answers for its names, options and ioctls.
pub(in crate::net) struct HostStream {
    pub host: Arc<HostSocket>,
}

impl Stream for HostStream {
    fn transport(&self) -> Transport {
        Transport::Host
    }

    fn send(&self, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        self.host.send(call, source, extra)
    }

    fn send_cached(&self, call: &mut Call, file: &HostFd, offset: u64, length: usize) -> Option<Result<usize>> {
        self.host.send_file(call, file, offset, length)
    }

    fn receive(&self, call: &mut Call, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        self.host.receive(call, sink, extra)
    }

    fn readiness(&self, wanted: Events) -> Events {
        self.host.readiness(wanted)
    }

    fn shutdown(&self, how: u32) -> Result<()> {
        let outcome = self.host.shut_down(how);
        self.host.cache.stop();
        outcome
    }

    fn ends(&self) -> Option<[SocketAddr; 2]> {
        None
    }

    fn status(&self) -> Option<Status> {
        None
    }

    fn take_error(&self) -> Option<Errno> {
        None
    }

    fn is_connecting(&self) -> bool {
        // A connection whose buffer is full is not writable either, but it has a peer.
        self.host.readiness(Events::OUT).is_empty() && socket::peer_name(self.host.descriptor()).is_err()
    }

    fn outcome(&self, call: &Call) -> Result<()> {
        // A second `connect` collects the outcome of the first. It does not look at the address, only at its length.
        let any = Name::new(&[&(linux_raw_sys::net::AF_INET as u16).to_ne_bytes(), &[0; 26]]);
        self.host.try_connect(call, &any).or_else(|errno| if errno == EISCONN { Ok(()) } else { Err(errno) })
    }

    fn attach(&self, base: &Base, _caller: &Caller) {
        base.set_on_host(true);
        self.host.start_cache(&base.options.lock());
    }

    /// Options are set on the host socket as they are given.
    fn configure(&self, options: &Options) {
        self.host.note_options(options);
    }

    /// The host socket closes with the socket, and its own `SO_LINGER` decides how.
    fn close(&self, _reset: bool) {
        self.host.cache.stop();
    }
}

/// Ends whatever connection the host socket has, so that it can make another.
pub(in crate::net) fn disconnect(host: &HostSocket) -> Result<()> {
    host.cache.stop();
    shared::disconnect(host);
    socket::connect(host.descriptor(), &name::unspecified())
}
