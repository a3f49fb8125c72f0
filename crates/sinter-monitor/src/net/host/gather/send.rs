//! Sends, shutdowns and closes.
//!
//! A send is put off only while the kernel's buffer is known to have room, so back-pressure stays the kernel's. If the
//! kernel refuses bytes all the same, the socket is stuck: it takes no more, and outlives its close, until they are out.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::mem;

use linux_raw_sys::net::{
    MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, SHUT_RD, SHUT_WR, SO_MEMINFO, SOL_SOCKET, SOL_TCP, TCP_USER_TIMEOUT,
};
use sinter_machine::Lock;
use sinter_machine::sys::socket;
use zerocopy::IntoBytes;

use super::round::Round;
use super::{HostSocket, State};
use crate::abi::errno::{EAGAIN, EPIPE};
use crate::abi::{Events, Result, Source};
use crate::host::batch::{self, Done, Request};
use crate::sched::{self, Thread};
use crate::wait::{Until, WaitQueue};

/// The most that one socket's outbox holds. For more, the copy would cost more than it saves.
const OUTBOX_BYTES: usize = 16 << 10;
/// An outbox of up to this size is kept for the next send.
const KEPT_BYTES: usize = 256;
/// What the kernel charges for a segment, besides its bytes.
const SEGMENT_CHARGE: usize = 1024;
/// How long a closed socket that is stuck waits for its peer to read, as an orphan does in Linux.
const ORPHAN_TIMEOUT_MS: i32 = 100_000;

static STUCK: Lock<Vec<Arc<HostSocket>>> = Lock::new(Vec::new());
static PROGRESS: WaitQueue = WaitQueue::new();

/// Waits until the kernel has every byte that guests were told is sent. False if the wait ended first.
pub fn await_stuck_sends(thread: &Arc<Thread>, until: Until) -> bool {
    super::finish_sends();
    PROGRESS.wait(thread, Events::OUT, until, || STUCK.lock().is_empty().then_some(())).is_ok()
}

pub(super) fn note_progress() {
    PROGRESS.wake_all();
}

impl HostSocket {
    /// One attempt to send: later, or else now by `send`. Neither moves the source on.
    #[inline]
    pub(in crate::net::host) fn send_gathered(
        &self,
        flags: u32,
        source: &Source,
        send: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let (length, is_plain) = (source.remaining(), flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) == 0);
        if is_plain
            && (1..=OUTBOX_BYTES).contains(&length)
            && let Some(round) = Round::current().filter(|round| round.is_busy() || self.gather.state.lock().owes_cork)
            && self.put_off(round, source, length)
        {
            batch::count(1, 0);
            return Ok(length);
        }
        sched::run_errands();
        let mut state = self.gather.state.lock();
        self.push_out(&mut state);
        match state.error.take() {
            Some(errno) => return Err(errno),
            None if state.is_stuck => return Err(if state.is_shut { EPIPE } else { EAGAIN }),
            None => state.credit = state.credit.saturating_sub(length + SEGMENT_CHARGE),
        }
        state.has_said_more = flags & MSG_MORE != 0;
        drop(state);
        batch::count(1, 1);
        send()
    }

    fn put_off(&self, round: &Round, source: &Source, length: usize) -> bool {
        let mut state = self.gather.state.lock();
        if !state.outbox.is_empty() && (!round.is_last(state.turn) || state.outbox.len() + length > OUTBOX_BYTES) {
            // These bytes may not overtake those that were sent elsewhere meanwhile.
            drop(state);
            sched::run_errands();
            state = self.gather.state.lock();
            self.push_out(&mut state);
        }
        if !self.is_gathering() || !state.is_heard_here() || state.is_stuck || state.error.is_some() {
            return false;
        }
        if state.credit <= length + SEGMENT_CHARGE {
            state.credit = self.ask_credit().saturating_sub(state.outbox.len() + SEGMENT_CHARGE);
        }
        if state.credit <= length + SEGMENT_CHARGE || source.copy_to(&mut state.outbox).is_err() {
            return false;
        }
        (state.credit, state.turn) = (state.credit - length - SEGMENT_CHARGE, round.next_turn());
        round.enlist(self, state);
        true
    }

    /// How much the send buffer takes until it is half full. Up to there, the socket is writable too.
    fn ask_credit(&self) -> usize {
        const SEND_BUFFER: usize = 3;
        const QUEUED: usize = 5;
        let mut figures = [0u32; QUEUED + 1];
        batch::count(0, 1);
        let asked = socket::get_option(&self.descriptor, SOL_SOCKET, SO_MEMINFO, figures.as_mut_bytes(), &mut 0);
        asked.map_or(0, |()| (figures[SEND_BUFFER] / 2).saturating_sub(figures[QUEUED]) as usize)
    }

    /// Offers the outbox to the kernel now, behind its cork.
    #[inline]
    pub(super) fn push_out(&self, state: &mut State) {
        self.pay_cork(state);
        if !state.outbox.is_empty() {
            let result = batch::run(vec![Request::Send(&self.descriptor, &state.outbox)]).pop();
            self.note_sent(state, result.unwrap_or(Err(EAGAIN)));
        }
    }

    /// Takes in what came of offering the outbox.
    pub(super) fn note_sent(&self, state: &mut State, result: Result<Done>) {
        match result.map(Done::count) {
            Ok(count) if count < state.outbox.len() => drop(state.outbox.drain(..count)),
            Err(EAGAIN) => {}
            Ok(_) if state.outbox.capacity() <= KEPT_BYTES => state.outbox.clear(),
            Ok(_) => state.outbox = Vec::new(),
            // The connection has ended, and with it what Linux would have had in its buffer. Later sends get EPIPE.
            Err(errno) => (state.outbox, state.error) = (Vec::new(), state.error.or((errno != EPIPE).then_some(errno))),
        }
        match (mem::replace(&mut state.is_stuck, !state.outbox.is_empty()), state.is_stuck) {
            (false, true) => {
                state.credit = 0;
                STUCK.lock().extend(self.this.upgrade());
                // It is watched already, so this changes a registration, which does not fail.
                let _ = self.arm(Events::WRITABLE);
            }
            (true, false) => {
                // The caller holds a reference, so this is not the last.
                STUCK.lock().retain(|other| other.address() != self.address());
                if state.is_shut {
                    let _ = socket::shutdown(&self.descriptor, SHUT_WR);
                }
            }
            _ => {}
        }
    }

    /// Whether the kernel has yet to take bytes that the guest was told are sent.
    pub fn is_stuck(&self) -> bool {
        self.gather.state.lock().is_stuck
    }

    /// Whether the kernel has all of a settled socket's bytes, and its error too.
    pub fn is_caught_up(&self) -> bool {
        let state = self.gather.state.lock();
        !state.is_stuck && state.error.is_none()
    }

    /// `shutdown`, after all that was sent.
    pub fn shutdown(&self, how: u32) -> Result<()> {
        self.stop_gathering();
        sched::run_errands();
        let mut state = self.gather.state.lock();
        if !state.is_stuck || how == SHUT_RD {
            return socket::shutdown(&self.descriptor, how);
        }
        state.is_shut = true;
        if how == SHUT_WR { Ok(()) } else { socket::shutdown(&self.descriptor, SHUT_RD) }
    }

    /// The guest's socket is done with the connection. Under load, the host's close joins a round.
    pub fn release(&self, reset: bool) {
        if !self.was_gathering() {
            return;
        }
        let mut state = self.gather.state.lock();
        if let Some(round) = Round::current().filter(|round| !reset && !state.is_stuck && round.is_busy()) {
            state.is_closed = true;
            batch::count(1, 0);
            return round.enlist(self, state);
        }
        drop(state);
        batch::count(1, 1);
        self.stop_gathering();
        sched::run_errands();
        state = self.gather.state.lock();
        if reset {
            self.note_sent(&mut state, Err(EPIPE));
        }
        self.bound_orphan(&state);
    }

    /// Keeps a closed socket from staying stuck for ever.
    pub(super) fn bound_orphan(&self, state: &State) {
        if state.is_stuck {
            let _ = socket::set_int(&self.descriptor, SOL_TCP, TCP_USER_TIMEOUT, ORPHAN_TIMEOUT_MS);
        }
    }
}
