//! Finding out whether the firewall diverts a connection, as a service mesh does to reach its sidecar.
//!
//! Rules are never read: there are several kinds, and reading them takes privilege. The connection is started through
//! the kernel instead. If it turns up untouched at the listener that the local path would have chosen, it is dropped
//! before any program has seen it, and such connections are local for a while. If not, it is simply kept.
//! In a pod of containers the same is done for a connection that a rule has diverted to another listener of the pod.

use alloc::collections::BTreeMap;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use linux_raw_sys::net::{SO_ORIGINAL_DST, SOL_IP, SOL_IPV6};
use sinter_control::options::Local;
use sinter_machine::sys::socket::{self, Name};
use sinter_machine::{HostFd, Lock};

use super::table;
use crate::net::host::HostSocket;
use crate::net::{Base, name, namespace};
use crate::sched;

/// For how long a way is trusted once it has been found clear.
const TRUST_NS: u64 = 10_000_000_000;
/// The same in a pod of containers, whose rules are set up while it runs.
const SHORT_TRUST_NS: u64 = 1_000_000_000;
const MOST_WAYS: usize = 1024;

/// What rules usually match: the socket's user and group, its address, and the destination.
pub(super) type Way = ([u32; 2], IpAddr, SocketAddr);

/// The same before a route is known: the socket's address counts only if it is bound to one.
pub(super) type Origin = ([u32; 2], Option<IpAddr>, SocketAddr);
/// A diverted connection's source address, and where it arrives.
type Diversion = (IpAddr, SocketAddr);

/// Where connections have been diverted to, if anywhere in the pod, and until when that is trusted.
static DIVERTED: Lock<BTreeMap<Origin, (Option<Diversion>, u64)>> = Lock::new(BTreeMap::new());
/// The ways that are clear, and until when.
static CLEAR: Lock<BTreeMap<Way, u64>> = Lock::new(BTreeMap::new());
static HOLDS: AtomicUsize = AtomicUsize::new(0);
static SUSPECTS_LOOPBACK: AtomicBool = AtomicBool::new(false);

/// Has connections to loopback addresses checked too, as they must be in a pod of containers. What is known of the
/// rules is forgotten, since the last container may have changed them.
pub fn check_all_for_redirects() {
    SUSPECTS_LOOPBACK.store(true, Relaxed);
    CLEAR.lock().clear();
    DIVERTED.lock().clear();
}

/// Whether this is a pod of containers.
pub(super) fn checks_all() -> bool {
    SUSPECTS_LOOPBACK.load(Relaxed)
}

fn remember<K: Ord, V>(known: &Lock<BTreeMap<K, V>>, key: K, until: impl FnOnce(u64) -> V) {
    let value = until(sched::now() + if checks_all() { SHORT_TRUST_NS } else { TRUST_NS });
    let mut known = known.lock();
    if known.len() >= MOST_WAYS {
        known.clear();
    }
    known.insert(key, value);
}

/// Keeps programs from accepting the kernel's connections. Otherwise a server on another worker would often take the
/// one that is being looked for.
pub(super) struct Hold(());

impl Hold {
    /// Call it before the connection is started.
    pub fn new() -> Self {
        HOLDS.fetch_add(1, SeqCst);
        Self(())
    }

    /// One for a connection to an address outside the pod, if [`intercept_diverted`] is going to look for it.
    pub fn for_diversion(origin: &Origin) -> Option<Self> {
        (checks_all() && trusted(origin).is_none()).then(Self::new)
    }

    /// Whether there is any.
    #[inline]
    pub fn exists() -> bool {
        HOLDS.load(SeqCst) != 0
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if HOLDS.fetch_sub(1, SeqCst) == 1 {
            table::listeners().iter().for_each(|listener| listener.announce());
        }
    }
}

fn own_address(base: &Base, host: &HostSocket) -> Option<SocketAddr> {
    name::to_inet(&socket::own_name(host.descriptor()).ok()?, base.kind.domain)
}

/// Whether a connection has to be tried through the kernel first.
pub(super) fn is_suspect(way: &Way) -> bool {
    (checks_all() || !way.2.ip().is_loopback()) && CLEAR.lock().get(way).is_none_or(|&until| sched::now() >= until)
}

/// Whether the connection that `host` has just started went straight to a listener of the pod. If so, the server's end
/// is gone, and the caller must end the client's.
pub(super) fn intercept(base: &Base, host: &HostSocket, way: Way) -> bool {
    let (to, listeners) = (way.2, table::listeners_on(way.2.port()));
    let own = own_address(base, host).filter(|own| own.ip() == way.1);
    let is_clear = own.is_some_and(|own| listeners.iter().any(|listener| listener.withdraw(own, |_, at| at == to)));
    if is_clear {
        remember(&CLEAR, way, |until| until);
    }
    is_clear
}

fn trusted(origin: &Origin) -> Option<Option<Diversion>> {
    let known = DIVERTED.lock().get(origin).copied();
    known.filter(|(_, until)| sched::now() < *until).map(|(diversion, _)| diversion)
}

/// Where in the pod the firewall is known to divert a connection.
pub(super) fn diversion(origin: &Origin) -> Option<Diversion> {
    checks_all().then(|| trusted(origin))?.flatten()
}

/// Whether the client of `accepted` had asked for `to`.
fn was_meant_for(accepted: &HostFd, to: SocketAddr) -> bool {
    let (mut original, level) = ([0; 28], if to.is_ipv4() { SOL_IP } else { SOL_IPV6 });
    socket::get_option(accepted, level, SO_ORIGINAL_DST, &mut original, &mut 0).is_ok()
        && name::to_inet(&Name::new(&[&original]), name::domain_of(to.ip())) == Some(to)
}

/// As [`intercept`], for a connection that a rule may have diverted to some listener of the pod. If one has,
/// [`diversion`] knows of it now.
pub(super) fn intercept_diverted(base: &Base, host: &HostSocket, origin: Origin) -> bool {
    let may_be_local = || namespace::reach() != Local::Off && base.options.lock().needs_kernel().is_none();
    if !checks_all() || !may_be_local() || trusted(&origin).is_some() {
        return false;
    }
    let Some(own) = own_address(base, host) else { return false };
    let mut found = None;
    let mut is_wanted = |accepted: &HostFd, at: SocketAddr| {
        let is_reached = at.ip().is_loopback() || namespace::reach() == Local::All;
        found = (at != origin.2 && is_reached && was_meant_for(accepted, origin.2)).then_some((own.ip(), at));
        found.is_some()
    };
    let mut listeners = table::listeners().into_iter().filter(|listener| listener.needs_kernel().is_none());
    let is_diverted = listeners.any(|listener| listener.withdraw(own, &mut is_wanted));
    remember(&DIVERTED, origin, |until| (found, until));
    is_diverted
}
