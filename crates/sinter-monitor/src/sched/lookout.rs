//! A host thread that waits for host events while every worker of a crew is busy, some with work that should give way.
//!
//! It takes no event: it only kicks such a worker, which then looks for itself. It lasts as long as the crew.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::SeqCst;

use sinter_machine::sys::futex;
use sinter_machine::sys::process::ask_for_short_slices;
use sinter_machine::{spawn, worker};

use super::crew::{Crew, settings};
use super::standing::can_be_outranked;
use super::{device, sharing};

const ABSENT: u32 = 0;
const RESTING: u32 = 1;
const WATCHING: u32 = 2;

/// How long it watches with nothing happening, before it rests until it is posted again.
const PATIENCE_NS: u64 = 250_000_000;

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
    match state.swap(WATCHING, SeqCst) {
        RESTING => futex::wake(state, 1),
        // Without a host thread to spare, events are seen at the next tick.
        ABSENT if spawn::thread(Box::new(move || keep_watch(crew))).is_err() => state.store(ABSENT, SeqCst),
        _ => {}
    }
}

fn keep_watch(crew: &'static Crew) {
    ask_for_short_slices(true);
    let state = &crew.spares.lookout;
    while !crew.is_finished() {
        let has_events = settings().reactor.await_events(crew, PATIENCE_NS);
        state.store(RESTING, SeqCst);
        let lowest = sharing::lowest_below(crew, sharing::NO_RANK);
        if let Some(lane) = lowest.filter(|lane| has_events && can_be_outranked(lane.rank.load(SeqCst))) {
            lane.worker.get().inspect(|worker| worker.kick());
        }
        while !crew.is_finished() && state.load(SeqCst) == RESTING {
            futex::wait(state, RESTING, None);
        }
    }
}

/// Ends the lookout of a crew that has finished, if it has one.
pub(super) fn dismiss(crew: &Crew) {
    match crew.spares.lookout.swap(ABSENT, SeqCst) {
        RESTING => futex::wake(&crew.spares.lookout, 1),
        WATCHING => settings().reactor.ring(crew),
        _ => {}
    }
}
