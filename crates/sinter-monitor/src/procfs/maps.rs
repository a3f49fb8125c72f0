//! A guest's mappings: the host's account of its space, cut down to what it owns.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use super::subject::{self, Subject, view_of};
use crate::abi::Result;
use crate::abi::errno::ESRCH;
use crate::identity::Caller;
use crate::memory::{Label, Memory, Region};
use crate::process::Member;
use crate::space::Mapping;
use crate::{fs, process};

/// Where a mapping's name starts on its line.
const NAME_COLUMN: usize = 73;
/// The mappings that every guest of a space shares.
const SHARED_NAMES: [&str; 4] = ["[vdso]", "[vvar]", "[vvar_vclock]", "[vsyscall]"];

impl Mapping<'_> {
    /// The parts that are in `owned`, which is sorted.
    fn parts(self, owned: &[(Range<usize>, Region)]) -> Vec<Self> {
        if SHARED_NAMES.contains(&self.name) {
            return alloc::vec![self];
        }
        let later = &owned[owned.partition_point(|(range, _)| range.end <= self.range.start)..];
        let overlapping = later.iter().take_while(|(range, _)| range.start < self.range.end);
        let part = |(range, region): &(Range<usize>, Region)| {
            let range = range.start.max(self.range.start)..range.end.min(self.range.end);
            let offset = if self.name.is_empty() { 0 } else { self.offset + (range.start - self.range.start) };
            let name = match region.label {
                Label::Heap => "[heap]",
                Label::Stack => "[stack]",
                _ => self.name,
            };
            // The host counts pages for its whole mapping, so they go with the first part.
            let details = if range.start == self.range.start { self.details } else { &[] };
            // Strict isolation gives code the guest's protection only when it runs, and then never all of it.
            let rights = match region.protection & (PROT_READ | PROT_WRITE) {
                _ if region.protection & PROT_EXEC == 0 || region.shared.is_some() => self.rights,
                0 => "--xp",
                PROT_READ => "r-xp",
                PROT_WRITE => "-wxp",
                _ => "rwxp",
            };
            Self { range, offset, name, details, rights, ..self }
        };
        overlapping.map(part).collect()
    }

    /// Calls `visit` with it. If it is a copy of a file's code, it has that file's name.
    fn named(self, memory: &Memory, visit: impl FnOnce(Mapping)) {
        match self.name.is_empty().then(|| memory.code_name(self.range.start)).flatten() {
            Some((file, offset)) => visit(Mapping { offset, file: &file.numbers, name: &file.path, ..self }),
            None => visit(self),
        }
    }

    fn heading(&self) -> String {
        let Self { range: Range { start, end }, rights, offset, file, name, .. } = self;
        let line = format!("{start:08x}-{end:08x} {rights} {offset:08x} {file} ");
        if name.is_empty() { line + "\n" } else { format!("{line:<0$} {name}\n", NAME_COLUMN - 1) }
    }
}

/// Gives `visit` each of a thread's mappings, from the host's `file`. A zombie has none.
pub fn each_mapping(
    member: Option<&Member>,
    caller: &Caller,
    file: &CStr,
    mut visit: impl FnMut(Mapping),
) -> Result<()> {
    let Some(member) = member else { return Ok(()) };
    // A caller that reads for another domain is no task.
    let view = process::member_of(caller).map_or_else(|_| view_of(member), |reader| view_of(&reader))?;
    let text = match subject::visit(member, caller, || {
        view.call(&caller.credentials, || fs::read_all((fs::host_proc()?, file)))
    }) {
        Err(ESRCH) => return Ok(()),
        text => text?,
    };
    let memory = member.resources().memory;
    let owned = memory.regions();
    Mapping::each(&text, |mapping| mapping.parts(&owned).into_iter().for_each(|part| part.named(&memory, &mut visit)));
    Ok(())
}

/// Patches and inspection split a mapping of code on the host. It gets one line all the same.
pub(super) fn maps(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let (mut lines, member) = (Vec::<String>::new(), subject.member());
    let memory = member.as_ref().map(|member| member.resources().memory);
    let mut last = (0..0, 0);
    each_mapping(member.as_deref(), caller, c"thread-self/maps", |mapping| {
        let region = memory.as_ref().and_then(|memory| memory.region_at(mapping.range.start));
        let is_continued = mapping.range.start == last.0.end
            && region.is_some_and(|(whole, region)| whole.start < last.0.end && region.protection & PROT_EXEC != 0);
        if is_continued {
            lines.pop();
            last.0.end = mapping.range.end;
        } else {
            last = (mapping.range.clone(), mapping.offset);
        }
        lines.push(Mapping { range: last.0.clone(), offset: last.1, ..mapping }.heading());
    })?;
    Ok(lines.concat().into_bytes())
}

pub(super) fn smaps(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let mut text = String::new();
    each_mapping(subject.member().as_deref(), caller, c"thread-self/smaps", |mapping| {
        text += &mapping.heading();
        let details = mapping.details.iter().filter(|line| !line.starts_with("ProtectionKey:"));
        text.extend(details.flat_map(|line| [line, "\n"]));
    })?;
    Ok(text.into_bytes())
}

pub(super) fn rollup(subject: &Subject, caller: &Caller) -> Result<Vec<u8>> {
    let (mut span, mut sums) = (None::<Range<usize>>, Vec::<(String, usize)>::new());
    each_mapping(subject.member().as_deref(), caller, c"thread-self/smaps", |mapping| {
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
