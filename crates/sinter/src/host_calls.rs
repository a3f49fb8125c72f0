//! The syscalls that Sinter's own processes make, for a caller that is about to put them under a filter of its own.

use linux_raw_sys::general::*;
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};
use sinter_seccomp::{Entry, selector};

use crate::{image, standin};

/// What launching a pod takes besides.
const LAUNCH: [Entry; 5] = [
    Entry::operation(__NR_clone, CLONE_VM | CLONE_VFORK | SIGCHLD),
    Entry::call(__NR_execveat),
    Entry::call(__NR_dup2),
    Entry::call(__NR_signalfd4),
    Entry::call(__NR_seccomp),
];

/// The section in which the monitor records its allow-list.
fn recorded() -> Option<&'static [u8]> {
    let file = image::embedded();
    let sections = FileHeader64::<LE>::parse(file).ok()?.sections(LE, file).ok()?;
    sections.section_by_name(LE, b"sinter_host_calls")?.1.data(LE, file).ok()
}

/// Those of a supervisor, its monitors and their stand-ins, without `--nic`.
pub fn host_calls() -> Vec<Entry> {
    let entry = |words: &[[u8; 4]; 3]| {
        let [call, first, last] = words.map(u32::from_ne_bytes);
        if selector(call).is_some() { Entry::operations(call, first, last) } else { Entry::call(call) }
    };
    let words = recorded().expect("the monitor lists its calls").as_chunks().0;
    words.as_chunks().0.iter().map(entry).chain(standin::filter::entries()).chain(LAUNCH).collect()
}
