//! `epoll_wait`: turning the entries that may be ready into events.

use core::mem;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::Guard;
use sinter_machine::sys::event;
use sinter_machine::sys::process::yield_cpu;

use super::set::{Loan, Set, Verdict};
use super::{Epoll, EpollEvent, Patience};
use crate::abi::errno::{EINTR, EINVAL, ETIMEDOUT};
use crate::abi::{Address, Result};
use crate::file::OpenFile;
use crate::identity::Caller;
use crate::reactor::Polls;
use crate::sched::{self, Scheduler};
use crate::wait::Sleepers;

impl Epoll {
    /// Waits for events, and writes up to `room` of them to `array`.
    pub fn wait(&self, caller: &Caller, array: Address, room: usize, patience: Patience) -> Result<usize> {
        let mut harvest = Harvest::new(Some(array), room);
        sched::begin_event_wait(&caller.thread);
        let mut set = self.shared.set.lock();
        if set.host_entries != 0 {
            set = self.watch_from_here(set);
        }
        let mut outcome = Ok(());
        loop {
            let until = patience.until().filter(|_| outcome.is_ok());
            set = self.gather(set, &mut harvest, until.is_some());
            if harvest.found != 0 || harvest.fault.is_err() {
                break;
            }
            if set.has_candidates() {
                continue;
            }
            let Some(until) = until else {
                if set.lent == 0 {
                    break;
                }
                set = self.await_loans(set);
                continue;
            };
            (set, outcome) = Sleepers::sleep(&self.shared.set, set, |set| &mut set.sleepers, &caller.thread, until);
        }
        self.pass_on(set);
        match outcome {
            _ if harvest.found != 0 => Ok(harvest.found),
            Ok(()) | Err(ETIMEDOUT) => harvest.fault.map(|()| 0),
            Err(_) => harvest.fault.and(Err(EINTR)),
        }
    }

    /// Whether a wait would find anything now.
    pub(super) fn has_events(&self) -> bool {
        let mut harvest = Harvest::new(None, 1);
        let mut set = self.shared.set.lock();
        loop {
            set = self.gather(set, &mut harvest, false);
            if harvest.found != 0 || (set.lent == 0 && !set.has_candidates()) {
                break;
            }
            if set.lent != 0 {
                set = self.await_loans(set);
            }
        }
        self.pass_on(set);
        harvest.found != 0
    }

    /// Looks at listed entries until the harvest is complete or the list is empty.
    ///
    /// It polls the host before it gives an answer, and again after each local event that it finds, since a host event may
    /// have led to that one. A caller that `may_sleep` needs no poll to find nothing, for its worker polls meanwhile.
    #[inline]
    fn gather<'a>(&'a self, mut set: Guard<'a, Set>, harvest: &mut Harvest, may_sleep: bool) -> Guard<'a, Set> {
        let (mut loans, mut has_polled) = (mem::take(&mut set.spare_loans), false);
        // A host socket answers from the events that it has had, so it must have had them all.
        if set.lists_host_entry && !harvest.start.is_some_and(Polls::is_superseded) {
            drop(set);
            sched::poll_host();
            (set, has_polled) = (self.shared.set.lock(), true);
        }
        loop {
            let (first, has_host) = (loans.len(), set.host_entries != 0);
            let owes_poll = |harvest: &Harvest| {
                let is_answer = harvest.found != 0 || !may_sleep;
                let is_current = || {
                    !harvest.has_local
                        && (has_polled || harvest.found != 0 && harvest.start.is_some_and(Polls::is_superseded))
                };
                has_host && is_answer && !harvest.is_complete() && !is_current()
            };
            set.lend(harvest.room - harvest.found, &mut loans);
            if loans.len() == first && !owes_poll(harvest) {
                break;
            }
            let is_last = !set.has_candidates();
            drop(set);
            loans[first..].iter_mut().for_each(|loan| harvest.inspect(loan));
            let polls = is_last && owes_poll(harvest);
            if polls {
                sched::poll_host();
                harvest.array.inspect(|_| sched::mailbox::poll_now());
                (has_polled, harvest.has_local) = (true, false);
            }
            set = self.shared.set.lock();
            if harvest.is_complete() || (is_last && !polls) {
                break;
            }
            if polls {
                set.settle_unready(&mut loans);
            }
        }
        set.settle(&mut loans);
        set.spare_loans = loans;
        set
    }

    /// Lets another worker's waiter settle its loans, some of which may be ready. It never waits while it has any.
    #[cold]
    fn await_loans<'a>(&'a self, set: Guard<'a, Set>) -> Guard<'a, Set> {
        drop(set);
        yield_cpu();
        self.shared.set.lock()
    }

    /// Wakes another waiter if entries are left on the list.
    #[inline]
    fn pass_on(&self, mut set: Guard<Set>) {
        if set.has_candidates() {
            set.sleepers.wake_one();
        }
    }

    /// Makes the caller's space hear of host events itself, the first time that it waits. The instance may have been
    /// filled before a fork.
    #[inline]
    fn watch_from_here<'a>(&'a self, set: Guard<'a, Set>) -> Guard<'a, Set> {
        let (bit, schedulers) =
            (Scheduler::current().map_or(0, |scheduler| 1 << (scheduler.id() % 64)), self.schedulers.load(Relaxed));
        if schedulers & bit == bit {
            return set;
        }
        self.schedulers.store(schedulers | bit, Relaxed);
        let files = set.host_files();
        drop(set);
        files.into_iter().for_each(|(file, wanted)| _ = file.file.readiness(wanted));
        self.shared.set.lock()
    }
}

/// What one wait has found.
struct Harvest {
    /// Where events go. Without it they are only counted, and stay pending.
    array: Option<Address>,
    room: usize,
    found: usize,
    /// Whether it has found a local event since it last polled the host.
    has_local: bool,
    fault: Result<()>,
    start: Option<Polls>,
}

impl Harvest {
    #[inline]
    fn new(array: Option<Address>, room: usize) -> Self {
        Self { array, room, found: 0, has_local: false, fault: Ok(()), start: sched::polls() }
    }

    #[inline]
    fn is_complete(&self) -> bool {
        self.found == self.room || self.fault.is_err()
    }

    #[inline]
    fn inspect(&mut self, loan: &mut Loan) {
        let file = loan.file.take();
        if self.is_complete() {
            return;
        }
        if let (true, Some(array), Some(kernels)) = (loan.is_kernels, self.array, &file) {
            return loan.verdict = self.take_from(kernels, array);
        }
        let wanted = loan.request.events();
        let events = file.as_ref().map_or(loan.posted, |file| file.file.reported_readiness(wanted)) & wanted;
        loan.hears_from_host = file.is_some_and(|file| file.file.hears_from_host());
        if events.is_empty() {
            return loan.verdict = Verdict::NotReady;
        }
        if let Some(array) = self.array {
            let event = EpollEvent { bits: events.bits(), ..loan.request };
            self.fault = array.plus(self.found * size_of::<EpollEvent>()).write(&event);
            if self.fault.is_err() {
                return;
            }
            loan.verdict = Verdict::Reported;
        }
        self.found += 1;
        self.has_local |= !loan.hears_from_host;
    }

    /// Passes on the events of the kernel's instance.
    #[cold]
    fn take_from(&mut self, kernels: &OpenFile, array: Address) -> Verdict {
        let (free, room) = (array.plus(self.found * size_of::<EpollEvent>()), self.room - self.found);
        let taken = kernels.file.host_fd().ok_or(EINVAL).and_then(|host| event::take_events(host, free.0, room));
        (self.found, self.fault) = (self.found + taken.unwrap_or(0), taken.map(drop));
        if taken == Ok(0) { Verdict::NotReady } else { Verdict::Reported }
    }
}
