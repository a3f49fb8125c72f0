//! A guest's mappings, and how much of them is resident: the host's account of its space, cut down to what it owns.

use alloc::format;
use alloc::string::String;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ffi::CStr;
use core::ops::Range;

use sinter_machine::Lock;

use super::subject::{Subject, view_of};
use crate::abi::Result;
use crate::abi::errno::ESRCH;
use crate::identity::Caller;
use crate::memory::{Label, Memory};
use crate::space::Mapping;
use crate::{fs, process, sched};

/// Where a mapping's name starts on its line.
const NAME_COLUMN: usize = 73;
/// The mappings that every guest of a space shares.
const SHARED_NAMES: [&str; 4] = ["[vdso]", "[vvar]", "[vvar_vclock]", "[vsyscall]"];
/// Counting resident pages walks a whole space's page tables. It may take one part in this many of the time,
const COUNTING_SHARE: u64 = 500;
/// and this much at a stretch. Beyond that, the last count is given.
const COUNTING_BURST_NS: u64 = 20_000_000;
/// A space whose resident size has moved by less than this has hardly changed.
const STEADY_PAGES: usize = 256;

impl Mapping<'_> {
    /// The parts that are in `owned`, which is sorted.
    fn parts(self, owned: &[(Range<usize>, Label)]) -> Vec<Self> {
        if SHARED_NAMES.contains(&self.name) {
            return alloc::vec![self];
        }
        let later = &owned[owned.partition_point(|(range, _)| range.end <= self.range.start)..];
        let overlapping = later.iter().take_while(|(range, _)| range.start < self.range.end);
        let part = |(range, label): &(Range<usize>, Label)| {
            let range = range.start.max(self.range.start)..range.end.min(self.range.end);
            let offset = if self.name.is_empty() { 0 } else { self.offset + (range.start - self.range.start) };
            let name = match label {
                Label::Heap => "[heap]",
                Label::Stack => "[stack]",
                _ => self.name,
            };
            // The host counts pages for its whole mapping, so they go with the first part.
            let details = if range.start == self.range.start { self.details } else { &[] };
            Self { range, offset, name, details, ..self }
        };
        overlapping.map(part).collect()
    }

    fn heading(&self) -> String {
        let Self { range: Range { start, end }, rights, offset, file, name, .. } = self;
        let line = format!("{start:08x}-{end:08x} {rights} {offset:08x} {file} ");
        if name.is_empty() { line + "\n" } else { format!("{line:<0$} {name}\n", NAME_COLUMN - 1) }
    }
}

/// Gives `visit` each of the subject's mappings, from the host's `file`. A zombie has none.
fn each_mapping(subject: &Subject, caller: &Caller, file: &CStr, mut visit: impl FnMut(Mapping)) -> Result<()> {
    let Some(member) = subject.member() else { return Ok(()) };
    let view = view_of(&*process::member_of(caller)?)?;
    let text = match subject.visit(caller, || view.call(&caller.credentials, || fs::read_all((fs::host_proc()?, file))))
    {
        Err(ESRCH) => return Ok(()),
        text => text?,
    };
    let owned: Vec<_> =
        member.resources().memory.regions().into_iter().map(|(range, region)| (range, region.label)).collect();
    Mapping::each(&text, |mapping| mapping.parts(&owned).into_iter().for_each(&mut visit));
    Ok(())
}

fn listing(subject: &Subject, caller: &Caller, file: &CStr) -> Result<Vec<u8>> {
    let mut text = String::new();
    each_mapping(subject, caller, file, |mapping| {
        text += &mapping.heading();
        let details = mapping.details.iter().filter(|line| !line.starts_with("ProtectionKey:"));
        text.extend(details.flat_map(|line| [line, "\n"]));
    })?;
    Ok(text.into_bytes())
}

pub(super) fn maps(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    listing(subject, caller, c"thread-self/maps")
}

pub(super) fn smaps(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    listing(subject, caller, c"thread-self/smaps")
}

pub(super) fn rollup(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let (mut span, mut sums) = (None::<Range<usize>>, Vec::<(String, usize)>::new());
    each_mapping(subject, caller, c"thread-self/smaps", |mapping| {
        if mapping.name != "[vsyscall]" {
            span.get_or_insert(mapping.range.clone()).end = mapping.range.end;
        }
        for (key, size) in mapping.sizes().filter(|(key, _)| !key.ends_with("Size")) {
            match sums.iter_mut().find(|(other, _)| other == key) {
                Some((_, sum)) => *sum += size,
                None => sums.push((key.into(), size)),
            }
        }
    })?;
    let all = Mapping {
        range: span.ok_or(ESRCH)?,
        rights: "---p",
        offset: 0,
        file: "00:00 0",
        name: "[rollup]",
        details: &[],
    };
    let lines = sums.into_iter().map(|(key, sum)| format!("{:<16}{sum:>8} kB\n", key + ":"));
    Ok(core::iter::once(all.heading()).chain(lines).collect::<String>().into_bytes())
}

/// What a guest has in memory and in swap, in KiB.
#[derive(Clone, Copy, Default)]
pub(super) struct Resident {
    pub(super) total: usize,
    pub(super) anonymous: usize,
    /// In shared mappings.
    pub(super) shared: usize,
    pub(super) locked: usize,
    pub(super) swapped: usize,
    /// The highest total that any count has found.
    pub(super) peak: usize,
}

struct Count {
    memory: Weak<Memory>,
    resident: Resident,
    /// When the time spent on counting is made up for.
    paid_at: u64,
    /// The size of its whole space then.
    space_pages: Option<usize>,
}

static COUNTS: Lock<Vec<Count>> = Lock::new(Vec::new());

fn count(subject: &Subject, caller: &Caller) -> Result<Resident> {
    let mut resident = Resident::default();
    each_mapping(subject, caller, c"thread-self/smaps", |mapping| {
        for (key, size) in mapping.sizes() {
            match key {
                "Rss" => resident.total += size,
                "Anonymous" => resident.anonymous += size,
                "Locked" => resident.locked += size,
                "Swap" => resident.swapped += size,
                _ => {}
            }
            resident.shared += if key == "Rss" && mapping.rights.ends_with('s') { size } else { 0 };
        }
    })?;
    Ok(resident)
}

/// How many pages of the subject's whole space are resident, which the host knows without a walk.
fn space_pages(subject: &Subject) -> Option<usize> {
    let text = fs::read_proc(&format!("{}/statm", subject.member()?.resources().space.pid())).ok()?;
    core::str::from_utf8(&text).ok()?.split(' ').nth(1)?.parse().ok()
}

/// With `roughly`, the last count serves for as long as the space's has hardly changed. Servers that watch their own
/// size, as Redis does ten times a second, would otherwise stall their worker for a millisecond each time.
pub(super) fn resident(subject: &Subject, caller: &Caller, memory: &Arc<Memory>, roughly: bool) -> Result<Resident> {
    let (memory, space_pages, start) = (Arc::downgrade(memory), space_pages(subject), sched::now());
    let found = |last: &Count| last.memory.ptr_eq(&memory).then_some((last.resident, last.paid_at, last.space_pages));
    let (last, paid_at, pages_before) = COUNTS.lock().iter().find_map(found).unwrap_or_default();
    let is_steady = space_pages.zip(pages_before).is_some_and(|(now, before)| now.abs_diff(before) < STEADY_PAGES);
    if (roughly && is_steady) || paid_at > start + COUNTING_BURST_NS * COUNTING_SHARE {
        return Ok(last);
    }
    let fresh = count(subject, caller)?;
    let resident = Resident { peak: last.peak.max(fresh.total), ..fresh };
    let paid_at = paid_at.max(start) + (sched::now() - start).min(COUNTING_BURST_NS) * COUNTING_SHARE;
    let mut counts = COUNTS.lock();
    counts.retain(|last| last.memory.strong_count() != 0 && !last.memory.ptr_eq(&memory));
    counts.push(Count { memory, resident, paid_at, space_pages });
    Ok(resident)
}
