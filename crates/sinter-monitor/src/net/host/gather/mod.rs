//! Gathering the host calls of TCP connections, and leaving out those whose answer is known.
//!
//! It is for connections that only this pod holds and whose other end is outside it. Everything that is not a plain
//! send, receive, poll or close first [settles](HostSocket::settle) the socket, and then finds in the kernel all that
//! it would find on Linux.
//!
//! Lock order: `ROUNDS`, a round, a socket's state (several only under their round), `STUCK`, a watch's locks.

mod cork;
mod receive;
mod round;
mod send;

use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::net::{SO_PEEK_OFF, SOL_SOCKET};
use round::Round;
pub use round::{close_with_round, finish_sends, is_under_load};
pub use send::await_stuck_sends;
use sinter_machine::Lock;

use super::HostSocket;
use crate::abi::{Errno, Events};
use crate::host::reactor::Harvest;
use crate::net::{Opt, Options};
use crate::sched::{self, Crew};

/// After one of these a short read no longer means that nothing is left, so the kernel is always asked.
const UNUSUAL: Events = Events::ALWAYS.union(Events::RDHUP).union(Events::PRI);

/// What is known of a socket's receive queue, beyond the bytes that are owed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Queue {
    #[default]
    Unknown,
    /// It was empty, and no event has come since.
    Empty,
    /// It holds bytes.
    Filled,
}

#[derive(Default)]
struct State {
    /// The crew that last told of an event. Only there does the lack of one mean anything.
    heard_by: Option<usize>,
    queue: Queue,
    /// The last harvest that may have begun before bytes were last taken from the kernel.
    read_during: Harvest,
    /// A copy of all that the queue held, and how much of it the guest has had.
    peeked: (Vec<u8>, usize),
    /// How many bytes the guest has had that the kernel still holds.
    owed: usize,
    /// The last address of the guest's that was found to be mapped, at the end of a read's room.
    probed: usize,
    /// Whether its last read was too long for a peek.
    is_bulky: bool,
    /// Bytes that the guest was told are sent.
    outbox: Vec<u8>,
    /// Their place in the order of their round's sends.
    turn: u64,
    /// How much more the kernel's send buffer is sure to take.
    credit: usize,
    /// Whether the guest has set `TCP_CORK`, and the kernel has not been told.
    owes_cork: bool,
    /// Whether the kernel may be holding bytes back for `MSG_MORE`, which taking out a cork must release.
    has_said_more: bool,
    /// Whether the kernel has refused part of the outbox.
    is_stuck: bool,
    /// Whether `shutdown` waits for the outbox.
    is_shut: bool,
    /// The socket's error, which a gathered call has taken from the kernel.
    error: Option<Errno>,
    is_listed: bool,
    is_closed: bool,
}

/// A host socket's side of this module.
#[derive(Default)]
pub(super) struct Gather {
    /// Whether calls may be put off or left out.
    is_on: AtomicBool,
    /// Whether they ever might, so that there may be something to settle.
    was_on: AtomicBool,
    state: Lock<State>,
}

impl State {
    fn is_heard_here(&self) -> bool {
        self.heard_by.is_some() && self.heard_by == Crew::current().map(Crew::id)
    }

    fn forget_queue(&mut self) {
        (self.queue, self.peeked) = Default::default();
    }
}

impl HostSocket {
    /// Starts to gather, unless the options forbid it. For a TCP connection with a peer outside the pod.
    pub fn start_gathering(&self, options: &Options) {
        if !allow_gathering(options) || self.is_shared() {
            return;
        }
        // The socket may have had a connection, or tried for one, before.
        let mut state = self.gather.state.lock();
        *state = State { read_during: Harvest::latest(), is_listed: state.is_listed, ..State::default() };
        drop(state);
        self.gather.was_on.store(true, SeqCst);
        self.gather.is_on.store(true, SeqCst);
        if self.watch.get().is_some() && self.arm(Events::empty()).is_err() {
            self.stop_gathering();
        }
    }

    /// Stops gathering if the options now forbid it.
    pub fn follow_options(&self, options: &Options) {
        if !allow_gathering(options) {
            self.stop_gathering();
        }
    }

    /// Stops for good.
    pub fn stop_gathering(&self) {
        self.gather.is_on.store(false, SeqCst);
        self.settle();
    }

    #[inline]
    pub(super) fn is_gathering(&self) -> bool {
        self.gather.is_on.load(Relaxed)
    }

    #[inline]
    pub(super) fn was_gathering(&self) -> bool {
        self.gather.was_on.load(Relaxed)
    }

    /// What it must be watched for, if the guest waits for `wanted`.
    #[inline]
    pub(super) fn to_watch(&self, wanted: Events) -> Events {
        if self.is_gathering() { wanted | Events::READABLE | UNUSUAL } else { wanted }
    }

    /// Makes the calls that were put off, and forgets what a call of another kind could change.
    pub(super) fn settle(&self) {
        if self.was_gathering() {
            self.catch_up();
            let mut state = self.gather.state.lock();
            state.forget_queue();
            state.credit = 0;
        }
    }

    /// Makes the calls that were put off. Its bytes go after those that the lane's threads sent earlier.
    fn catch_up(&self) {
        if !self.gather.state.lock().outbox.is_empty() {
            sched::run_errands();
        }
        let mut state = self.gather.state.lock();
        self.pay(&mut state);
        self.push_out(&mut state);
    }

    /// Takes in an event before those who wait are told.
    pub(super) fn hear(&self, events: Events, harvest: Harvest) {
        if events.intersects(UNUSUAL) {
            self.gather.is_on.store(false, SeqCst);
        }
        let mut state = self.gather.state.lock();
        state.heard_by = Crew::current().map(Crew::id);
        if events.intersects(Events::IN | UNUSUAL) {
            state.forget_queue();
            // Another worker may have taken the bytes while the event was on its way.
            state.queue = if state.owed == 0 && state.read_during < harvest { Queue::Filled } else { Queue::Unknown };
        }
        let was_stuck = state.is_stuck;
        if was_stuck {
            self.push_out(&mut state);
        }
        let (is_freed, wants_peek) = (was_stuck && !state.is_stuck, state.queue == Queue::Filled && !state.is_bulky);
        drop(state);
        if is_freed {
            send::note_progress();
        }
        if events.contains(Events::IN)
            && let Some(round) = Round::current()
        {
            round.note_arrival(self, harvest, wants_peek && self.is_gathering());
        }
    }

    /// What holds now, if that is known.
    pub(super) fn known_readiness(&self, wanted: Events) -> Option<Events> {
        let known = || {
            let state = self.gather.state.lock();
            let asks_room = wanted.intersects(Events::WRITABLE);
            let is_known = self.is_gathering() && state.is_heard_here() && state.queue != Queue::Unknown;
            let readable = if state.queue == Queue::Filled { Events::READABLE } else { Events::empty() };
            let writable = if asks_room { Events::WRITABLE } else { Events::empty() };
            (is_known && (!asks_room || state.credit != 0)).then_some(readable | writable)
        };
        let events = known()?;
        if events.contains(Events::IN) || sched::has_just_looked(self.address()) {
            return Some(events);
        }
        // Under load many sockets are asked in a row, and one look answers for them all.
        Round::current().filter(|round| round.is_busy())?;
        sched::poll_host();
        known().filter(|_| sched::has_just_looked(self.address()))
    }

    /// What `ask` gets from the kernel, made to agree with what the guest has been told.
    pub(super) fn asked_readiness(&self, wanted: Events, ask: impl FnOnce(Events) -> Events) -> Events {
        if wanted.intersects(Events::WRITABLE) {
            self.catch_up();
        }
        let mut state = self.gather.state.lock();
        self.pay(&mut state);
        let mut events = ask(self.to_watch(wanted));
        if events.intersects(UNUSUAL) {
            self.gather.is_on.store(false, SeqCst);
        }
        state.forget_queue();
        state.queue = if events.contains(Events::IN) { Queue::Filled } else { Queue::Empty };
        events.set(Events::WRITABLE, events.contains(Events::OUT) && (!state.is_stuck || state.is_shut));
        if state.error.is_some() { events | Events::ERR } else { events }
    }

    /// The error that the kernel would still hold, had no call been put off.
    pub fn take_error(&self) -> Option<Errno> {
        self.settle();
        self.gather.state.lock().error.take()
    }

    #[inline]
    pub(super) fn address(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }
}

fn allow_gathering(options: &Options) -> bool {
    options.needs_kernel().is_none()
        && options.given(Opt::LowWater).is_none_or(|bytes| bytes <= 1)
        && options.given(Opt::UnsentLowWater).is_none()
        && options.other(SOL_SOCKET, SO_PEEK_OFF).is_none()
}
