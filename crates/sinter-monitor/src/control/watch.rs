//! Sends a tap's records to `sinter trace` or `sinter capture`.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use sinter_control::pod::{Command, Event};

use crate::abi::Events;
use crate::abi::errno::ETIMEDOUT;
use crate::host::link::Link;
use crate::observe::Tap;
use crate::sched::Thread;
use crate::wait::{Until, WaitQueue};

/// Records are collected for this long, so that guests wake nobody.
pub(super) const BATCH_NS: u64 = 20_000_000;
/// How long the end of the pod waits for watchers to take their last records.
const FAREWELL_NS: u64 = 2_000_000_000;

static WATCHERS: AtomicUsize = AtomicUsize::new(0);
static LEFT: WaitQueue = WaitQueue::new();
static POD_ENDS: AtomicBool = AtomicBool::new(false);

/// Sends batches, each made into an event by `wrap`, until the peer says anything or hangs up, or the pod ends.
pub(super) fn follow<T: Clone>(
    link: &Link,
    thread: &Arc<Thread>,
    tap: &'static Tap<T>,
    wrap: fn(Vec<T>, u64) -> Event,
) {
    WATCHERS.fetch_add(1, SeqCst);
    let subscription = tap.subscribe();
    super::domains::renew_taps();
    link.send(&wrap(Vec::new(), 0));
    let mut goes_on = true;
    while goes_on {
        goes_on = matches!(link.receive::<Command>(thread, Until::timeout(Some(BATCH_NS))), Err(ETIMEDOUT))
            && !POD_ENDS.load(SeqCst);
        let (records, dropped) = subscription.take();
        if !records.is_empty() || dropped > 0 {
            link.send(&wrap(records, dropped));
            goes_on &= link.drain(thread, Until::Done).is_ok();
        }
    }
    drop(subscription);
    super::domains::renew_taps();
    WATCHERS.fetch_sub(1, SeqCst);
    LEFT.wake_all();
}

/// Lets every watcher send what it has.
pub(super) fn finish(thread: &Arc<Thread>) {
    POD_ENDS.store(true, SeqCst);
    // One that does not read loses its last records.
    let _ =
        LEFT.wait(thread, Events::IN, Until::timeout(Some(FAREWELL_NS)), || (WATCHERS.load(SeqCst) == 0).then_some(()));
}
