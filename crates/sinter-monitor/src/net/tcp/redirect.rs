//! Finding out whether the firewall diverts a connection, as a service mesh does to reach its sidecar.
//!
//! Rules are never read: there are several kinds, and reading them takes privilege. The connection is started through
//! the kernel instead. If it turns up untouched at the listener that the local path would have chosen, it is dropped
//! before any program has seen it, and such connections are local for a while. If not, it is simply kept.

use alloc::collections::BTreeMap;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::Lock;
use sinter_machine::sys::socket;

use super::table;
use crate::net::host::HostSocket;
use crate::net::{Base, name};
use crate::sched;

/// For how long a way is trusted once it has been found clear.
const TRUST_NS: u64 = 10_000_000_000;
const MOST_WAYS: usize = 1024;

/// What rules usually match: the socket's user and group, its address, and the destination.
pub(super) type Way = ([u32; 2], IpAddr, SocketAddr);

/// The ways that are clear, and until when.
static CLEAR: Lock<BTreeMap<Way, u64>> = Lock::new(BTreeMap::new());
static SUSPECTS_LOOPBACK: AtomicBool = AtomicBool::new(false);

/// Has connections to loopback addresses checked too, as they must be in a pod of containers.
pub fn check_all_for_redirects() {
    SUSPECTS_LOOPBACK.store(true, Relaxed);
}

/// Whether a connection has to be tried through the kernel first.
pub(super) fn is_suspect(way: &Way) -> bool {
    (SUSPECTS_LOOPBACK.load(Relaxed) || !way.2.ip().is_loopback())
        && CLEAR.lock().get(way).is_none_or(|&until| sched::now() >= until)
}

/// Whether the connection that `host` has just started went straight to a listener of the pod. If so, the server's end
/// is gone, and the caller must end the client's.
pub(super) fn intercept(base: &Base, host: &HostSocket, way: Way) -> bool {
    let own = socket::own_name(host.descriptor()).ok().and_then(|own| name::to_inet(&own, base.kind.domain));
    let (to, listeners) = (way.2, table::listeners_on(way.2.port()));
    if !own.is_some_and(|own| own.ip() == way.1 && listeners.iter().any(|listener| listener.withdraw([own, to]))) {
        return false;
    }
    let mut clear = CLEAR.lock();
    if clear.len() >= MOST_WAYS {
        clear.clear();
    }
    clear.insert(way, sched::now() + TRUST_NS);
    true
}
