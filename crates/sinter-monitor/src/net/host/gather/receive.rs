//! Receives. A round only peeks, and drops the bytes from the kernel once the guest has had them. So a close still
//! resets for unread bytes, and a socket that leaves the pod takes them along.

use alloc::vec;

use linux_raw_sys::net::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL};
use sinter_machine::Guard;

use super::round::Round;
use super::{HostSocket, Queue, State};
use crate::abi::errno::EAGAIN;
use crate::abi::{Address, Result, Sink};
use crate::host::batch::{self, Done, Request};
use crate::host::reactor::Harvest;
use crate::sched;

/// The room for one socket's peek. Copying more twice would cost more than a kernel entry.
const PEEK_BYTES: usize = 2048;

impl HostSocket {
    /// One attempt to receive, by what is known or else by `ask`, which asks the kernel and moves the sink on.
    #[inline]
    pub(in crate::net::host) fn receive_gathered(
        &self,
        flags: u32,
        sink: &mut Sink,
        ask: impl FnOnce(&mut Sink) -> Result<usize>,
    ) -> Result<usize> {
        let room = sink.remaining();
        if flags & !(MSG_DONTWAIT | MSG_WAITALL | MSG_NOSIGNAL) != 0 || room == 0 || !self.is_gathering() {
            return self.receive_settled(sink, ask);
        }
        let round = Round::current();
        round.inspect(|round| round.peek_at_arrivals());
        let mut state = self.gather.state.lock();
        if let Some(round) = round.filter(|round| !state.peeked.0.is_empty() && round.is_busy())
            && let Ok(count) = sink.put(&state.peeked.0[state.peeked.1..])
        {
            (state.peeked.1, state.owed) = (state.peeked.1 + count, state.owed + count);
            if state.peeked.1 == state.peeked.0.len() {
                (state.queue, state.peeked) = (Queue::Empty, Default::default());
            }
            batch::count(1, 0);
            round.enlist(self, state);
            return Ok(count);
        }
        // A call that goes on to wait hears of whatever has come meanwhile.
        let may_rely = || flags & MSG_DONTWAIT == 0 || sched::has_just_looked(self.address());
        if state.queue == Queue::Empty && state.is_heard_here() && self.is_gathering() && may_rely() {
            batch::count(1, 0);
            return Err(EAGAIN);
        }
        self.pay(&mut state);
        state.forget_queue();
        let result = ask(sink);
        state.read_during = Harvest::latest();
        match result {
            Ok(count @ 1..) if count < room && state.is_whole(sink) => {
                (state.queue, state.is_bulky) = (Queue::Empty, count >= PEEK_BYTES);
            }
            Err(EAGAIN) => {
                state.queue = Queue::Empty;
                sched::note_empty(self.address());
            }
            _ => state.is_bulky = true,
        }
        batch::count(1, 1);
        if result == Ok(0) { state.error.take().map_or(result, Err) } else { result }
    }

    fn receive_settled(&self, sink: &mut Sink, ask: impl FnOnce(&mut Sink) -> Result<usize>) -> Result<usize> {
        let (mut state, room) = (self.gather.state.lock(), sink.remaining());
        self.pay(&mut state);
        state.forget_queue();
        let result = ask(sink);
        state.read_during = Harvest::latest();
        batch::count(1, 1);
        if result == Ok(0) && room != 0 { state.error.take().map_or(result, Err) } else { result }
    }

    /// Drops from the kernel the bytes that the guest has had.
    #[inline]
    pub(super) fn pay(&self, state: &mut State) {
        if state.owed != 0 {
            batch::run(vec![Request::Discard(&self.descriptor, state.owed)]);
            state.note_paid();
        }
    }
}

impl State {
    /// Whether a read into `sink` was short for lack of bytes, and not because the room runs past the guest's memory.
    fn is_whole(&mut self, sink: &Sink) -> bool {
        let Sink::Guest(spans) = sink else { return true };
        let mut ends = spans.iter().filter(|span| span.length != 0).map(|it| Address(it.address).plus(it.length - 1));
        ends.all(|end| end.0 == self.probed || end.read::<u8>().inspect(|_| self.probed = end.0).is_ok())
    }

    /// The bytes were in the queue, so dropping them fails only if a reset has emptied it.
    pub(super) fn note_paid(&mut self) {
        (self.owed, self.read_during) = (0, Harvest::latest());
    }

    /// Whether a peek would get bytes that the guest has not had, and the guest's next read be spared.
    pub(super) fn is_worth_a_peek(&self) -> bool {
        self.queue == Queue::Filled && self.owed == 0 && self.peeked.0.is_empty() && !self.is_closed
    }
}

/// Peeks at sockets whose queues hold bytes, with one kernel entry. `room` is kept for the next time.
pub(super) fn peek(sockets: &mut [(&HostSocket, Guard<State>)], room: &mut alloc::vec::Vec<u8>) {
    room.resize(room.len().max(sockets.len() * PEEK_BYTES), 0);
    let rooms = sockets.iter().zip(room.chunks_mut(PEEK_BYTES));
    let results = batch::run(rooms.map(|((socket, _), room)| Request::Peek(&socket.descriptor, room)).collect());
    for (((_, state), bytes), result) in sockets.iter_mut().zip(room.chunks(PEEK_BYTES)).zip(results) {
        match result.map(Done::count) {
            Ok(count @ 1..PEEK_BYTES) => state.peeked = (bytes[..count].to_vec(), 0),
            Ok(_) => state.is_bulky = true,
            Err(EAGAIN) => state.queue = Queue::Unknown,
            Err(errno) => (state.queue, state.error) = (Queue::Unknown, Some(errno)),
        }
    }
}
