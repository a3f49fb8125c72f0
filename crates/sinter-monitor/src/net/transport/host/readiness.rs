//! What is known of a TCP connection's readiness, so that `epoll_wait` need not ask the kernel about each socket.
//!
//! That something does *not* hold is known from a `poll` or a short read, and stays so until the next event. That
//! something holds is known from a `poll` or an event, and stays so until the next call that could end it. Both need a
//! socket that no process outside the pod can use.
//!
//! The cache's lock is taken last, and is not held over a host call.

use alloc::sync::Arc;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use sinter_control::report::Transport;
use sinter_machine::sys::event::poll_now;
use sinter_machine::{HostFd, Lock, worker};

use super::HostSocket;
use super::shared;
use crate::abi::errno::EAGAIN;
use crate::abi::{Address, Events, Result, Sink};
use crate::net::Options;

/// After one of these a short read no longer means that nothing is left, so the kernel is always asked.
const UNUSUAL: Events = Events::ALWAYS.union(Events::RDHUP).union(Events::PRI);

#[derive(Default)]
struct State {
    is_on: bool,
    /// The events of which it is known whether they hold.
    known: Events,
    /// Those of them that do.
    ready: Events,
    /// The worker that made the last call. A worker delivers the events that it has taken before it runs a guest, so
    /// the events that this one delivers are newer than every call. Another worker's may be older.
    last_caller: usize,
}

/// A host socket's side of this module.
#[derive(Default)]
pub(super) struct Cache {
    state: Lock<State>,
    /// Counts events and calls, and is written under the lock. An answer of the kernel's that one of them has overtaken
    /// is not kept.
    changes: AtomicU64,
}

impl Cache {
    /// To be read before a host call whose answer may be kept.
    #[inline]
    pub(super) fn version(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// Takes in an event, before those who wait are told.
    pub(super) fn note_event(&self, events: Events) {
        let mut state = self.state.lock();
        self.changes.fetch_add(1, SeqCst);
        state.is_on &= !events.intersects(UNUSUAL);
        let is_current = state.last_caller == worker::current().index();
        state.known.set(events, is_current);
        state.ready.set(events, is_current);
    }

    /// Notes that a call has returned which may have ended `events`.
    #[inline]
    pub(super) fn note_call(&self, events: Events) {
        self.note_outcome(events, None);
    }

    /// Notes how a receive without `MSG_PEEK` that began at `version` has ended. `sink` is what is left of its room.
    #[inline]
    pub(super) fn note_receive(&self, version: u64, outcome: Result<usize>, sink: &Sink) {
        let is_drained = outcome.map_or_else(|errno| errno == EAGAIN, |count| count != 0 && has_room(sink));
        self.note_outcome(Events::READABLE, is_drained.then_some(version));
    }

    #[inline]
    fn note_outcome(&self, events: Events, ended_since: Option<u64>) {
        let mut state = self.state.lock();
        let version = self.changes.fetch_add(1, SeqCst);
        state.last_caller = worker::current().index();
        state.known.set(events, ended_since == Some(version));
        state.ready.remove(events);
    }

    /// Which of `wanted` hold as of the last event, if that is known.
    #[inline]
    pub(super) fn get(&self, wanted: Events) -> Option<Events> {
        let state = self.state.lock();
        (state.is_on && state.known.contains(wanted - UNUSUAL)).then(|| state.ready & wanted)
    }

    /// Stops until the socket's next connection.
    pub(super) fn stop(&self) {
        self.state.lock().is_on = false;
    }
}

/// Whether a read that left `sink` was short for lack of bytes, and not because its room ran out or is not mapped.
#[inline]
fn has_room(sink: &Sink) -> bool {
    let Sink::Guest(spans) = sink else { return sink.remaining() != 0 };
    let mut ends = spans.iter().filter(|span| span.length != 0).map(|it| Address(it.address).plus(it.length - 1));
    sink.remaining() != 0 && ends.all(|end| end.read::<u8>().is_ok())
}

impl HostSocket {
    /// Starts to keep the readiness of a new TCP connection.
    pub(super) fn start_cache(&self, options: &Options) {
        let mut state = self.cache.state.lock();
        self.cache.changes.fetch_add(1, SeqCst);
        let is_on = !self.is_shared() && options.needs_kernel(Transport::Local).is_none();
        *state = State { is_on, last_caller: worker::current().index(), ..State::default() };
    }

    /// Notes that an option has been set. Buffer sizes and low-water marks change what is ready, and with a feature
    /// such as kernel TLS a short read proves nothing.
    pub(super) fn note_options(&self, options: &Options) {
        if options.needs_kernel(Transport::Local).is_some() {
            self.cache.stop();
        }
        self.cache.note_call(Events::all());
    }

    /// What it must be watched for, if the guest waits for `wanted`.
    #[inline]
    pub(super) fn to_watch(&self, wanted: Events) -> Events {
        if self.kind.is_tcp() { wanted | Events::READABLE | UNUSUAL } else { wanted }
    }

    /// As [`File::readiness`](crate::file::File::readiness).
    pub fn readiness(&self, wanted: Events) -> Events {
        shared::readiness(self, wanted)
    }

    /// Arms the watch, and asks the kernel what holds now.
    pub fn kernel_readiness(&self, wanted: Events) -> Events {
        let armed = self.arm(wanted);
        let (asked, version) = (self.to_watch(wanted), self.cache.version());
        let events = Events::from_bits_truncate(poll_now(&self.descriptor, asked.bits()));
        let mut state = self.cache.state.lock();
        state.is_on &= armed.is_ok() && !events.intersects(UNUSUAL);
        if self.cache.version() == version {
            (state.known, state.ready) = (state.known | asked, (state.ready - asked) | events);
        }
        let events = events & (wanted | Events::ALWAYS);
        if armed.is_err() && events.is_empty() { Events::ERR } else { events }
    }

    /// As [`File::watch_on_host`](crate::file::File::watch_on_host).
    #[inline]
    pub fn watch_connection(&self, wanted: Events) -> Option<Arc<HostFd>> {
        let is_connection = self.cache.state.lock().is_on && self.end.follows_kernel();
        (is_connection && self.arm(wanted).is_ok()).then(|| self.descriptor.clone())
    }

    /// As [`File::reported_readiness`](crate::file::File::reported_readiness), if the kernel need not be asked.
    #[inline]
    pub fn cached_readiness(&self, wanted: Events) -> Option<Events> {
        shared::cached_readiness(self, wanted)
    }

    /// The same, of the kernel's socket alone.
    #[inline]
    pub fn cached_kernel_readiness(&self, wanted: Events) -> Option<Events> {
        self.watch.get()?;
        self.cache.get(wanted).filter(|_| self.arm(wanted).is_ok())
    }
}
