//! What every socket has, whatever its protocol.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};

use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX, IPPROTO_TCP, IPPROTO_UDP, SOCK_DGRAM, SOCK_STREAM};
use sinter_machine::sys::socket;
use sinter_machine::{HostFd, Lock, Once};

use super::options::{Opt, Options};
use super::transport::host::HostSocket;
use super::transport::host::shared;
use super::transport::stream::Successor;
use crate::abi::{Errno, Events, Result};
use crate::identity::{Caller, Credentials};
use crate::observe::Role;
use crate::sched::host_call;
use crate::wait::WaitQueue;

/// The arguments of `socket`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    /// One of `AF_*`.
    pub domain: u32,
    /// One of `SOCK_*`.
    pub style: u32,
    /// The protocol within the family.
    pub protocol: u32,
}

impl Kind {
    pub(super) const UNIX: Self = Self { domain: AF_UNIX, style: SOCK_STREAM, protocol: 0 };

    pub(super) fn is_inet(self) -> bool {
        matches!(self.domain, AF_INET | AF_INET6)
    }

    pub(super) fn is_tcp(self) -> bool {
        self.is_inet() && self.style == SOCK_STREAM && self.protocol == IPPROTO_TCP as u32
    }

    pub(super) fn is_udp(self) -> bool {
        self.is_inet() && self.style == SOCK_DGRAM && [0, IPPROTO_UDP as u32].contains(&self.protocol)
    }

    pub(super) fn is_unix(self) -> bool {
        self.domain == AF_UNIX
    }
}

/// A socket without its protocol.
pub struct Base {
    /// What it was made as.
    pub kind: Kind,
    /// Where all its transports tell of changes.
    pub queue: Arc<WaitQueue>,
    /// Its options, but for those below.
    pub options: Lock<Options>,
    /// `SO_RCVTIMEO` in nanoseconds, or 0.
    pub(super) receive_timeout: AtomicU64,
    /// `SO_SNDTIMEO`, likewise.
    pub(super) send_timeout: AtomicU64,
    /// A copy of `SO_RCVLOWAT`, for reading without the lock.
    pub(super) low_water: AtomicU32,
    /// `SO_PEEK_OFF`, unless the host keeps it.
    pub(super) peek_offset: AtomicI32,
    /// The number of an error that a call has met and could not report, or 0.
    kept_error: AtomicI32,
    /// The user and group that made it.
    pub(super) owner: [u32; 2],
    /// The credentials that it was made with, which the firewall goes by. `None` if it came from outside the pod.
    pub(super) creator: Option<Arc<Credentials>>,
    /// 0 until it is asked for.
    inode: AtomicU64,
    host: Once<Arc<HostSocket>>,
    /// The kernel's socket that has taken over a connection of the monitor's. It comes before `host`.
    successor: Once<Arc<HostSocket>>,
    /// Whether the host socket is the socket, and not just a holder of its name or options.
    is_on_host: AtomicBool,
    /// Whether the host socket keeps its mode, owner and times, because a guest has asked to change one.
    pub(super) has_host_metadata: AtomicBool,
}

/// What a socket takes over from the listener that accepts it.
pub(super) struct Inheritance {
    options: Options,
    timeouts: [u64; 2],
    peek_offset: i32,
    low_water: u32,
}

impl Base {
    /// For a socket that `caller` makes.
    pub(super) fn new(kind: Kind, caller: &Caller, queue: Arc<WaitQueue>) -> Self {
        let owner = [caller.credentials.user.filesystem, caller.credentials.group.filesystem];
        Self { creator: Some(caller.credentials.clone()), ..Self::owned_by(kind, owner, queue) }
    }

    pub(super) fn owned_by(kind: Kind, owner: [u32; 2], queue: Arc<WaitQueue>) -> Self {
        Self {
            kind,
            queue,
            options: Lock::default(),
            receive_timeout: AtomicU64::new(0),
            send_timeout: AtomicU64::new(0),
            low_water: AtomicU32::new(1),
            peek_offset: AtomicI32::new(-1),
            kept_error: AtomicI32::new(0),
            owner,
            creator: None,
            inode: AtomicU64::new(0),
            host: Once::new(),
            successor: Once::new(),
            is_on_host: AtomicBool::new(false),
            has_host_metadata: AtomicBool::new(false),
        }
    }

    /// What a connection inherits that comes to this listener now.
    pub(super) fn inheritance(&self) -> Inheritance {
        if self.kind.is_unix() {
            let options = self.options.lock().only(Opt::PassCredentials);
            return Inheritance { options, timeouts: [0; 2], peek_offset: -1, low_water: 1 };
        }
        Inheritance {
            options: self.options.lock().for_accepted(),
            timeouts: [&self.receive_timeout, &self.send_timeout].map(|timeout| timeout.load(Relaxed)),
            peek_offset: self.peek_offset.load(Relaxed),
            low_water: self.low_water.load(Relaxed),
        }
    }

    /// For a connection that `caller` has accepted.
    pub(super) fn inheriting(kind: Kind, caller: &Caller, queue: Arc<WaitQueue>, inheritance: &Inheritance) -> Self {
        let mut child = Self::new(kind, caller, queue);
        *child.options.get_mut() = inheritance.options.clone();
        [*child.receive_timeout.get_mut(), *child.send_timeout.get_mut()] = inheritance.timeouts;
        *child.peek_offset.get_mut() = inheritance.peek_offset;
        *child.low_water.get_mut() = inheritance.low_water;
        child
    }

    /// For a connection that this listener has accepted, with its present options.
    pub(super) fn child(&self, caller: &Caller, queue: Arc<WaitQueue>) -> Self {
        Self::inheriting(self.kind, caller, queue, &self.inheritance())
    }

    /// Leaves an error for the next send or receive, or for `SO_ERROR`.
    pub fn keep_error(&self, errno: Errno) {
        self.kept_error.store(errno.number(), Relaxed);
        self.queue.post(Events::empty);
        self.queue.wake(Events::ERR);
    }

    #[inline]
    pub(super) fn has_kept_error(&self) -> bool {
        self.kept_error.load(Relaxed) != 0
    }

    /// Fails once with the error that was kept, if there is one.
    #[inline]
    pub(super) fn take_kept_error(&self) -> Result<()> {
        match self.has_kept_error().then(|| self.kept_error.swap(0, Relaxed)) {
            None | Some(0) => Ok(()),
            Some(number) => Err(Errno(number as _)),
        }
    }

    /// Makes `host` the socket.
    pub(super) fn backed_by(self, host: Arc<HostSocket>) -> Self {
        self.host.get_or_init(|| host);
        self.set_on_host(true);
        self
    }

    /// Makes `successor` the socket, with the options so far.
    pub(super) fn give_way_to(&self, successor: Arc<HostSocket>) {
        // The bytes that were put into it are not in the counts by which a channel would begin.
        successor.leave_channel();
        let (successor, options) = (self.successor.get_or_init(|| successor), self.options.lock().clone());
        // What a connected socket refuses has had its effect already.
        let _ = options.apply_to(successor.descriptor());
        self.set_on_host(true);
    }

    /// What carries on for a connection of the link's, given the kernel's socket that has taken it over.
    pub(super) fn successor(descriptor: HostFd, kind: Kind, queue: Arc<WaitQueue>, role: Role) -> Successor {
        let host = HostSocket::new(descriptor, kind, queue);
        host.explain(role, "the connection has left the link");
        host
    }

    /// Notes that other domains may hold such a socket too, and gives its descriptor.
    pub(super) fn share_successor(successor: &Successor) -> Result<&HostFd> {
        let host = successor.downcast_ref::<HostSocket>().ok_or(crate::abi::errno::EINVAL)?;
        (if host.is_shared() { Ok(()) } else { host.share(true) }).map(|()| host.descriptor())
    }

    pub(super) fn wrap(&self, descriptor: HostFd) -> Arc<HostSocket> {
        HostSocket::new(descriptor, self.kind, self.queue.clone())
    }

    #[inline]
    pub(super) fn existing_host(&self) -> Option<&Arc<HostSocket>> {
        self.successor.get().or_else(|| self.host.get())
    }

    /// The host socket, made now with the options so far if there is none.
    #[inline]
    pub(super) fn host(&self, caller: &Caller) -> Result<&Arc<HostSocket>> {
        self.existing_host().map_or_else(|| self.make_host(caller), Ok)
    }

    #[cold]
    fn make_host(&self, caller: &Caller) -> Result<&Arc<HostSocket>> {
        let (Kind { domain, style, protocol }, options) = (self.kind, self.options.lock().clone());
        let descriptor = host_call(|| {
            self.creator.as_ref().unwrap_or(&caller.credentials).assume()?;
            let descriptor = socket::open(domain, style, protocol)?;
            options.apply_to(&descriptor).map(|()| descriptor)
        })?;
        Ok(self.host.get_or_init(|| self.wrap(descriptor)))
    }

    #[inline]
    pub(super) fn is_on_host(&self) -> bool {
        self.is_on_host.load(Relaxed)
    }

    pub(super) fn set_on_host(&self, is_on_host: bool) {
        self.is_on_host.store(is_on_host, SeqCst);
        if is_on_host {
            shared::configure(self);
        }
    }

    /// The host's inode number if the socket is on the host when this is first asked, else one of the monitor's.
    pub(super) fn inode(&self) -> u64 {
        if self.inode.load(Relaxed) == 0 {
            let host = self.existing_host().filter(|_| self.is_on_host());
            let stat = host.and_then(|host| sinter_machine::sys::file::stat(host.descriptor()).ok());
            let fresh = stat.map_or_else(fresh_inode, |words| words[1]);
            let _ = self.inode.compare_exchange(0, fresh, Relaxed, Relaxed);
        }
        self.inode.load(Relaxed)
    }
}

/// The kernel counts its own from 1, so these are from the upper half of 32 bits.
fn fresh_inode() -> u64 {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    (COUNT.fetch_add(1, Relaxed) | 1 << 31).into()
}
