//! What the kernel has lately done with connections, which stands for what it would do with others like them.
//!
//! Firewall rules and routes are never read: there are several kinds, and reading them takes privilege. A
//! [probe](super::probe) shows their effect, and its verdict holds for a second.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::{Lock, Once};

use crate::abi::NS_PER_SECOND;
use crate::net::transport::local::ports::Pool;
use crate::sched::{self, Expire, Timer};

const LIFETIME_NS: u64 = NS_PER_SECOND;
/// Beyond so many verdicts, all are forgotten.
const MOST_VERDICTS: usize = 1024;

/// What makes connections alike: all that a rule or a route can match in a SYN, but for a port that nobody chose.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Likeness {
    pub to: SocketAddr,
    /// The address and the port that the client has chosen, if it has.
    pub from: (Option<IpAddr>, Option<u16>),
    pub domain: u32,
    /// The socket's user and group.
    pub owner: [u32; 2],
    pub groups: Vec<u32>,
    /// The options that show in its packets.
    pub marks: [Option<i32>; 5],
    /// `SO_REUSEADDR` and `SO_REUSEPORT`, which its port must have.
    pub reuse: [bool; 2],
}

/// The way to a listener of the pod that the kernel has let a connection take.
pub(super) struct Clearance {
    /// The client's address, with port 0.
    pub source: SocketAddr,
    /// Where the connection arrived.
    pub server: SocketAddr,
    /// Whether the kernel's connection tracking knew of it.
    pub is_tracked: bool,
    pub ports: Arc<Pool>,
}

#[derive(Clone)]
pub(super) enum Verdict {
    Local(Arc<Clearance>),
    /// The connection was refused, held up, or delivered elsewhere, so each one like it is left to the kernel.
    Kernel,
}

/// With the time at which each lapses. Nothing is dropped under this lock.
static VERDICTS: Lock<BTreeMap<Likeness, (Verdict, u64)>> = Lock::new(BTreeMap::new());
static FOLLOWS_REDIRECTS: AtomicBool = AtomicBool::new(false);

/// Drops the verdicts that have lapsed, and with them their idle ports.
struct Sweeper(Timer);

impl Expire for Sweeper {
    fn expire(&self, now: u64) {
        forget(|_, _, lapses_at| lapses_at <= now);
        let next = VERDICTS.lock().values().map(|(_, lapses_at)| *lapses_at).min();
        next.inspect(|&next| self.0.set_no_later_than(next));
    }
}

pub(super) fn recall(likeness: &Likeness) -> Option<Verdict> {
    let now = sched::soon();
    VERDICTS.lock().get(likeness).filter(|(_, lapses_at)| now < *lapses_at).map(|(verdict, _)| verdict.clone())
}

pub(super) fn remember(likeness: Likeness, verdict: Verdict) {
    static SWEEPER: Once<Arc<Sweeper>> = Once::new();
    if VERDICTS.lock().len() >= MOST_VERDICTS {
        forget_verdicts();
    }
    let lapses_at = sched::now() + LIFETIME_NS;
    let _lapsed = VERDICTS.lock().insert(likeness, (verdict, lapses_at));
    let sweeper = SWEEPER.get_or_init(|| Arc::<Sweeper>::new_cyclic(|this| Sweeper(Timer::new(this.clone()))));
    sweeper.0.set_no_later_than(lapses_at);
}

fn forget(is_stale: impl Fn(&Likeness, &Verdict, u64) -> bool) {
    let _stale: Vec<_> = VERDICTS.lock().extract_if(.., |key, (verdict, at)| is_stale(key, verdict, *at)).collect();
}

/// Has every connection probed anew, because a guest may have changed rules, routes or interfaces.
pub fn forget_verdicts() {
    forget(|_, _, _| true);
}

/// Forgets what may have changed now that a listener on `port` has come or gone.
pub(super) fn forget_port(port: u16) {
    forget(|likeness, verdict, _| match verdict {
        Verdict::Local(clearance) => clearance.server.port() == port,
        Verdict::Kernel => likeness.to.port() == port || follows_redirects(),
    });
}

/// Gives the kernel back the ports that no connection uses, and says whether there were any.
pub(super) fn release_idle_ports() -> bool {
    let verdicts: Vec<_> = VERDICTS.lock().values().map(|(verdict, _)| verdict.clone()).collect();
    verdicts.iter().filter(|verdict| matches!(verdict, Verdict::Local(it) if it.ports.release_idle())).count() != 0
}

/// Has connections to any address probed, as they must be in a pod of containers, where a rule may divert them to a
/// sidecar. The last container may have changed the rules.
pub fn follow_redirects() {
    FOLLOWS_REDIRECTS.store(true, Relaxed);
    forget_verdicts();
}

pub(super) fn follows_redirects() -> bool {
    FOLLOWS_REDIRECTS.load(Relaxed)
}
