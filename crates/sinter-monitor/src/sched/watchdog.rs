//! The watchdog's host thread. The core's module of this name says what it does.
//!
//! It sleeps on an epoll instance of its own, in which each space's is a one-shot entry. So a worker can have it wait for
//! the space's events without waking it, and it takes none of them.

use alloc::boxed::Box;

use linux_raw_sys::general::{EPOLLET, EPOLLIN, EPOLLONESHOT};
use sinter_machine::errno::ENOENT;
use sinter_machine::sys::event::{Doorbell, Epoll, Event};
use sinter_machine::sys::process::set_name;
use sinter_machine::{Once, Result, clock, spawn, worker as host};

use super::scheduler::pod;
use super::worker::{perform, timeout};
use super::{Space, Worker, device, mailbox, tick, worker};

const DOORBELL: u64 = u64::MAX;

static SLEEP: Once<(Epoll, Doorbell)> = Once::new();

/// Starts the watchdog as a host thread of the caller's space.
pub fn start_watchdog() -> Result<()> {
    if SLEEP.get().is_none() {
        let (epoll, doorbell) = (Epoll::new()?, Doorbell::new()?);
        epoll.add(doorbell.descriptor(), Event { bits: EPOLLIN | EPOLLET, token: DOORBELL })?;
        SLEEP.get_or_init(|| (epoll, doorbell));
    }
    spawn::thread(Box::new(|| _ = SLEEP.get().inspect(|(epoll, _)| keep_watch(epoll))))
}

fn keep_watch(epoll: &Epoll) {
    host::set_local::<Worker>(None);
    // The name is only for whoever lists the threads.
    let _ = set_name(c"sinter-watchdog");
    let mut round_at = 0;
    loop {
        tick::end_if_orphaned();
        host::ask_for_short_slices(pod().has_ranks());
        let now = clock::now();
        if now >= round_at {
            round_at = pod().watchdog_round(now, perform);
        }
        for &Event { token, .. } in epoll.wait(&mut [Event::default(); 16], timeout(round_at)) {
            let space = (token != DOORBELL).then(|| pod().spaces().find(|space| space.driver.id() as u64 == token));
            round_at = round_at.min(space.flatten().map_or(0, |space| space.on_host_event(clock::now(), perform)));
        }
    }
}

pub(super) fn wake() {
    SLEEP.get().inspect(|(_, doorbell)| doorbell.ring());
}

/// Has the watchdog told of the space's next host event, or of one that is there.
pub(super) fn watch(space: &'static Space) {
    let is_quiet = (worker::current().is_none() || device::prepare_sleep()) & mailbox::prepare_sleep(space);
    let Some(((epoll, _), poller)) = SLEEP.get().zip(space.driver.poller.get()) else { return };
    let event = Event { bits: EPOLLIN | EPOLLONESHOT, token: space.driver.id() as u64 };
    let armed = match epoll.modify(poller.descriptor(), event) {
        Err(ENOENT) => epoll.add(poller.descriptor(), event),
        armed => armed,
    };
    // A wait that cannot be had is taken as having ended, so the space looks for itself.
    if armed.is_err() || !is_quiet {
        space.on_host_event(clock::now(), perform);
    }
}
