//! How a worker knows without a host call that its space has had no event.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use sinter_machine::sys::event_flag::EventFlag;
use sinter_machine::{HostFd, Lock};

/// After so many polls in a row that find nothing, the flag is lowered, at a host call. While polls find events, that
/// would only cost.
const QUIET_POLLS: u64 = 2;
/// The same for the first time, which takes a ring with its descriptor and two pages.
const FIRST_QUIET_POLLS: u64 = 64;

/// One worker's record. Only that worker uses it.
#[derive(Default)]
pub struct Quiet {
    /// While it is low, no event has come since the worker's last poll.
    flag: Lock<Option<EventFlag>>,
    empty_polls: AtomicU64,
    is_delivering: AtomicBool,
    /// Whether the flag was made by a host thread that has been killed, so that nothing raises it.
    is_stale: AtomicBool,
}

impl Quiet {
    /// Gives up the flag, at the start or the end of a host thread.
    pub fn reset(&self) {
        *self.flag.lock() = None;
        self.empty_polls.store(0, Relaxed);
        self.is_delivering.store(false, Relaxed);
    }

    /// Says that the worker has a new host thread. This takes no lock.
    pub fn forget_thread(&self) {
        self.is_stale.store(true, Relaxed);
    }

    /// Whether a poll could find anything that the worker has not seen. One within a delivery could not.
    #[inline]
    pub fn may_have_news(&self) -> bool {
        let is_raised = || self.flag.lock().as_ref().is_none_or(EventFlag::is_raised);
        (self.is_stale.load(Relaxed) || is_raised()) && !self.is_delivering.load(Relaxed)
    }

    pub(super) fn delivering(&self, deliver: impl FnOnce()) {
        self.is_delivering.store(true, Relaxed);
        deliver();
        self.is_delivering.store(false, Relaxed);
    }

    pub(super) fn note_poll(&self, found: usize) {
        self.empty_polls.store(if found == 0 { self.empty_polls.load(Relaxed) + 1 } else { 0 }, Relaxed);
    }

    /// Call this just before a poll. Where the host refuses a ring, every poll stays a host call.
    pub(super) fn lower_flag(&self, watched: &HostFd) {
        let (polls, mut flag) = (self.empty_polls.load(Relaxed), self.flag.lock());
        let is_stale = self.is_stale.load(Relaxed) && self.is_stale.swap(false, Relaxed);
        flag.take_if(|flag| is_stale || polls >= QUIET_POLLS && flag.lower().is_err());
        if flag.is_none() && polls >= FIRST_QUIET_POLLS && polls.is_power_of_two() {
            *flag = EventFlag::new(watched).ok();
        }
    }
}
