//! Freeing what idle channels hold. The timer runs only while some channel has lately been used.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use sinter_channel::ring::Corrupt;
use sinter_machine::{Lock, Once};

use super::offer::UNANSWERED;
use super::{HostSocket, Relaxed, State, budget, chores, visit};
use crate::sched::{self, Expire, Timer};

/// A channel that has been idle for a whole period keeps only the first page of each ring. Its next message pays for a few faults.
const PERIOD_NS: u64 = 500_000_000;

/// The ends that have been used since they were last trimmed.
static ACTIVE: Lock<Vec<Weak<HostSocket>>> = Lock::new(Vec::new());

/// Held while this module keeps a socket from closing.
static VISIT: Lock<()> = Lock::new(());

fn visit_if_open(host: &Weak<HostSocket>, work: impl FnOnce(&mut State, &HostSocket) -> Result<(), Corrupt>) {
    let _turn = VISIT.lock();
    if let Some(host) = host.upgrade().filter(|host| !host.end.is_closing.load(Relaxed)) {
        let _ = visit(&host, |state| work(state, &host));
    }
}

/// Sees to it that a visit does not put off the close that the guest is making.
#[inline]
pub fn prepare_close(host: &HostSocket) {
    if host.end.has_channel() {
        let _turn = VISIT.lock();
        host.end.is_closing.store(true, Relaxed);
    }
}

struct Sweeper(Timer);

impl Expire for Sweeper {
    fn expire(&self, _now: u64) {
        chores::add(|| {
            let hosts = core::mem::take(&mut *ACTIVE.lock());
            hosts.iter().for_each(|host| visit_if_open(host, State::sweep));
            budget::free_orphans();
        });
    }
}

/// An end's side of this module.
#[derive(Default)]
pub(super) struct Activity {
    is_listed: bool,
    is_used: bool,
    /// Whether the sweep has seen its present offer before.
    is_offer_old: bool,
}

impl Activity {
    /// Says that the end has been used.
    #[inline]
    pub fn note(&mut self, host: &HostSocket) {
        self.is_used = true;
        if !self.is_listed {
            self.list(host);
        }
    }

    #[cold]
    fn list(&mut self, host: &HostSocket) {
        self.is_listed = true;
        ACTIVE.lock().push(host.weak());
        schedule();
    }
}

/// Sees to it that a sweep comes within a period.
pub(super) fn schedule() {
    static SWEEPER: Once<Arc<Sweeper>> = Once::new();
    let sweeper = SWEEPER.get_or_init(|| Arc::new_cyclic(|this: &Weak<Sweeper>| Sweeper(Timer::new(this.clone()))));
    sweeper.0.set_no_later_than(sched::now() + PERIOD_NS);
}

impl State {
    fn sweep(&mut self, host: &HostSocket) -> Result<(), Corrupt> {
        let Activity { is_used, is_offer_old, .. } = core::mem::take(&mut self.activity);
        match self.offer.as_ref().map(|offer| offer.attempt()) {
            Some(attempt) if is_offer_old => self.fail_offer(host, attempt, UNANSWERED),
            offer => self.activity.is_offer_old = offer.is_some(),
        }
        if let Some(channel) = &mut self.channel {
            channel.age = channel.age.saturating_add(1);
            let (age, rings) = (channel.age, channel.rings()?);
            if rings.writer.window(rings.view.page()).is_some() {
                self.claim = None;
            } else if age >= 2 {
                self.end(host, UNANSWERED)?;
            }
        }
        self.drop_spent_channel(host)?;
        match &mut self.channel {
            Some(channel) if !is_used => {
                let rings = channel.rings()?;
                if rings.writer.is_empty(rings.view.page())? {
                    rings.pages.trim();
                }
                channel.unmap();
            }
            None if self.offer.is_none() => {}
            _ => self.activity.list(host),
        }
        Ok(())
    }
}

/// Does what the peer has asked of the monitor: to make or answer a recall, or to see that a ring is empty.
pub(super) fn attend(host: &Weak<HostSocket>) {
    visit_if_open(host, |state, host| {
        state.activity.note(host);
        if let Some(channel) = &mut state.channel {
            let rings = channel.rings()?;
            rings.untold.needs_monitor |=
                rings.reader.is_asked_to_recall(rings.view.page()) && rings.reader.recall(rings.view.page());
        }
        state.drop_spent_channel(host)
    });
}
