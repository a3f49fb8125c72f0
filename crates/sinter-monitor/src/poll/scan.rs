//! `poll`, and the loop that `select` shares with it.

use alloc::vec::Vec;

use linux_raw_sys::general::RLIMIT_NOFILE;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Patience;
use crate::abi::errno::{EINVAL, ERESTARTNOHAND, ETIMEDOUT};
use crate::abi::{Address, Events, Fd, Result};
use crate::file::{Descriptors, MAX_DESCRIPTORS, OpenFile};
use crate::identity::Caller;
use crate::wait::block;

const INLINE_ENTRIES: usize = 16;

/// `struct pollfd`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) fd: i32,
    pub(super) wanted: u16,
    pub(super) found: u16,
}

/// The files on whose queues the caller stands.
struct Enlisted<'a> {
    caller: &'a Caller,
    few: [Option<OpenFile>; INLINE_ENTRIES],
    used: usize,
    more: Vec<OpenFile>,
}

impl Enlisted<'_> {
    /// Joins the file's queue, and then asks what holds.
    fn join(&mut self, file: OpenFile, wanted: Events) -> Events {
        file.file.wait_queue().inspect(|queue| queue.enlist(&self.caller.thread, wanted, false));
        let events = file.file.readiness(wanted);
        match self.few.get_mut(self.used) {
            Some(place) => (*place, self.used) = (Some(file), self.used + 1),
            None => self.more.push(file),
        }
        events
    }

    fn leave(&mut self) {
        let few = self.few.iter_mut().take(core::mem::take(&mut self.used)).filter_map(Option::take);
        for file in few.chain(self.more.drain(..)) {
            file.file.wait_queue().inspect(|queue| queue.delist(&self.caller.thread));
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
    crate::sched::device::poll_now();
    let mut ready = 0;
    for entry in entries {
        let wanted = Events::from_bits_truncate(entry.wanted.into());
        let found = match (files.get(Fd(entry.fd)), &mut enlisted) {
            (Err(_), _) if entry.fd < 0 => Events::empty(),
            (Err(_), _) => Events::NVAL,
            (Ok(file), Some(enlisted)) if ready == 0 => enlisted.join(file, wanted) & counts(wanted),
            (Ok(file), _) => file.file.readiness(wanted) & counts(wanted),
        };
        entry.found = found.bits() as u16;
        ready += usize::from(!found.is_empty());
    }
    ready
}

/// Waits until something holds for an entry, and returns for how many. A signal gives `ERESTARTNOHAND`.
pub(super) fn wait(
    caller: &Caller,
    files: &Descriptors,
    entries: &mut [Entry],
    patience: Patience,
    counts: impl Fn(Events) -> Events,
) -> Result<usize> {
    let Some(until) = patience.until() else {
        let ready = scan(files, entries, None, counts);
        return if ready == 0 && caller.thread.is_interrupted() { Err(ERESTARTNOHAND) } else { Ok(ready) };
    };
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
    let (mut few, mut many) = ([Entry::default(); INLINE_ENTRIES], Vec::new());
    let entries = few.get_mut(..count as usize).unwrap_or_else(|| {
        many.resize(count as usize, Entry::default());
        &mut many
    });
    array.read_into(entries)?;
    let result = wait(caller, files, entries, patience, |wanted| wanted | Events::ALWAYS);
    // Only `revents` is written, for another thread may have changed the other fields meanwhile.
    for (index, entry) in entries.iter().enumerate() {
        array.plus(index * size_of::<Entry>() + core::mem::offset_of!(Entry, found)).write(&entry.found)?;
    }
    result
}
