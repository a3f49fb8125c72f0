//! Making a server reachable through the kernel and inside the pod at one moment.
//!
//! A socket opens in two steps: on the host, and then in the pod's tables. A client of the pod that missed it there and
//! then reached it on the host would stay on the kernel's path. So an opening and such a detour never overlap.
//!
//! Either can be held up from outside, by a slow file system or a stopped stand-in. The other then goes on without it.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::abi::Events;
use crate::identity::Caller;
use crate::net::Call;
use crate::sched;
use crate::wait::{Until, WaitQueue};

/// How long an opening waits for detours. They wait twice as long for it.
const PATIENCE_NS: u64 = 500_000_000;

static OPENINGS: AtomicUsize = AtomicUsize::new(0);
static DETOURS: AtomicUsize = AtomicUsize::new(0);
/// When the last opening began.
static BEGUN_AT: AtomicU64 = AtomicU64::new(0);
/// How many have ended.
static ENDED: AtomicU64 = AtomicU64::new(0);
/// Woken when either count falls to 0.
static CHANGES: WaitQueue = WaitQueue::new();

/// Says whether `count` has fallen to 0 before the deadline, and before any signal.
fn await_none(caller: &Caller, count: &AtomicUsize, deadline: u64) -> bool {
    let is_none = || (count.load(SeqCst) == 0).then_some(());
    is_none().is_some() || CHANGES.wait(&caller.thread, Events::IN, Until::Deadline(deadline), is_none).is_ok()
}

fn count_down(count: &AtomicUsize) {
    if count.fetch_sub(1, SeqCst) == 1 {
        CHANGES.wake(Events::IN);
    }
}

/// Runs `open`, which takes both steps.
pub(in crate::net) fn open<R>(caller: &Caller, open: impl FnOnce() -> R) -> R {
    let now = sched::now();
    BEGUN_AT.store(now, SeqCst);
    OPENINGS.fetch_add(1, SeqCst);
    await_none(caller, &DETOURS, now + PATIENCE_NS);
    let result = open();
    ENDED.fetch_add(1, SeqCst);
    count_down(&OPENINGS);
    result
}

/// Calls `reach` with the server that `find` finds in the pod. If there is none, none opens until `reach` returns or waits.
#[inline]
pub(in crate::net) fn route<T, R>(
    call: &mut Call,
    find: impl Fn(&Call) -> Option<T>,
    reach: impl FnOnce(&mut Call, Option<T>) -> R,
) -> R {
    let ended = ENDED.load(SeqCst);
    let server = find(call).or_else(|| {
        begin_detour(call);
        if ENDED.load(SeqCst) == ended { None } else { find(call) }
    });
    let result = reach(call, server);
    end_detour(call);
    result
}

fn begin_detour(call: &mut Call) {
    call.is_detour = true;
    DETOURS.fetch_add(1, SeqCst);
    let mut gives_way = true;
    while gives_way && OPENINGS.load(SeqCst) != 0 {
        count_down(&DETOURS);
        gives_way = await_none(call.caller, &OPENINGS, BEGUN_AT.load(SeqCst) + 2 * PATIENCE_NS);
        DETOURS.fetch_add(1, SeqCst);
    }
}

/// Lets servers open again, if this call has kept them from it.
#[inline]
pub(in crate::net) fn end_detour(call: &mut Call) {
    if call.is_detour {
        core::hint::cold_path();
        call.is_detour = false;
        count_down(&DETOURS);
    }
}
