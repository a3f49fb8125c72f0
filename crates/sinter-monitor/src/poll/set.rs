//! An epoll instance's entries, and the list of those that may be ready.
//!
//! A file is asked what holds with no lock held. So a waiter borrows entries from the list, looks at their files, and
//! then settles them all.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use hashbrown::HashMap;
use linux_raw_sys::general::{EPOLLET, EPOLLEXCLUSIVE, EPOLLONESHOT};
use slab::Slab;

use super::epoll::{EpollEvent, Watcher};
use super::nesting::Link;
use super::sharing::KERNELS;
use crate::abi::Events;
use crate::file::{Description, OpenFile};
use crate::wait::{Sleepers, WaitQueue};

/// The address of a description, and the number under which it was added.
pub(super) type Key = (usize, i32);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Idle,
    /// On the list, with this ticket.
    Listed(u64),
    /// With a waiter, and whether there has been news since.
    Lent(bool),
}

pub(super) struct Entry {
    pub(super) key: Key,
    pub(super) file: Weak<Description>,
    /// Where the file may post its readiness.
    board: Option<Arc<WaitQueue>>,
    pub(super) watcher: Arc<Watcher>,
    /// What the watcher asks of the file's queue: all that was ever wanted, so that most changes leave the queue alone.
    pub(super) observed: Events,
    /// `None` after `EPOLL_CTL_DEL`. The entry stays until its file closes, for event loops soon add it again.
    pub(super) request: Option<EpollEvent>,
    pub(super) link: Option<Box<Link>>,
    /// Changes with `request`, and is never used twice in a set.
    version: u64,
    place: Place,
    hears_from_host: bool,
}

impl Entry {
    pub(super) fn new(key: Key, file: &OpenFile, watcher: Arc<Watcher>) -> Self {
        let (board, file, observed) = (file.file.notice_board().cloned(), Arc::downgrade(file), Events::empty());
        Self {
            key,
            file,
            board,
            watcher,
            observed,
            request: None,
            link: None,
            version: 0,
            place: Place::Idle,
            hears_from_host: false,
        }
    }

    /// The events that it reports. None once it is deleted or has had its one shot.
    #[inline]
    pub(super) fn wanted(&self) -> Events {
        self.request.map_or(Events::empty(), EpollEvent::events)
    }

    /// The file's readiness, if that is known without asking.
    #[inline]
    pub(super) fn posted(&self) -> Option<Events> {
        self.board.as_ref()?.posted()
    }

    #[inline]
    pub(super) fn is_exclusive(&self) -> bool {
        self.request.is_some_and(|request| request.bits & EPOLLEXCLUSIVE != 0)
    }
}

/// What a waiter made of an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    /// It has not looked, or has reported nothing of what it saw.
    Untouched,
    NotReady,
    Reported,
}

/// An entry that a waiter has borrowed.
pub(super) struct Loan {
    index: usize,
    version: u64,
    /// The file, unless it has closed or has posted its readiness.
    pub(super) file: Option<OpenFile>,
    pub(super) posted: Events,
    pub(super) request: EpollEvent,
    pub(super) verdict: Verdict,
    pub(super) hears_from_host: bool,
    /// Whether the file is the kernel's instance, whose own events are to be reported.
    pub(super) is_kernels: bool,
}

#[derive(Default)]
pub(super) struct Set {
    pub(super) entries: Slab<Entry>,
    pub(super) by_key: HashMap<Key, usize>,
    /// Entries and their tickets. One whose ticket is out of date has left the list.
    list: VecDeque<(usize, u64)>,
    counter: u64,
    /// How many entries waiters have borrowed.
    pub(super) lent: usize,
    /// Room for loans, kept between waits.
    pub(super) spare_loans: Vec<Loan>,
    /// How many entries hear from the host.
    pub(super) host_entries: usize,
    /// Whether one of those may be on the list.
    pub(super) lists_host_entry: bool,
    pub(super) sleepers: Sleepers,
}

impl Set {
    #[inline]
    pub(super) fn has_candidates(&self) -> bool {
        !self.list.is_empty()
    }

    /// The entry that `watcher` serves, unless that has gone.
    #[inline]
    pub(super) fn entry_of(&mut self, watcher: &Watcher) -> Option<&mut Entry> {
        self.entries.get_mut(watcher.index).filter(|entry| core::ptr::eq(&*entry.watcher, watcher))
    }

    /// Changes what an entry asks for. It leaves the list if that is nothing.
    #[inline]
    pub(super) fn request(&mut self, index: usize, request: Option<EpollEvent>, hears_from_host: bool) {
        self.counter += 1;
        let entry = &mut self.entries[index];
        (entry.request, entry.version) = (request, self.counter);
        if let (None, Place::Listed(_)) = (request, entry.place) {
            entry.place = Place::Idle;
        }
        self.host_entries = self.host_entries + usize::from(hears_from_host) - usize::from(entry.hears_from_host);
        entry.hears_from_host = hears_from_host;
    }

    pub(super) fn remove(&mut self, index: usize) -> Entry {
        self.request(index, None, false);
        let entry = self.entries.remove(index);
        self.by_key.remove(&entry.key);
        entry
    }

    /// Notes that an entry may be ready.
    #[inline]
    pub(super) fn mark(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        match entry.place {
            Place::Idle => self.enlist(index, VecDeque::push_back),
            Place::Listed(_) => {}
            Place::Lent(_) => entry.place = Place::Lent(true),
        }
    }

    #[inline]
    fn enlist(&mut self, index: usize, push: impl FnOnce(&mut VecDeque<(usize, u64)>, (usize, u64))) {
        self.counter += 1;
        self.entries[index].place = Place::Listed(self.counter);
        self.lists_host_entry |= self.entries[index].hears_from_host;
        push(&mut self.list, (index, self.counter));
        if self.list.len() > 2 * self.entries.len() + 16 {
            let entries = &self.entries;
            self.list.retain(|&(index, ticket)| entries.get(index).is_some_and(|it| it.place == Place::Listed(ticket)));
        }
    }

    /// The files that hear from the host, with what is wanted of each.
    pub(super) fn host_files(&self) -> Vec<(OpenFile, Events)> {
        let entries = self.entries.iter().filter(|(_, entry)| entry.hears_from_host);
        entries.filter_map(|(_, entry)| Some((entry.file.upgrade()?, entry.wanted()))).collect()
    }

    /// Adds up to `count` entries from the front of the list to `loans`.
    #[inline]
    pub(super) fn lend(&mut self, count: usize, loans: &mut Vec<Loan>) {
        let full = loans.len() + count;
        while loans.len() < full
            && let Some((index, ticket)) = self.list.pop_front()
        {
            let Some(entry) = self.entries.get_mut(index).filter(|it| it.place == Place::Listed(ticket)) else {
                continue;
            };
            let Some(request) = entry.request else { continue };
            entry.place = Place::Lent(false);
            self.lent += 1;
            let (version, hears_from_host, is_kernels) =
                (entry.version, entry.hears_from_host, entry.key.1 == KERNELS.0);
            let (file, posted) =
                entry.posted().map_or_else(|| (entry.file.upgrade(), Events::empty()), |it| (None, it));
            loans.push(Loan {
                index,
                version,
                file,
                posted,
                request,
                verdict: Verdict::Untouched,
                hears_from_host,
                is_kernels,
            });
        }
        self.lists_host_entry &= !self.list.is_empty();
    }

    /// Takes back all of `loans`, whose files have been let go. Untouched entries keep their place in the list.
    #[inline]
    pub(super) fn settle(&mut self, loans: &mut Vec<Loan>) {
        self.lent -= loans.len();
        for loan in loans.iter().filter(|loan| loan.verdict != Verdict::Untouched) {
            if self.take_back(loan) {
                self.enlist(loan.index, VecDeque::push_back);
            }
        }
        for loan in loans.iter().rev().filter(|loan| loan.verdict == Verdict::Untouched) {
            if self.take_back(loan) {
                self.enlist(loan.index, VecDeque::push_front);
            }
        }
        loans.clear();
    }

    /// Takes back those of `loans` that were not ready, so that any with news can be lent again.
    pub(super) fn settle_unready(&mut self, loans: &mut Vec<Loan>) {
        for loan in loans.extract_if(.., |loan| loan.verdict == Verdict::NotReady) {
            self.lent -= 1;
            if self.take_back(&loan) {
                self.enlist(loan.index, VecDeque::push_back);
            }
        }
    }

    /// Makes a lent entry idle, and says whether it belongs on the list.
    #[inline]
    fn take_back(&mut self, loan: &Loan) -> bool {
        // The index may have gone to a newer entry, which is not this loan's to settle.
        let entry = self.entries.get_mut(loan.index).filter(|entry| entry.watcher.born <= loan.version);
        let Some(entry) = entry else { return false };
        let has_news = core::mem::replace(&mut entry.place, Place::Idle) == Place::Lent(true);
        let Some(request) = &mut entry.request else { return false };
        self.host_entries = self.host_entries + usize::from(loan.hears_from_host) - usize::from(entry.hears_from_host);
        entry.hears_from_host = loan.hears_from_host;
        match loan.verdict {
            _ if entry.version != loan.version => true,
            Verdict::Untouched => true,
            Verdict::NotReady => has_news,
            Verdict::Reported if request.bits & EPOLLONESHOT != 0 => {
                request.bits &= !Events::all().bits();
                false
            }
            Verdict::Reported => has_news || request.bits & EPOLLET == 0,
        }
    }

    /// A number above every version so far.
    pub(super) fn next_version(&self) -> u64 {
        self.counter + 1
    }
}
