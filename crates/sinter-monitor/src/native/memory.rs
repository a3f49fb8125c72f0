//! The steps that rebuild a process's memory.
//!
//! Files are mapped again. The pages that differ from them, or from zeroes, go into a file in memory, and are read back.

use alloc::collections::BTreeMap;
use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{PR_SET_MM, PR_SET_MM_MAP, PR_SET_THP_DISABLE};
use sinter_machine::restorer::FROM_VDSO;
use sinter_machine::sys::path::{self, How};
use sinter_machine::sys::{file, memory as host};
use sinter_machine::{HostFd, boot, vdso, window};

use super::restorer::{PRIVATE_ZEROES, READ_WRITE, ROOM_BYTES, Restorer, write_at};
use super::thread_ids::ThreadIds;
use crate::abi::errno::{EBUSY, EINTR, EINVAL, ENOENT, EOPNOTSUPP};
use crate::abi::{Address, PAGE_SIZE, Result};
use crate::memory::{Label, Object, Region, page_down};
use crate::process::Task;
use crate::sched::{self, host_call};
use crate::{fs, futex, procfs};

const STEP_PAGES: usize = 16;
/// Linux reads less than 2 GiB at a time.
const MOST_READ_BYTES: usize = 1 << 30;
/// The advice that outlasts its call, by its name in `VmFlags`.
const ADVICE: [(&str, u32); 7] = [
    ("wf", MADV_WIPEONFORK),
    ("dd", MADV_DONTDUMP),
    ("hg", MADV_HUGEPAGE),
    ("nh", MADV_NOHUGEPAGE),
    ("mg", MADV_MERGEABLE),
    ("sr", MADV_SEQUENTIAL),
    ("rr", MADV_RANDOM),
];

/// One mapping, as the host has it.
struct Area {
    range: Range<usize>,
    offset: usize,
    name: String,
    /// The device's major and minor number, and the inode.
    file: Option<((u32, u32), u64)>,
    /// Its `VmFlags`.
    flags: String,
    /// Whether it may have pages of its own, and whether some may be in swap.
    is_written: bool,
    is_swapped: bool,
}

impl Area {
    fn has(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|own| own == flag)
    }
}

fn areas(task: &Task) -> Result<Vec<Area>> {
    let mut areas = Vec::<Area>::new();
    procfs::each_mapping(Some(&task.member), &task.caller, c"thread-self/smaps", |mapping| {
        // Only the first part of a mapping of the host's has its details.
        let has = |wanted| mapping.details.is_empty() || mapping.sizes().any(|(key, kib)| key == wanted && kib != 0);
        let earlier = areas.last().filter(|it| it.range.end == mapping.range.start).map(|it| &*it.flags);
        let flags = mapping.details.iter().find_map(|line| line.strip_prefix("VmFlags:")).or(earlier);
        let file = || {
            let ((major, rest), hex) = (mapping.file.split_once(':')?, |word| u32::from_str_radix(word, 16).ok());
            let (minor, inode) = rest.split_once(' ')?;
            Some(((hex(major)?, hex(minor)?), inode.parse().ok().filter(|&inode| inode != 0)?))
        };
        areas.push(Area {
            range: mapping.range.clone(),
            offset: mapping.offset,
            name: mapping.name.into(),
            file: file(),
            flags: flags.unwrap_or_default().into(),
            is_written: has("Anonymous") || has("Swap"),
            is_swapped: has("Swap"),
        });
    })?;
    Ok(areas)
}

/// Writes the steps for one process.
struct Copier<'a> {
    task: &'a Task,
    restorer: &'a mut Restorer,
    ids: &'a mut ThreadIds,
    /// The file with the pages, its number in the restorer, and its length.
    pages: (HostFd, usize, usize),
    /// The files that have been opened, by their name and access mode, with their numbers in the restorer.
    files: BTreeMap<(String, u64, u32), (HostFd, usize)>,
}

pub(super) fn describe(task: &Task, restorer: &mut Restorer, ids: &mut ThreadIds) -> Result<()> {
    // Linux has this file and `PR_SET_MM_MAP` under the same option.
    if fs::read_proc("self/timers").err() == Some(ENOENT) {
        return Err(EOPNOTSUPP.because("this Linux was built without CONFIG_CHECKPOINT_RESTORE"));
    }
    task.memory.restore_all_code()?;
    let pages = file::create_in_memory(c"sinter-pages", 0)?;
    let (number, is_own) = (restorer.lend(&pages)?, |area: &Area| task.memory.region_at(area.range.start).is_some());
    let (own, kernels): (Vec<_>, Vec<_>) = areas(task)?.into_iter().partition(is_own);
    let mut copier = Copier { task, restorer, ids, pages: (pages, number, 0), files: BTreeMap::new() };
    copier.clear(kernels)?;
    own.iter().try_for_each(|area| copier.area(area))?;
    copier.landmarks()?;
    task.memory.note_exported();
    futex::wake_exported();
    Ok(())
}

impl Copier<'_> {
    /// Unmaps all but the restorer, and moves the new vDSO and its data to where the process knows them.
    fn clear(&mut self, mut vdso: Vec<Area>) -> Result<()> {
        vdso.retain(|area| area.range.start < window::USER_END);
        if vdso.iter().any(|area| area.has("sl")) {
            return Err(EOPNOTSUPP.because("this Linux has sealed the vDSO, so it cannot be moved"));
        }
        let (old, base) = (boot::auxiliary(linux_raw_sys::auxvec::AT_SYSINFO_EHDR), self.restorer.base);
        let (parked, flags) = (base + ROOM_BYTES / 4 * 3, (MREMAP_MAYMOVE | MREMAP_FIXED) as usize);
        let parts = || vdso.iter().map(|area| (area.range.start.wrapping_sub(old), area.range.len()));
        for (offset, length) in parts() {
            self.restorer.call_with(
                FROM_VDSO,
                __NR_mremap,
                &[offset, length, length, flags, parked.wrapping_add(offset)],
            );
        }
        self.restorer.call(__NR_munmap, &[0, base]);
        self.restorer.call(__NR_munmap, &[base + ROOM_BYTES, window::USER_END - base - ROOM_BYTES]);
        for (offset, length) in parts() {
            self.restorer
                .call(__NR_mremap, &[parked.wrapping_add(offset), length, length, flags, old.wrapping_add(offset)]);
        }
        let code = vdso.iter().find(|area| area.range.start == old).map(|area| area.range.len());
        if let Some((length, (address, bytes))) = code.zip(vdso::diversion_without_gate()) {
            let offset = self.store(&bytes)?;
            self.restorer.call(__NR_mprotect, &[old, length, READ_WRITE | PROT_EXEC as usize]);
            self.restorer.call(__NR_pread64, &[self.pages.1, address, bytes.len(), offset]);
            self.restorer.call(__NR_mprotect, &[old, length, (PROT_READ | PROT_EXEC) as usize]);
        }
        Ok(())
    }

    /// Adds bytes to the file with the pages, and returns where they are.
    fn store(&mut self, bytes: &[u8]) -> Result<usize> {
        let (file, _, length) = &mut self.pages;
        write_at(file, bytes, *length).map(|()| core::mem::replace(length, *length + bytes.len()))
    }

    fn area(&mut self, area: &Area) -> Result<()> {
        let (_, region) = self.task.memory.region_at(area.range.start).ok_or(EINVAL)?;
        if area.has("io") || area.has("pf") || (region.page_size != PAGE_SIZE && region.shared.is_none()) {
            return Err(EBUSY.because("the process has mapped a device, or private huge pages"));
        }
        let Range { start, end } = match region.shared {
            Some((object, _)) => self.shared(area, region, object).map(|()| area.range.clone())?,
            None => self.private(area, region)?,
        };
        let advice = ADVICE.into_iter().filter(|(flag, _)| area.has(flag)).map(|(_, advice)| advice);
        for advice in advice.chain(region.stays_behind.then_some(MADV_DONTFORK)) {
            self.restorer.call(__NR_madvise, &[start, end - start, advice as usize]);
        }
        if area.has("lo") {
            // Linux reports pages that cannot be touched, and locks them all the same.
            self.restorer.attempt(__NR_mlock2, &[start, end - start, usize::from(area.has("lf"))]);
        }
        Ok(())
    }

    /// The file that an area maps, its number in the restorer, and whether the host names the same device for both.
    fn open(&mut self, area: &Area, access: u32) -> Result<(HostFd, usize, bool)> {
        let ((device, inode), task) = (area.file.ok_or(ENOENT)?, self.task);
        let key = (area.name.clone(), inode, access);
        if !self.files.contains_key(&key) {
            let as_caller =
                |call: &dyn Fn() -> Result<HostFd>| fs::as_caller(&task.caller, Some(&task.directories), call);
            let is_it = |file: &HostFd| fs::stat(file).is_ok_and(|it| it.inode == inode && fs::type_of(&it) == S_IFREG);
            let by_path = || path::open_absolute(&CString::new(&*area.name).map_err(|_| EINVAL)?, O_PATH);
            let link = CString::new(format!("self/map_files/{:x}-{:x}", area.range.start, area.range.end));
            let how = |flags: u32| How { flags: flags.into(), ..How::default() };
            let by_link = || path::open((fs::host_proc()?, link.as_deref().map_err(|_| EINVAL)?), how(O_PATH));
            let by_descriptor = || {
                let opens = task.files.list();
                let is_on_device =
                    |file: &&HostFd| fs::stat(file).is_ok_and(|it| fs::split_device(it.device) == device);
                let mut own = opens.iter().filter_map(|(_, open)| open.file.host_fd()).filter(is_on_device);
                own.find(|file| is_it(file)).and_then(|file| file::duplicate(file).ok())
            };
            let found = as_caller(&by_path).ok().filter(is_it).or_else(by_descriptor);
            let found = found.or_else(|| as_caller(&by_link).ok().filter(is_it)).ok_or(ENOENT)?;
            let opened = as_caller(&|| fs::reopen(&found, how(access)))?;
            let number = self.restorer.lend(&opened)?;
            self.files.insert(key.clone(), (opened, number));
        }
        let (file, number) = self.files.get(&key).ok_or(EINVAL)?;
        Ok((file::duplicate(file)?, *number, fs::split_device(fs::stat(file)?.device) == device))
    }

    fn shared(&mut self, area: &Area, region: Region, object: Object) -> Result<()> {
        let (start, length, protection) = (area.range.start, area.range.len(), region.protection as usize);
        if let Object::Segment(id) = object {
            const READ_ONLY: usize = 0o10000;
            let size = fs::as_caller(&self.task.caller, None, || sinter_machine::sys::segment::size(id))?;
            if area.offset != 0 || size.next_multiple_of(region.page_size) != length {
                return Err(EBUSY.because("the process has changed a part of a System V segment's mapping"));
            }
            self.restorer.call(__NR_shmat, &[id as usize, start, if area.has("mw") { 0 } else { READ_ONLY }]);
            self.restorer.call(__NR_mprotect, &[start, length, protection]);
            return Ok(());
        }
        let unreachable = || EBUSY.because("the process has shared memory that no path or descriptor leads to");
        let (file, number, is_same) =
            self.open(area, if area.has("mw") { O_RDWR } else { O_RDONLY }).map_err(|_| unreachable())?;
        let stat = fs::stat(&file)?;
        if !is_same && object != (Object::File { device: stat.device, inode: stat.inode }) {
            return Err(unreachable());
        }
        let flags = (MAP_SHARED | MAP_FIXED) as usize;
        self.restorer.call(__NR_mmap, &[start, length, protection, flags, number, area.offset]);
        Ok(())
    }

    /// Returns the addresses that it has mapped.
    fn private(&mut self, area: &Area, region: Region) -> Result<Range<usize>> {
        let (mut range, protection) = (area.range.clone(), region.protection);
        if area.has("dp") {
            let flags = (MAP_DROPPABLE | MAP_ANONYMOUS | MAP_FIXED) as usize;
            self.restorer.call(__NR_mmap, &[range.start, range.len(), protection as usize, flags, usize::MAX]);
            return Ok(range);
        }
        // A file that cannot be opened again is copied whole.
        let file = self.open(area, O_RDONLY).ok();
        let is_intact = !area.is_written && file.as_ref().map_or(area.file.is_none(), |(.., is_same)| *is_same);
        let runs = if is_intact { Vec::new() } else { self.changes(area, protection, file.as_ref().map(|it| &it.0))? };
        let mut flags = if area.has("nr") { MAP_NORESERVE } else { 0 };
        if matches!(region.label, Label::Stack | Label::GrowsDown) {
            flags = MAP_GROWSDOWN;
        }
        // The monitor maps a stack to its limit, and Linux grows it.
        let is_stack = |address| self.task.memory.region_at(address).is_some_and(|(_, it)| it.label == Label::Stack);
        if region.label == Label::Stack && protection & PROT_WRITE != 0 && !is_stack(range.start - 1) {
            range.start = runs.first().map_or(range.end - PAGE_SIZE, |(run, _)| run.start);
        }
        let first = protection as usize | if runs.is_empty() { 0 } else { READ_WRITE };
        let (flags, number, offset) = match file {
            Some((_, number, _)) => ((flags | MAP_PRIVATE | MAP_FIXED) as usize, number, area.offset),
            None => (flags as usize | PRIVATE_ZEROES, usize::MAX, 0),
        };
        self.restorer.call(__NR_mmap, &[range.start, range.len(), first, flags, number, offset]);
        for (run, offset) in runs {
            self.restorer.call(__NR_pread64, &[self.pages.1, run.start, run.len(), offset]);
        }
        if first != protection as usize {
            self.restorer.call(__NR_mprotect, &[range.start, range.len(), protection as usize]);
        }
        Ok(range)
    }

    /// Stores the pages that differ from `file`, or from zeroes. Returns their runs, each with its offset.
    fn changes(&mut self, area: &Area, protection: u32, file: Option<&HostFd>) -> Result<Vec<(Range<usize>, usize)>> {
        if protection & PROT_READ != 0 {
            return self.readable_changes(area, file);
        }
        self.task.memory.protect(area.range.clone(), PROT_READ)?;
        let runs = self.readable_changes(area, file);
        self.task.memory.protect(area.range.clone(), protection).and(runs)
    }

    fn readable_changes(&mut self, area: &Area, file: Option<&HostFd>) -> Result<Vec<(Range<usize>, usize)>> {
        let (mut runs, mut resident) = (Vec::<(Range<usize>, usize)>::new(), alloc::vec![1; PAGE_SIZE]);
        let (mut own, mut theirs) = (alloc::vec![0; PAGE_SIZE], alloc::vec![0; STEP_PAGES * PAGE_SIZE]);
        for window in area.range.clone().step_by(PAGE_SIZE * PAGE_SIZE) {
            let resident = &mut resident[..((area.range.end - window) / PAGE_SIZE).min(PAGE_SIZE)];
            // Reading a page that has never been touched would give it a place in the page tables.
            if area.file.is_none() && !area.is_swapped {
                host_call(|| host::residency(window, resident))?;
                // Programs reserve terabytes, so an empty window must cost next to nothing.
                if *resident == theirs[..resident.len()] {
                    continue;
                }
            }
            for (index, _) in resident.iter().enumerate().filter(|(_, state)| **state & 1 != 0) {
                let address = window + index * PAGE_SIZE;
                if let Some(file) = file.filter(|_| index % STEP_PAGES == 0) {
                    let count = fs::read_at(file, &mut theirs, (area.offset + address - area.range.start) as u64)?;
                    theirs[count..].fill(0);
                }
                // A page past the end of its file cannot be read, and stays so.
                if Address(address).read_into(&mut own[..]).is_err()
                    || theirs[index % STEP_PAGES * PAGE_SIZE..].starts_with(&own)
                {
                    continue;
                }
                if area.has("wr") {
                    self.ids.search_page(address, &own);
                }
                let offset = self.store(&own)?;
                match runs.last_mut().filter(|(run, _)| run.end == address && run.len() < MOST_READ_BYTES) {
                    Some((run, _)) => run.end += PAGE_SIZE,
                    None => runs.push((address..address + PAGE_SIZE, offset)),
                }
            }
            sched::checkpoint(&self.task.caller.thread);
            if self.task.caller.thread.is_killed() {
                return Err(EINTR);
            }
        }
        Ok(runs)
    }

    /// Tells the kernel where the heap, the stack, the arguments and the program are, and what new mappings are like.
    fn landmarks(&mut self) -> Result<()> {
        let (image, heap) = (self.task.process.image.lock().clone(), self.task.memory.heap());
        let (code, arguments, environment) = (&image.segments, &image.arguments, &image.environment);
        let program = image.file.as_ref().and_then(|open| open.file.host_fd());
        let program = program.map(|file| self.restorer.lend(file)).transpose()?;
        let (auxiliary, auxiliary_bytes) =
            (self.restorer.hold(&image.auxiliary[..]), size_of_val(&image.auxiliary[..]));
        let mut map = |program: usize| {
            let places =
                [page_down(code.start), code.end, code.end, code.end, heap.start, heap.end, image.stack_pointer];
            let strings = [arguments.start, arguments.end, environment.start, environment.end];
            let map = [&places[..], &strings, &[auxiliary, auxiliary_bytes | program << 32]].concat();
            [PR_SET_MM as usize, PR_SET_MM_MAP as usize, self.restorer.hold(&map[..]), size_of_val(&map[..])]
        };
        let (plain, named) = (map(u32::MAX as usize), program.map(map));
        self.restorer.call(__NR_prctl, &plain);
        // This takes `CAP_CHECKPOINT_RESTORE` or `CAP_SYS_ADMIN`, in any user namespace.
        let is_capable =
            [CAP_CHECKPOINT_RESTORE, CAP_SYS_ADMIN].into_iter().any(|it| self.task.caller.credentials.has(it));
        match named {
            Some(named) if is_capable => self.restorer.attempt(__NR_prctl, &named),
            Some(named) => self.restorer.attempt_in_user_namespace(__NR_prctl, &named),
            None => {}
        }
        if self.task.memory.refuses_huge_pages() {
            self.restorer.call(__NR_prctl, &[PR_SET_THP_DISABLE as usize, 1]);
        }
        if let Some(flags) = self.task.memory.locks_new() {
            self.restorer.call(__NR_mlockall, &[(MCL_FUTURE | if flags == 0 { 0 } else { MCL_ONFAULT }) as usize]);
        }
        Ok(())
    }
}
