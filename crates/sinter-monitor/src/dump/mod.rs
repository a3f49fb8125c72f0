//! What is told of a guest that crashes, or that `sinter dump` names.
//!
//! | File | Holds |
//! | --- | --- |
//! | this one | Which memory goes into a core, and writing it |
//! | `elf` | The headers and the notes of a core file |
//! | `pattern` | Where a crash's core goes |
//! | `unwind` | Backtraces |

mod elf;
mod pattern;
mod unwind;

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::RLIMIT_CORE;
use sinter_machine::HostFd;
use sinter_machine::sys::file;
use sinter_machine::sys::io::{self, At};

pub use self::unwind::callers;
use crate::abi::errno::{EFBIG, EINTR, EIO, ESRCH};
use crate::abi::{Address, PAGE_SIZE, Result};
use crate::identity::Caller;
use crate::process::domain::Frozen;
use crate::process::{Member, Process, Task};
use crate::sched::{self, Thread};
use crate::signal::SigInfo;
use crate::{fs, procfs};

/// The bits of `coredump_filter`. Those for private and for shared memory each come twice.
const ANONYMOUS_PRIVATE: u32 = 1;
const ANONYMOUS_SHARED: u32 = 1 << 1;
const FILE_PRIVATE: u32 = 1 << 2;
const FILE_SHARED: u32 = 1 << 3;
const ELF_HEADERS: u32 = 1 << 4;
const USUAL_FILTER: u32 = 0x33;
const STEP_BYTES: usize = 64 << 10;

/// One mapping of a guest's.
pub struct Area {
    /// Its addresses.
    pub range: Range<usize>,
    /// Where it starts in its file.
    pub offset: usize,
    /// Its file's path, a name in brackets, or nothing.
    pub name: String,
    rights: [u8; 4],
    /// Whether it has pages of its own.
    is_written: bool,
    /// Whether `MADV_DONTDUMP` or its driver keeps it out of a core.
    is_excluded: bool,
}

impl Area {
    fn has_file(&self) -> bool {
        self.name.starts_with('/')
    }

    /// How much of it goes into a core, as in Linux's `vma_dump_size`.
    fn dumped_bytes(&self, filter: u32) -> usize {
        let [readable, writable, executable, sharing] = self.rights;
        // Such pages are the file's, whatever patches the monitor has put there.
        let is_code = self.has_file() && (writable, executable) == (b'-', b'x');
        let wanted_by = match () {
            () if self.name == "[vdso]" => return self.range.len(),
            () if self.is_excluded || readable != b'r' => return 0,
            () if sharing == b's' && self.name.ends_with(" (deleted)") => ANONYMOUS_SHARED,
            () if sharing == b's' => FILE_SHARED,
            () if self.is_written && !is_code => ANONYMOUS_PRIVATE | (FILE_PRIVATE * u32::from(self.has_file())),
            () if self.has_file() => FILE_PRIVATE,
            () => 0,
        };
        let is_elf = || self.offset == 0 && Address(self.range.start).read() == Ok(*b"\x7fELF");
        match filter & wanted_by {
            0 if filter & ELF_HEADERS != 0 && wanted_by == FILE_PRIVATE && is_elf() => PAGE_SIZE,
            0 => 0,
            _ => self.range.len(),
        }
    }
}

/// A thread's mappings, in ascending order. Only a core needs them `with_pages`, which walks the page tables.
pub fn areas(member: &Member, caller: &Caller, with_pages: bool) -> Result<Vec<Area>> {
    let mut areas = Vec::<Area>::new();
    let file = if with_pages { c"thread-self/smaps" } else { c"thread-self/maps" };
    procfs::each_mapping(Some(member), caller, file, |mapping| {
        let is_written = mapping.sizes().any(|(key, kib)| ["Anonymous", "Swap"].contains(&key) && kib != 0);
        let flags = mapping.details.iter().find_map(|line| line.strip_prefix("VmFlags:"));
        let is_excluded = flags.is_some_and(|flags| flags.split(' ').any(|flag| ["dd", "io"].contains(&flag)));
        // Only the first part of a mapping of the host's has its details.
        let earlier = areas.last().filter(|_| flags.is_none()).map(|area| (area.is_written, area.is_excluded));
        let (is_written, is_excluded) = earlier.unwrap_or((is_written, is_excluded));
        let rights = mapping.rights.as_bytes().try_into().unwrap_or(*b"---p");
        let (range, offset, name) = (mapping.range, mapping.offset, mapping.name.into());
        areas.extend((name != "[vsyscall]").then_some(Area { range, offset, name, rights, is_written, is_excluded }));
    })?;
    Ok(areas)
}

fn filter_of(process: &Process) -> u32 {
    let own = *process.core_filter.lock();
    let standins = || {
        let text = fs::read_of_process(process.pid, "coredump_filter").ok()?;
        u32::from_str_radix(str::from_utf8(&text).ok()?.trim(), 16).ok()
    };
    own.or_else(standins).unwrap_or(USUAL_FILTER)
}

/// A core file that is being written.
struct Core<'a> {
    file: &'a HostFd,
    caller: &'a Caller,
    /// How many more bytes it may take. Holes take none.
    room: u64,
    is_wanted: &'a dyn Fn() -> bool,
}

impl Core<'_> {
    fn put(&mut self, mut bytes: &[u8], mut offset: usize) -> Result<()> {
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or_else(|| EFBIG.because("RLIMIT_CORE is reached"))?;
        while !bytes.is_empty() {
            let at = At { offset: Some(offset as u64), flags: 0 };
            let count = fs::as_caller(self.caller, None, || io::write(self.file, bytes, at))?;
            (bytes, offset) = (bytes.get(count..).filter(|_| count != 0).ok_or(EIO)?, offset + count);
        }
        Ok(())
    }

    /// Pages that hold only zeroes, or that cannot be read, become holes.
    fn put_memory(&mut self, range: Range<usize>, offset: usize) -> Result<()> {
        let mut room = alloc::vec![[0; PAGE_SIZE]; STEP_BYTES / PAGE_SIZE];
        for start in range.clone().step_by(STEP_BYTES) {
            if !(self.is_wanted)() {
                return Err(EINTR.because("the process was killed"));
            }
            let pages = &mut room[..STEP_BYTES.min(range.end - start) / PAGE_SIZE];
            for (address, page) in (start..).step_by(PAGE_SIZE).zip(pages.iter_mut()) {
                Address(address).read_into(page).unwrap_or_else(|_| page.fill(0));
            }
            let (is_hole, mut at) = (|page: &[u8; PAGE_SIZE]| *page == [0; PAGE_SIZE], offset + start - range.start);
            for run in pages.chunk_by(|one, next| is_hole(one) == is_hole(next)) {
                if !is_hole(&run[0]) {
                    self.put(run.as_flattened(), at)?;
                }
                at += run.len() * PAGE_SIZE;
            }
            sched::checkpoint(&self.caller.thread);
        }
        Ok(())
    }

    /// The first of `threads` is the one that took `signal`. None may be running.
    fn write(mut self, member: &Member, threads: &[Frozen], signal: Option<SigInfo>) -> Result<()> {
        let (areas, filter) = (areas(member, self.caller, true)?, filter_of(&member.process));
        procfs::visit(member, self.caller, || {
            let segments: Vec<_> = areas.iter().map(|area| (area, area.dumped_bytes(filter))).collect();
            let head = elf::head(member, threads, signal, &segments)?;
            self.put(&head, 0)?;
            let mut offset = head.len().next_multiple_of(PAGE_SIZE);
            for (area, bytes) in segments {
                self.put_memory(area.range.start..area.range.start + bytes, offset)?;
                offset += bytes;
            }
            fs::as_caller(self.caller, None, || file::truncate(self.file, offset as i64))
        })
    }
}

/// Whether Linux would write a core for a crash of the task.
pub fn is_due(task: &Task) -> bool {
    task.process.dumpable.load(Relaxed) && task.caller.limits.soft(RLIMIT_CORE) >= PAGE_SIZE as u64
}

/// Writes the core of the task's process, whose other threads have ended. Returns the file's name.
pub fn write_for_crash(task: &mut Task, signal: SigInfo) -> Result<Vec<u8>> {
    let mut threads = core::mem::take(&mut *task.process.crashed.lock());
    threads.insert(0, task.describe_thread(None));
    let (name, file) = pattern::create(task, signal.signal())?;
    // As in Linux, a core that is cut short counts.
    task.process.signals.note_core();
    let (room, is_wanted) = (task.caller.limits.soft(RLIMIT_CORE), &|| task.process.signals.crash().is_some());
    let core = Core { file: file.file.host_fd().ok_or(EIO)?, caller: &task.caller, room, is_wanted };
    core.write(&task.member, &threads, Some(signal)).map(|()| name)
}

/// Writes a core of a process to `file`, while its threads stand still. `thread` is one of the monitor's own.
pub fn write_live(process: &Arc<Process>, thread: &Arc<Thread>, file: &HostFd) -> Result<()> {
    process.while_frozen(thread, |threads| {
        let member = process.first_member().ok_or(ESRCH)?;
        let (caller, is_wanted) = (&procfs::stranger(thread, &member), &|| process.signals.exit_status().is_none());
        Core { file, caller, room: u64::MAX, is_wanted }.write(&member, threads, None)
    })
}
