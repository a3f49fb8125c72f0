//! A lane's round: the sockets whose calls it has put off, those that it may peek at, and the files that it has to close.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::mem;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use sinter_machine::{Guard, HostFd, Lock, clock};

use super::{HostSocket, State, receive};
use crate::host::batch::{self, ENTRIES, Request};
use crate::host::reactor::Harvest;
use crate::sched::{self, Errands};

/// How long a lane gathers after it has found bytes on several sockets at once.
const BUSY_NS: u64 = 2_000_000;
/// It goes on for this much longer for each of them, since serving many takes longer.
const BUSY_NS_A_SOCKET: u64 = 100_000;
/// A round is run when it has this many sockets, so that their peers are not left idle for long.
const SOCKETS: usize = 16;
/// It is run when it has this many files, too.
const FILES: usize = 2 * SOCKETS;
/// With fewer sockets than this, a peek and the later discard save no kernel entry.
const LEAST_PEEKS: usize = 3;

static ROUNDS: Lock<Vec<&'static Round>> = Lock::new(Vec::new());

#[derive(Default)]
struct Arrivals {
    harvest: Harvest,
    /// On how many sockets that harvest has found bytes.
    count: u64,
    /// Those of them that are worth a peek.
    sockets: Vec<Weak<HostSocket>>,
    room: Vec<u8>,
}

/// Only the lane's worker uses it, but for [`finish_sends`].
#[derive(Default)]
pub(super) struct Round {
    /// Locked for as long as the round runs.
    listed: Lock<Vec<Arc<HostSocket>>>,
    files: Lock<Vec<Arc<HostFd>>>,
    is_known: AtomicBool,
    last_turn: AtomicU64,
    busy_until: AtomicU64,
    arrivals: Lock<Arrivals>,
    has_arrivals: AtomicBool,
}

/// Runs every lane's round.
pub fn finish_sends() {
    let rounds = ROUNDS.lock().clone();
    rounds.into_iter().for_each(Round::run);
}

/// Whether the caller's lane is under load, and so gathers its host calls.
#[inline]
pub fn is_under_load() -> bool {
    sched::existing_errands().is_some_and(Round::is_busy)
}

/// Keeps a reference to a file until the caller's next round, which drops it before it sends.
#[inline]
pub fn close_with_round(file: Arc<HostFd>) {
    let Some(round) = Round::current() else { return };
    if round.files.lock().len() >= FILES {
        round.run();
    }
    round.files.lock().push(file);
    sched::owe_errands();
}

impl Round {
    #[inline]
    pub(super) fn current() -> Option<&'static Self> {
        let round = sched::errands(Self::default)?;
        if !round.is_known.load(Relaxed) {
            round.is_known.store(true, Relaxed);
            ROUNDS.lock().push(round);
        }
        Some(round)
    }

    /// Whether other requests are about. A lone one waits for no round.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        clock::rough() < self.busy_until.load(Relaxed)
    }

    pub(super) fn next_turn(&self) -> u64 {
        let turn = self.last_turn.load(Relaxed) + 1;
        self.last_turn.store(turn, Relaxed);
        turn
    }

    pub(super) fn is_last(&self, turn: u64) -> bool {
        self.last_turn.load(Relaxed) == turn
    }

    /// Notes that `harvest` has found bytes on a socket.
    pub(super) fn note_arrival(&self, socket: &HostSocket, harvest: Harvest, wants_peek: bool) {
        let mut arrivals = self.arrivals.lock();
        arrivals.count = if mem::replace(&mut arrivals.harvest, harvest) == harvest { arrivals.count + 1 } else { 1 };
        if arrivals.count > 1 {
            let until = clock::rough() + BUSY_NS + arrivals.count * BUSY_NS_A_SOCKET;
            self.busy_until.store(until.max(self.busy_until.load(Relaxed)), Relaxed);
        }
        if wants_peek && arrivals.sockets.len() < ENTRIES && batch::saves_time() {
            arrivals.sockets.push(socket.this.clone());
            self.has_arrivals.store(true, Relaxed);
        }
    }

    /// Copies what has arrived on the sockets that guests are about to read.
    #[inline]
    pub(super) fn peek_at_arrivals(&self) {
        if !self.has_arrivals.load(Relaxed) {
            return;
        }
        self.has_arrivals.store(false, Relaxed);
        let mut arrivals = self.arrivals.lock();
        if arrivals.sockets.len() < LEAST_PEEKS {
            return arrivals.sockets.clear();
        }
        let sockets: Vec<_> = arrivals.sockets.drain(..).filter_map(|socket| socket.upgrade()).collect();
        let mut locked: Vec<_> = sockets.iter().filter_map(|it| Some((&**it, it.gather.state.try_lock()?))).collect();
        locked.retain(|(socket, state)| socket.is_gathering() && state.is_worth_a_peek());
        sched::note_reading(core::ptr::from_ref(self).addr());
        receive::peek(&mut locked, &mut arrivals.room);
        drop((locked, arrivals));
    }

    /// Has a socket's calls made with this round, unless another has it already.
    pub(super) fn enlist(&self, socket: &HostSocket, mut state: Guard<State>) {
        if mem::replace(&mut state.is_listed, true) {
            return;
        }
        // More is about to follow a cork, so the round waits for the next socket.
        let most = SOCKETS + usize::from(state.owes_cork);
        drop(state);
        let mut listed = self.listed.lock();
        if listed.len() >= SOCKETS {
            drop(listed);
            self.run();
            listed = self.listed.lock();
        }
        listed.extend(socket.this.upgrade());
        let is_full = listed.len() >= most;
        drop(listed);
        if is_full { self.run() } else { sched::owe_errands() }
    }
}

impl Errands for Round {
    fn run(&self) {
        let mut listed = self.listed.lock();
        let files: Vec<_> = self.files.lock().drain(..).filter_map(Arc::into_inner).collect();
        if !files.is_empty() {
            batch::close(files);
        }
        if listed.is_empty() {
            return;
        }
        let mut locked: Vec<_> = listed.iter().map(|socket| (&**socket, socket.gather.state.lock())).collect();
        locked.sort_by_key(|(_, state)| state.turn);
        for (socket, state) in locked.iter_mut().filter(|(_, state)| !state.outbox.is_empty()) {
            socket.pay_cork(state);
        }
        let mut requests = Vec::with_capacity(2 * locked.len());
        for (socket, state) in &locked {
            requests.extend((state.owed != 0).then(|| Request::Discard(&socket.descriptor, state.owed)));
            requests.extend((!state.outbox.is_empty()).then(|| Request::Send(&socket.descriptor, &state.outbox)));
        }
        let mut results = batch::run(requests).into_iter();
        for (socket, mut state) in locked {
            if state.owed != 0 {
                results.next();
                state.note_paid();
            }
            if !state.outbox.is_empty()
                && let Some(result) = results.next()
            {
                socket.note_sent(&mut state, result);
            }
            if state.is_closed {
                socket.bound_orphan(&state);
            }
            state.is_listed = false;
        }
        // A socket that something else still holds is closed when that lets go.
        let last = listed.drain(..).filter_map(Arc::into_inner).filter_map(HostSocket::into_descriptor);
        batch::run(last.map(Request::Close).collect());
    }
}
