//! A host thread that waits for host events while every worker of a crew is busy, some with work that should give way.
//!
//! It takes no event: it only kicks such a worker, which then looks for itself. It lasts as long as the crew.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::SeqCst;

use sinter_machine::sys::process::ask_for_short_slices;
use sinter_machine::{spawn, worker};

use super::crew::{Crew, settings};
use super::standing::can_be_outranked;
use super::{device, sharing};

const ABSENT: u32 = 0;
const RESTING: u32 = 1;
const WATCHING: u32 = 2;

/// Makes sure that host events will interrupt the caller, a worker of `crew`.
pub(super) fn post(crew: &'static Crew) {
    if !crew.needs_polling() {
        return;
    }
    if !device::prepare_sleep() {
        worker::current().kick();
    }
    let state = &crew.spares.lookout;
    if state.load(SeqCst) == WATCHING {
        return;
    }
    let before = state.swap(WATCHING, SeqCst);
    let start = || if before == ABSENT { spawn::thread(Box::new(move || keep_watch(crew))) } else { Ok(()) };
    // Without a host thread or a descriptor to spare, events are seen at the next tick.
    if before != WATCHING && settings().reactor.expect_events(crew).and_then(|()| start()).is_err() {
        state.store(before, SeqCst);
    }
}

fn keep_watch(crew: &'static Crew) {
    ask_for_short_slices(true);
    while !crew.is_finished() {
        settings().reactor.await_expected(crew);
        let _ = crew.spares.lookout.compare_exchange(WATCHING, RESTING, SeqCst, SeqCst);
        let lowest = sharing::lowest_below(crew, sharing::NO_RANK);
        if let Some(lane) = lowest.filter(|lane| can_be_outranked(lane.rank.load(SeqCst))) {
            lane.worker.get().inspect(|worker| worker.kick());
        }
    }
}

/// Ends the lookout of a crew that has finished, if it has one.
pub(super) fn dismiss(crew: &Crew) {
    if crew.spares.lookout.swap(ABSENT, SeqCst) != ABSENT {
        settings().reactor.end_await(crew);
    }
}
