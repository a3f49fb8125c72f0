//! `poll`, and the loop that `select` shares with it.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::RLIMIT_NOFILE;
use sinter_machine::sys::event::poll_all_now;
use sinter_machine::{HostFd, heap};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Patience;
use crate::abi::errno::{EINVAL, ERESTARTNOHAND, ETIMEDOUT};
use crate::abi::{Address, Events, Fd, Result};
use crate::file::{Descriptors, MAX_DESCRIPTORS, OpenFile};
use crate::identity::Caller;
use crate::wait::{Ticket, block};

const INLINE_ENTRIES: usize = 16;
/// What a place on one file's queue takes at most, there and in [`Enlisted`].
const ENLISTED_BYTES: usize = 128;

/// `struct pollfd`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) fd: i32,
    pub(super) wanted: u16,
    pub(super) found: u16,
}

impl Entry {
    #[inline]
    fn wanted(&self) -> Events {
        Events::from_bits_truncate(self.wanted.into())
    }
}

/// The files on whose queues the caller stands.
struct Enlisted<'a> {
    caller: &'a Caller,
    few: [Option<(OpenFile, Ticket)>; INLINE_ENTRIES],
    used: usize,
    more: Vec<(OpenFile, Ticket)>,
}

impl Enlisted<'_> {
    /// Joins the file's queue, and then lets `ask` find out what holds.
    #[inline]
    fn join(&mut self, file: OpenFile, wanted: Events, ask: impl FnOnce(&OpenFile) -> Events) -> Events {
        let Some(queue) = file.file.wait_queue() else { return ask(&file) };
        let ticket = queue.enlist(&self.caller.thread, wanted, false);
        let events = ask(&file);
        match self.few.get_mut(self.used) {
            Some(place) => (*place, self.used) = (Some((file, ticket)), self.used + 1),
            None => self.more.push((file, ticket)),
        }
        events
    }

    fn leave(&mut self) {
        let few = self.few.iter_mut().take(core::mem::take(&mut self.used)).filter_map(Option::take);
        for (file, ticket) in few.chain(self.more.drain(..)) {
            file.file.wait_queue().inspect(|queue| queue.delist(ticket));
        }
    }
}

/// Fills in what holds for each entry, and counts those with anything. `counts` says which events those are.
fn scan(
    files: &Descriptors,
    entries: &mut [Entry],
    mut enlisted: Option<&mut Enlisted>,
    counts: impl Fn(Events) -> Events,
) -> usize {
    let (mut ready, mut on_host) = (0, Vec::new());
    for (index, entry) in entries.iter_mut().enumerate() {
        let wanted = entry.wanted();
        let mut ask = |file: &OpenFile| match file.file.watch_on_host(wanted) {
            Some(descriptor) => {
                on_host.push((index, descriptor));
                Events::empty()
            }
            None => file.file.readiness(wanted) & counts(wanted),
        };
        let found = match (files.get(Fd(entry.fd)), &mut enlisted) {
            (Err(_), _) if entry.fd < 0 => Events::empty(),
            (Err(_), _) => Events::NVAL,
            (Ok(file), Some(enlisted)) if ready == 0 => enlisted.join(file, wanted, ask),
            (Ok(file), _) => ask(&file),
        };
        entry.found = found.bits() as u16;
        ready += usize::from(!found.is_empty());
    }
    if on_host.is_empty() { ready } else { ready + ask_host(entries, &on_host, counts) }
}

/// Does the same for the entries that one host call answers for, each given by its index.
fn ask_host(entries: &mut [Entry], on_host: &[(usize, Arc<HostFd>)], counts: impl Fn(Events) -> Events) -> usize {
    let mut asked: Vec<_> = on_host.iter().map(|(index, file)| (&**file, entries[*index].wanted().bits())).collect();
    poll_all_now(&mut asked);
    for (&(index, _), (_, bits)) in on_host.iter().zip(asked) {
        entries[index].found = (bits & counts(entries[index].wanted()).bits()) as u16;
    }
    on_host.iter().filter(|&&(index, _)| entries[index].found != 0).count()
}

/// Waits until something holds for an entry, and returns for how many. A signal gives `ERESTARTNOHAND`.
pub(super) fn wait(
    caller: &Caller,
    files: &Descriptors,
    entries: &mut [Entry],
    patience: Patience,
    counts: impl Fn(Events) -> Events,
) -> Result<usize> {
    crate::sched::begin_event_wait(&caller.thread);
    let Some(until) = patience.until() else {
        let ready = scan(files, entries, None, counts);
        return if ready == 0 && caller.thread.is_interrupted() { Err(ERESTARTNOHAND) } else { Ok(ready) };
    };
    if entries.len() > INLINE_ENTRIES {
        heap::check_room(entries.len() * ENLISTED_BYTES)?;
    }
    let mut enlisted = Enlisted { caller, few: Default::default(), used: 0, more: Vec::new() };
    loop {
        let mut ready = scan(files, entries, Some(&mut enlisted), &counts);
        let outcome = if ready == 0 { block(&caller.thread, until) } else { Ok(()) };
        enlisted.leave();
        if ready == 0 && outcome.is_ok() {
            ready = scan(files, entries, None, &counts);
        }
        match outcome {
            Ok(()) if ready == 0 => {}
            Ok(()) | Err(ETIMEDOUT) => return Ok(ready),
            Err(_) => return Err(ERESTARTNOHAND),
        }
    }
}

/// `poll`, on an array in the caller's memory.
pub fn poll(caller: &Caller, files: &Descriptors, array: Address, count: u32, patience: Patience) -> Result<usize> {
    if u64::from(count) > caller.limits.soft(RLIMIT_NOFILE).min(MAX_DESCRIPTORS) {
        return Err(EINVAL.because("more entries than RLIMIT_NOFILE"));
    }
    let mut few = [Entry::default(); INLINE_ENTRIES];
    let mut many;
    let entries = match few.get_mut(..count as usize) {
        Some(entries) => entries,
        None => {
            many = heap::filled(Entry::default(), count as usize)?;
            &mut many
        }
    };
    array.read_into(entries)?;
    let result = wait(caller, files, entries, patience, |wanted| wanted | Events::ALWAYS);
    // Only `revents` is written, for another thread may have changed the other fields meanwhile.
    for (index, entry) in entries.iter().enumerate() {
        array.plus(index * size_of::<Entry>() + core::mem::offset_of!(Entry, found)).write(&entry.found)?;
    }
    result
}
