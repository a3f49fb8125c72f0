//! Asking the kernel what becomes of a connection, by making it.
//!
//! On loopback a handshake is over when `connect` returns. If the connection is then in the queue of one of the pod's
//! listeners, with the source address that it left with, it is taken out and reset before any program has seen it.
//! Otherwise it simply stays the guest's connection.
//!
//! While a probe runs, nobody else takes connections from the kernel, or a server on another worker would often take
//! the probe's. Whoever is held up by the other side goes on without it after [`PATIENCE_NS`].

use alloc::sync::Arc;
use core::net::SocketAddr;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use linux_raw_sys::net::{SO_ORIGINAL_DST, SOL_IP, SOL_IPV6};
use sinter_machine::sys::socket::{self, Name};

use super::{Listener, table};
use crate::abi::errno::ETIMEDOUT;
use crate::abi::{Events, NS_PER_SECOND, Result};
use crate::identity::Caller;
use crate::net::name;
use crate::net::transport::host::HostSocket;
use crate::net::transport::host::stream::disconnect;
use crate::sched;
use crate::wait::{Until, WaitQueue};

const PATIENCE_NS: u64 = NS_PER_SECOND;

/// When the running probe is no longer waited for, or 0 if none runs.
static RUNS_UNTIL: AtomicU64 = AtomicU64::new(0);
/// How many probes have ended.
static ENDED: AtomicU64 = AtomicU64::new(0);
/// How many threads are looking at a listener's queue in the kernel.
static VISITORS: AtomicUsize = AtomicUsize::new(0);
/// Whether a probe has kept one from looking.
static HAS_TURNED_AWAY: AtomicBool = AtomicBool::new(false);
/// Woken when a probe ends, and when the last visitor leaves while one waits.
static CHANGES: WaitQueue = WaitQueue::new();

/// Where a probe's connection went.
pub(super) struct Finding {
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub is_tracked: bool,
}

/// The right to probe, which one thread has at a time.
pub(super) struct Probe {
    runs_until: u64,
}

impl Probe {
    /// `None` if a signal ends the wait for it.
    pub fn begin(caller: &Caller) -> Option<Self> {
        let probe = loop {
            let (running, now) = (RUNS_UNTIL.load(SeqCst), sched::now());
            if running <= now && RUNS_UNTIL.compare_exchange(running, now + PATIENCE_NS, SeqCst, SeqCst).is_ok() {
                break Self { runs_until: now + PATIENCE_NS };
            }
            wait_for(caller, running, || RUNS_UNTIL.load(SeqCst) != running)?;
        };
        wait_for(caller, probe.runs_until - PATIENCE_NS / 2, || VISITORS.load(SeqCst) == 0)?;
        // One that is left has been stopped or killed.
        VISITORS.store(0, SeqCst);
        Some(probe)
    }

    /// Starts `client`'s connection to `to` with `connect`. If that reaches one of `listeners`, it is undone.
    pub fn run<T>(
        &self,
        (client, domain): (&HostSocket, u32),
        to: SocketAddr,
        listeners: &[Arc<Listener>],
        connect: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Option<Finding>)> {
        listeners.iter().for_each(|listener| listener.suspend_deferral(true));
        let started = connect();
        listeners.iter().for_each(|listener| listener.suspend_deferral(false));
        let started = started?;
        let own = socket::peer_name(client.descriptor()).and_then(|_| socket::own_name(client.descriptor()));
        let Some(own) = own.ok().and_then(|own| name::to_inet(&own, domain)) else { return Ok((started, None)) };
        let identify = |accepted: &HostSocket, peer, server| {
            let is_tracked = peer == own && original_destination(accepted, to) == Some(to);
            (is_tracked || (peer, server) == (own, to)).then_some(Finding { client: own, server, is_tracked })
        };
        let Some((finding, _server)) = listeners.iter().find_map(|listener| listener.withdraw(identify)) else {
            return Ok((started, None));
        };
        // The reset comes before the server's close, so that nothing stays in `TIME_WAIT`.
        disconnect(client).map(|()| (started, Some(finding)))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        ENDED.fetch_add(1, SeqCst);
        let _ = RUNS_UNTIL.compare_exchange(self.runs_until, 0, SeqCst, SeqCst);
        CHANGES.wake(Events::IN);
        if HAS_TURNED_AWAY.swap(false, SeqCst) {
            table::listeners().iter().for_each(|listener| listener.announce());
        }
    }
}

/// Waits until `is_over`, or until the deadline. `None` if a signal comes first.
fn wait_for(caller: &Caller, deadline: u64, is_over: impl Fn() -> bool) -> Option<()> {
    let wait = || CHANGES.wait(&caller.thread, Events::IN, Until::Deadline(deadline), || is_over().then_some(()));
    (is_over() || matches!(wait(), Ok(()) | Err(ETIMEDOUT))).then_some(())
}

fn is_running() -> bool {
    let runs_until = RUNS_UNTIL.load(SeqCst);
    runs_until != 0 && sched::now() < runs_until
}

/// Looks at a listener's queue in the kernel with `visit`, unless a probe runs. Its end then wakes the listeners.
pub(super) fn unless_running<T>(visit: impl FnOnce() -> T) -> Option<T> {
    VISITORS.fetch_add(1, SeqCst);
    let is_turned_away = is_running() && {
        HAS_TURNED_AWAY.store(true, SeqCst);
        is_running()
    };
    let result = (!is_turned_away).then(visit);
    if VISITORS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)) == Ok(1) && is_running() {
        CHANGES.wake(Events::IN);
    }
    result
}

/// Marks a moment for [`await_overlapping`].
pub(super) fn ended() -> u64 {
    ENDED.load(SeqCst)
}

/// Waits for the running probe, and says whether any has run since [`ended`] gave `mark`.
pub(super) fn await_overlapping(caller: &Caller, mark: u64) -> bool {
    if is_running() {
        wait_for(caller, RUNS_UNTIL.load(SeqCst), || ended() != mark);
    }
    ended() != mark
}

/// What the client of `accepted` had asked for, in the family of `to`.
fn original_destination(accepted: &HostSocket, to: SocketAddr) -> Option<SocketAddr> {
    let (mut original, level) = ([0; 28], if to.is_ipv4() { SOL_IP } else { SOL_IPV6 });
    socket::get_option(accepted.descriptor(), level, SO_ORIGINAL_DST, &mut original, &mut 0).ok()?;
    name::to_inet(&Name::new(&[&original]), name::domain_of(to.ip()))
}
