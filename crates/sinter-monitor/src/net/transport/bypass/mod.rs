//! The bypass transport: `sinter-tcp` on a link of `sinter-nic`, for connections that leave the pod.
//!
//! Each queue of the link has a stack of its own. No thread serves them: workers poll the queues between threads, and
//! a guest's call works on the stack directly. All that is in the pod's first domain, and the others go through [`proxy`].
//!
//! Lock order: a UDP socket's place; the groups or the bound addresses; the narrowed ports; a queue's receiver, its
//! transmitter, its state; the ports, the link. Wait queues are woken and ports are dropped with none of a queue's locks held.

mod access;
mod alarm;
mod control;
pub(in crate::net) mod inbox;
mod listener;
pub(in crate::net) mod options;
mod output;
mod port;
pub mod proxy;
mod queue;
mod repair;
mod report;
mod state;
mod stream;
mod ticket;
mod withdrawal;

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use core::sync::atomic::AtomicU64;

pub use access::{Access, access, has_kernel, is_private_address};
use hashbrown::HashMap;
use linux_raw_sys::net::{AF_INET, SO_NETNS_COOKIE, SOCK_DGRAM, SOL_SOCKET};
pub use listener::{Listener, Occupant};
use sinter_control::options as settings;
use sinter_machine::sys::process::random;
use sinter_machine::sys::socket;
use sinter_machine::{HostFd, Lock, Once, arena, keys, shared};
use sinter_nic::{Area, AsRawFd, Cidr, InterfaceOptions, Link, MemifOptions, ModeChoice, Nic, Role};
use sinter_tcp::{Checksums, Config, Error, Prefix, Resolution};
pub use ticket::Ticket;

use crate::abi::errno::{
    EADDRINUSE, EADDRNOTAVAIL, EAGAIN, EBADF, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, EMSGSIZE, ENETUNREACH, ENOBUFS,
    EPIPE, ETIMEDOUT,
};
use crate::abi::{Errno, NS_PER_SECOND};
use crate::sched::{self, Thread, device};
use crate::wait::{self, Until, WaitQueue};
use queue::Queue;

/// The link, and all that the pod does on it.
pub struct Bypass {
    link: Lock<Link>,
    pub(in crate::net) has_kernel: bool,
    /// The router that a link without a kernel was given.
    gateway: Option<IpAddr>,
    /// The only networks that the link serves. With none, it serves all.
    allowed: Vec<Prefix>,
    pub(in crate::net) queues: Box<[Arc<Queue>]>,
    /// The interface's index, or 0 without a kernel.
    pub(in crate::net) index: u32,
    ports: Lock<port::Ports>,
    narrowed: Lock<port::Narrowed>,
    /// The ports on which the kernel may have connections, so that no listener takes them again. Taken last.
    given_up: Lock<BTreeSet<u16>>,
    /// Why the link takes no more traffic.
    withdrawal: Once<String>,
    groups: Lock<HashMap<SocketAddr, Arc<listener::Group>>>,
    bound: Lock<HashMap<SocketAddr, inbox::Bound>>,
    /// How many datagrams found their socket's buffer full.
    datagram_overflows: AtomicU64,
    /// How many that other domains have sent could not leave.
    unsent_datagrams: AtomicU64,
    control: control::Control,
    /// The kernel's name for the network namespace, from Linux 5.14 on.
    namespace: Option<u64>,
    /// Woken when addresses or routes may have changed.
    changes: Arc<WaitQueue>,
    /// Taken last.
    tickets: Lock<ticket::Tickets>,
    /// By the kernel's name for the socket. Taken last.
    bindings: Lock<HashMap<u64, alloc::sync::Weak<inbox::Binding>>>,
}

static BYPASS: Once<Bypass> = Once::new();

/// The pod's link, if it has one and this is its first domain.
#[inline]
pub fn get() -> Option<&'static Bypass> {
    BYPASS.get()
}

/// Opens the link. A thread of the first space calls this before there is a second. The error is for the user.
pub fn open(nic: &settings::Nic) -> Result<(), String> {
    let describe = |errno: Errno| format!("cannot set up the link: {errno:?}");
    let room = arena::vacate_devices(Area::BYTES).map_err(|errno| {
        format!("{}: `ulimit -v` or vm.overcommit_memory=2 leaves no room for its rings", describe(errno))
    })?;
    let area = Area::reserve(Some(room), keys::monitor_key());
    let Nic { link, queues } = area.and_then(|area| open_link(nic, area)).map_err(|error| error.to_string())?;
    let (properties, mut secret) = (link.properties(), [0; 16]);
    random(&mut secret, 0).map_err(describe)?;
    let allowed: Vec<_> = nic.allow.iter().map(|&(address, length)| Prefix { address, length }).collect();
    let config = Config {
        // Beside a kernel, the packets of other peers never leave it.
        allowed: if properties.has_kernel { Vec::new() } else { allowed.clone() },
        resolution: if properties.has_kernel { Resolution::Delegated } else { Resolution::Own },
        checksums: if properties.unfinished_checksums { Checksums::MaybeUnfinished } else { Checksums::Finished },
        segmentation_offload: properties.segmentation,
        ..Config::new(control::describe(&link, nic.gateway), secret)
    };
    let control = control::Control::new(HostFd::duplicate_of(link.wake_fd().as_raw_fd()).map_err(describe)?);
    // On AF_XDP a transmission is a host call. On memif it only moves a cache line, and an early one keeps the peer busy.
    let writes_at_once = if properties.has_kernel { 16 } else { 4 };
    let queues = (0..).zip(queues).map(|(number, queue)| Queue::new(number, queue, config.clone(), writes_at_once));
    let queues = queues.collect::<Result<_, _>>().map_err(describe)?;
    let (link, has_kernel, gateway) = (Lock::new(link), properties.has_kernel, nic.gateway);
    let (ports, narrowed, given_up, groups, bound, changes, tickets, bindings) = Default::default();
    let namespace = cookie(&socket::open(AF_INET, SOCK_DGRAM, 0).map_err(describe)?, SO_NETNS_COOKIE).ok();
    let bypass = BYPASS.get_or_init(|| Bypass {
        link,
        has_kernel,
        gateway,
        allowed,
        queues,
        index: properties.index,
        ports,
        narrowed,
        given_up,
        withdrawal: Once::new(),
        groups,
        bound,
        datagram_overflows: AtomicU64::new(0),
        unsent_datagrams: AtomicU64::new(0),
        control,
        namespace,
        changes,
        tickets,
        bindings,
    });
    bypass.start_control().map_err(describe)?;
    device::attach(bypass);
    Ok(())
}

fn open_link(nic: &settings::Nic, area: Area) -> Result<Nic, sinter_nic::Error> {
    let cidr = |&(address, prefix): &(IpAddr, u8)| Cidr { address, prefix };
    let (role, path) = match &nic.link {
        settings::Link::Interface(name) => {
            let mode = match nic.mode {
                settings::NicMode::Auto => ModeChoice::Any,
                settings::NicMode::Copy => ModeChoice::Copy,
                settings::NicMode::Generic => ModeChoice::Generic,
                settings::NicMode::Shared => ModeChoice::Shared,
            };
            return Nic::interface(
                name,
                &InterfaceOptions { allowed: nic.allow.iter().map(cidr).collect(), mode },
                area,
            );
        }
        settings::Link::MemifClient(path) => (Role::Client, path),
        settings::Link::MemifServer(path) => (Role::Server, path),
    };
    let addresses = nic.address.iter().map(cidr).collect();
    Nic::memif(MemifOptions { role, path: String::from_utf8_lossy(path).into(), addresses, gateway: nic.gateway }, area)
}

impl Bypass {
    /// Why later domains cannot use the link.
    pub fn obstacle_to_sharing(&self) -> Option<&'static str> {
        match self.namespace {
            _ if !shared::is_available() => {
                Some("domains can share no memory under `ulimit -v` or vm.overcommit_memory=2")
            }
            None => Some("a domain cannot prove which ports are its own before Linux 5.14"),
            Some(_) => None,
        }
    }

    fn has_address(&self, address: IpAddr) -> bool {
        self.link.lock().addresses().iter().any(|own| own.address == address)
    }

    /// The link's addresses, or wildcards for them, that a socket bound to `address` has.
    fn addresses_for(&self, address: SocketAddr, is_ipv6_only: bool) -> Vec<SocketAddr> {
        let ip = address.ip();
        let own = (ip.is_unspecified() || self.has_address(ip)).then_some(ip);
        let also = (ip == wildcard(false) && !is_ipv6_only).then(|| wildcard(true));
        own.into_iter().chain(also).map(|ip| (ip, address.port()).into()).collect()
    }

    /// The address to send from, if a socket that is bound to `bound` reaches `to` through the link.
    pub(in crate::net) fn source_for(
        &self,
        bound: Option<IpAddr>,
        to: SocketAddr,
    ) -> crate::abi::Result<Option<IpAddr>> {
        let is_allowed = self.allowed.is_empty() || self.allowed.iter().any(|network| network.contains(to.ip()));
        if is_off_link(to, self.index) || !is_allowed || self.is_withdrawn() {
            return Ok(None);
        }
        let route = |source| self.link.lock().route(source, to.ip()).map_err(link_errno);
        let source = match bound.filter(|ip| !ip.is_unspecified()) {
            None => route(None)?.map(|route| route.source),
            bound => bound,
        };
        // As in Linux's `ip_route_connect`, the route is looked up again once the source is chosen.
        match source.filter(|&source| source.is_ipv4() == to.is_ipv4() && self.has_address(source)) {
            None => Ok(None),
            source => Ok(route(source)?.and(source)),
        }
    }

    /// Waits until closed connections have delivered what they hold, as a kernel would do after the program's end.
    /// It gives up when the link is down, or the peers have taken nothing for `patience_ns`.
    pub fn drain(&self, thread: &Thread, patience_ns: u64) {
        /// How long it waits for the acknowledgement of FINs alone.
        const FIN_PATIENCE_NS: u64 = NS_PER_SECOND / 2;
        let (mut least, mut progress_at, mut pause_ns) = (usize::MAX, 0, NS_PER_SECOND / 10_000);
        loop {
            self.queues.iter().for_each(|queue| queue.transmit());
            let each = self.queues.iter().map(|queue| queue.look(|state| state.stack.undelivered()));
            let (connections, bytes) = each.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
            let now = sched::now();
            if connections + bytes < least {
                (least, progress_at) = (connections + bytes, now);
            }
            let patience_ns = if bytes == 0 { patience_ns.min(FIN_PATIENCE_NS) } else { patience_ns };
            if connections == 0 || now - progress_at > patience_ns || !self.link.lock().properties().up {
                if bytes > 0 {
                    crate::host::notice(format!("remote peers did not acknowledge the last {bytes} bytes"));
                }
                return;
            }
            // It ends by its deadline or for no reason, and either is a time to look again.
            let _ = wait::block(thread, Until::Deadline(now + pause_ns));
            pause_ns = (2 * pause_ns).min(NS_PER_SECOND / 100);
        }
    }
}

impl device::Device for Bypass {
    fn poll(&self, worker: usize) {
        let (before, after) = self.queues.split_at(if self.queues.len() > 1 { worker % self.queues.len() } else { 0 });
        after.iter().chain(before).for_each(|queue| queue.poll(self));
    }

    fn prepare_sleep(&self) -> bool {
        self.queues.iter().all(|queue| queue.prepare_sleep())
    }
}

/// Whether the link with this index cannot lead to `to`, whatever its routes.
fn is_off_link(to: SocketAddr, index: u32) -> bool {
    let is_elsewhere = matches!(to, SocketAddr::V6(to) if to.ip().is_unicast_link_local() && to.scope_id() != index);
    to.ip().is_loopback() || to.port() == 0 || is_elsewhere
}

/// The value of `SO_COOKIE` or `SO_NETNS_COOKIE`.
pub(in crate::net) fn cookie(socket: &HostFd, option: u32) -> crate::abi::Result<u64> {
    let mut value = [0; 8];
    socket::get_option(socket, SOL_SOCKET, option, &mut value, &mut 8).map(|()| u64::from_ne_bytes(value))
}

pub(in crate::net) fn wildcard(ipv4: bool) -> IpAddr {
    if ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// An address on the link as a guest is to see it: one that is link-local names its interface.
pub(in crate::net) fn scoped(address: SocketAddr) -> SocketAddr {
    match (address.ip(), access()) {
        (IpAddr::V6(ip), Some(link)) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, address.port(), 0, link.index()).into()
        }
        _ => address,
    }
}

pub(in crate::net) fn errno(error: Error) -> Errno {
    match error {
        Error::WouldBlock => EAGAIN,
        Error::Refused => ECONNREFUSED,
        Error::Reset => ECONNRESET,
        Error::TimedOut => ETIMEDOUT,
        Error::BrokenPipe => EPIPE,
        Error::HostUnreachable => EHOSTUNREACH,
        Error::NetworkUnreachable => ENETUNREACH,
        Error::AddressInUse => EADDRINUSE,
        Error::AddressNotAvailable => EADDRNOTAVAIL,
        Error::TooLong => EMSGSIZE,
        Error::NoBuffers => ENOBUFS,
        Error::Closed => EBADF,
    }
}

/// Tells the user what went wrong with the link, which no errno can.
fn link_errno(error: sinter_nic::Error) -> Errno {
    crate::host::notice(error.to_string());
    ENOBUFS.because("the link failed")
}
