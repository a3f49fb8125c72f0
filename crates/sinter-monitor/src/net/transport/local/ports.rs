//! The source ports of local TCP connections.
//!
//! The kernel hands them out: each is held by a host socket that is bound to it and does nothing else. So the port
//! range, reserved ports and the ports of other processes are respected, and nobody else is given the same one.
//!
//! A port outlives its connection in a [`Pool`], as it would in `TIME_WAIT`. A steady stream of connections takes its
//! ports from there, and makes no host call.
//!
//! Lock order: the list of all ports, a port's destinations. A pool's lock is held alone.

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::net::{IP_FREEBIND, SO_REUSEADDR, SO_REUSEPORT, SOCK_STREAM, SOL_IP, SOL_SOCKET};
use sinter_machine::sys::socket;
use sinter_machine::{Guard, HostFd, Lock};

use crate::abi::Result;
use crate::abi::errno::EINVAL;
use crate::net::transport::namespace::PortRange;
use crate::net::{Call, name};

/// A port is used again only after this many others, because servers tell their clients apart by it.
const REUSE_DISTANCE: usize = 256;
const MOST_OFFERS: usize = 256;
const MOST_IDLE: usize = 2 * REUSE_DISTANCE;

/// Every port that is held, among entries for some that no longer are.
static PORTS: Lock<VecDeque<Weak<Port>>> = Lock::new(VecDeque::new());
static HELD: AtomicUsize = AtomicUsize::new(0);
/// How many ports have been offered to the kernel. The offers go round the range.
static OFFERED: AtomicUsize = AtomicUsize::new(0);

/// The list of ports. An entry keeps its port's memory, so those of ports that have gone must not pile up.
fn pruned_ports() -> Guard<'static, VecDeque<Weak<Port>>> {
    let mut ports = PORTS.lock();
    if ports.len() > HELD.load(Relaxed) * 9 / 8 {
        ports.retain(|port| port.strong_count() != 0);
    }
    ports
}

/// What a port is bound like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Source {
    /// The address, with port 0.
    pub address: SocketAddr,
    /// The client's `SO_REUSEADDR` and `SO_REUSEPORT`, which decide who else may bind the port.
    pub reuse: [bool; 2],
}

struct Port {
    number: u16,
    source: Source,
    /// Where its connections go. No two may go to the same place.
    destinations: Lock<Vec<SocketAddr>>,
    _socket: HostFd,
}

impl Port {
    /// Takes the first of `candidates` that is free, or else one that the kernel picks.
    fn bind(source: Source, candidates: impl Iterator<Item = u16>) -> Result<Self> {
        let domain = name::domain_of(source.address.ip());
        let socket = socket::open(domain, SOCK_STREAM, 0)?;
        // The kernel does not know the pod's address on a memif link.
        socket::set_int(&socket, SOL_IP, IP_FREEBIND, 1)?;
        let bind = |number| {
            let mut address = source.address;
            address.set_port(number);
            socket::bind(&socket, &name::from_inet(address, domain))
        };
        candidates.map(bind).find(Result::is_ok).unwrap_or_else(|| bind(0))?;
        // These are set late, so that the kernel picks a port that nobody has.
        for (option, _) in [SO_REUSEADDR, SO_REUSEPORT].into_iter().zip(source.reuse).filter(|(_, is_on)| *is_on) {
            socket::set_int(&socket, SOL_SOCKET, option, 1)?;
        }
        let number = name::to_inet(&socket::own_name(&socket)?, domain).ok_or(EINVAL)?.port();
        HELD.fetch_add(1, Relaxed);
        Ok(Self { number, source, destinations: Lock::default(), _socket: socket })
    }

    /// False if it has a connection to `to` already.
    fn claim(&self, to: SocketAddr) -> bool {
        let mut destinations = self.destinations.lock();
        let is_free = !destinations.contains(&to);
        destinations.extend(is_free.then_some(to));
        is_free
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

/// The ports for connections from one source to one destination. Dropping it gives the idle ones back to the kernel.
pub struct Pool {
    source: Source,
    to: SocketAddr,
    range: PortRange,
    /// The oldest first.
    idle: Lock<VecDeque<Arc<Port>>>,
}

/// One connection's use of a port.
pub struct Lease {
    port: Arc<Port>,
    to: SocketAddr,
    pool: Weak<Pool>,
}

impl Pool {
    pub fn new(source: Source, to: SocketAddr, range: PortRange) -> Arc<Self> {
        Arc::new(Self { source, to, range, idle: Lock::default() })
    }

    /// A port for a new connection. `None` if the pod may hold no more, and the kernel has to make the connection.
    pub fn lease(self: &Arc<Self>, call: &Call) -> Option<Lease> {
        let port = (self.take_idle(REUSE_DISTANCE))
            .or_else(|| self.take_new(call))
            .or_else(|| self.take_idle(0))
            .or_else(|| self.take_shared())?;
        Some(Lease { port, to: self.to, pool: Arc::downgrade(self) })
    }

    /// Gives the idle ports back to the kernel, and says whether there were any.
    pub fn release_idle(&self) -> bool {
        let idle = core::mem::take(&mut *self.idle.lock());
        !idle.is_empty()
    }

    /// The oldest idle port, if more than `kept` are idle.
    fn take_idle(&self, kept: usize) -> Option<Arc<Port>> {
        let mut idle = self.idle.lock();
        let port = (idle.len() > kept).then(|| idle.pop_front())??;
        drop(idle);
        port.claim(self.to).then_some(port)
    }

    /// The kernel's own connections cannot share a port that is bound, so a quarter of the range is left to them.
    fn take_new(&self, call: &Call) -> Option<Arc<Port>> {
        let (held, quarter) = (HELD.load(Relaxed), self.range.count() / 4);
        if held >= 3 * quarter {
            return None;
        }
        // The kernel's search takes milliseconds in a range that is half full, so well before that it is offered ports.
        let offers = (0..if held < quarter { 0 } else { MOST_OFFERS }).map(|_| OFFERED.fetch_add(1, Relaxed));
        let candidates = offers.filter_map(|index| self.range.nth(index));
        let port = Arc::new(call.on_host(|| Port::bind(self.source, candidates)).ok()?);
        port.claim(self.to);
        pruned_ports().push_back(Arc::downgrade(&port));
        Some(port)
    }

    /// A port that has connections only to other places, which Linux would also use.
    fn take_shared(&self) -> Option<Arc<Port>> {
        let mut ports = PORTS.lock();
        let fits = |port: &Port| port.source == self.source && self.range.contains(port.number) && port.claim(self.to);
        let (index, port) =
            ports.iter().enumerate().find_map(|(index, port)| Some((index, port.upgrade().filter(|it| fits(it))?)))?;
        // The next search starts behind it.
        ports.rotate_left(index + 1);
        Some(port)
    }
}

impl Lease {
    pub fn number(&self) -> u16 {
        self.port.number
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.port.destinations.lock().retain(|to| *to != self.to);
        if let Some(pool) = self.pool.upgrade() {
            let mut idle = pool.idle.lock();
            if idle.len() < MOST_IDLE {
                return idle.push_back(self.port.clone());
            }
        }
        // A close seldom takes this lock, which all connections share.
        if HELD.load(Relaxed).is_multiple_of(REUSE_DISTANCE) {
            drop(pruned_ports());
        }
    }
}
