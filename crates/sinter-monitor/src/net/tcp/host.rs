//! TCP through the kernel.

use alloc::sync::Arc;
use core::net::SocketAddr;

use sinter_machine::HostFd;
use sinter_machine::sys::socket::{self, Name};

use super::{Status, Stream};
use crate::abi::errno::EISCONN;
use crate::abi::{Errno, Events, Result, Sink, Source};
use crate::identity::Caller;
use crate::net::host::HostSocket;
use crate::net::{Base, Call, Incoming, Options, Outgoing, name};

/// A connection of the socket's own host socket, which also answers for its names, options and ioctls.
pub(super) struct HostStream {
    pub host: Arc<HostSocket>,
    /// Whether the other end is known to be outside the pod, so that calls may be gathered.
    pub leaves_pod: bool,
}

impl Stream for HostStream {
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
        self.host.shutdown(how)
    }

    fn ends(&self) -> Option<[SocketAddr; 2]> {
        None
    }

    fn status(&self) -> Option<Status> {
        None
    }

    fn take_error(&self) -> Option<Errno> {
        self.host.take_error()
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
        if self.leaves_pod {
            self.host.start_gathering(&base.options.lock());
        }
    }

    /// Options are set on the host socket as they are given.
    fn configure(&self, options: &Options) {
        self.host.follow_options(options);
    }

    /// The host socket closes with the socket, and its own `SO_LINGER` decides how.
    fn close(&self, reset: bool) {
        self.host.release(reset);
    }
}

/// Ends whatever connection the host socket has, so that it can make another.
pub(super) fn disconnect(host: &HostSocket) -> Result<()> {
    socket::connect(host.descriptor(), &name::unspecified())
}
