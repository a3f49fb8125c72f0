//! mmap(2) and its kin.

use core::ops::Range;

use linux_raw_sys::general::{
    F_SEAL_FUTURE_WRITE, F_SEAL_WRITE, MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_PAGEOUT, MADV_REMOVE,
    MAP_32BIT, MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_GROWSDOWN, MAP_LOCKED, MAP_PRIVATE, MAP_SHARED,
    MAP_SHARED_VALIDATE, MAP_STACK, MAP_TYPE, MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT, MLOCK_ONFAULT, MREMAP_DONTUNMAP,
    MREMAP_FIXED, MREMAP_MAYMOVE, MS_ASYNC, MS_INVALIDATE, MS_NOEXEC, MS_SYNC, PROT_EXEC, PROT_GROWSDOWN, PROT_READ,
    PROT_SEM, PROT_WRITE, RLIMIT_AS, RLIMIT_DATA, S_IFCHR, S_IFMT,
};
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::memory as host;
use sinter_machine::window::USER_END;
use sinter_machine::{HostFd, strict};

use crate::abi::errno::{EACCES, EINVAL, ENODEV, ENOMEM, EPERM};
use crate::abi::{Address, Errno, Fd, PAGE_SIZE, Result};
use crate::file::OpenFile;
use crate::fs;
use crate::memory::{Growth, Label, Object, Place, Request, check_may_lock, page_down, page_up};
use crate::process::Task;

const PROTECTIONS: u32 = PROT_READ | PROT_WRITE | PROT_EXEC;

/// Whole pages from an aligned address. `too_long` is the errno for a range that wraps around.
pub(super) fn pages(Address(start): Address, length: usize, too_long: Errno) -> Result<Range<usize>> {
    if !start.is_multiple_of(PAGE_SIZE) {
        return Err(EINVAL.because("the address is not page-aligned"));
    }
    Ok(start..page_up(length).ok().and_then(|length| start.checked_add(length)).ok_or(too_long)?)
}

/// Calls `call` unless the range is empty.
fn unless_empty(range: Range<usize>, call: impl FnOnce(Range<usize>) -> Result<()>) -> Result<()> {
    if range.is_empty() { Ok(()) } else { call(range) }
}

pub(super) fn brk(task: &mut Task, Address(end): Address) -> Result<usize> {
    let limits = &task.caller.limits;
    let heap = task.memory.heap();
    let old = heap.end;
    let added = end.div_ceil(PAGE_SIZE).saturating_sub(old.div_ceil(PAGE_SIZE)).saturating_mul(PAGE_SIZE);
    let allowed = task.memory.check_data(limits, Growth::Fresh(added));
    if allowed.and_then(|()| task.memory.check_new_lock(&task.caller, added, false)).is_err() {
        return Ok(old);
    }
    task.make_room(&Growth::Fresh(added))?;
    task.before_release(if end < heap.start { 0 } else { old.saturating_sub(end) });
    Ok(task.memory.set_break(end, limits.soft(RLIMIT_DATA), limits.soft(RLIMIT_AS)))
}

pub(super) fn mmap(
    task: &mut Task,
    Address(address): Address,
    length: usize,
    protection: u32,
    flags: u32,
    fd: Fd,
    offset: u64,
) -> Result<usize> {
    if !offset.is_multiple_of(PAGE_SIZE as u64) {
        return Err(EINVAL.because("the offset is not page-aligned"));
    }
    let open = (flags & MAP_ANONYMOUS == 0).then(|| task.files.get(fd)).transpose()?;
    if length == 0 {
        return Err(EINVAL.because("the length is 0"));
    }
    let file =
        open.as_ref().map(|open| open.file.host_fd().ok_or_else(|| refusal(open, protection, flags))).transpose()?;
    let (length, offset) =
        (page_up(length)?, open.as_ref().map_or(offset, |it| super::uring::mapped_offset(it, offset)));
    if flags & MAP_GROWSDOWN != 0 && (file.is_some() || flags & MAP_TYPE != MAP_PRIVATE) {
        return Err(EINVAL.because("only private anonymous memory can grow down"));
    }
    let is_strict_code = protection & PROT_EXEC != 0 && strict::is_enabled();
    // A copy would not follow what the process writes to the file.
    if is_strict_code && (flags & MAP_TYPE != MAP_PRIVATE || open.as_ref().is_some_and(|open| open.is_writable())) {
        task.leave_strict_for_call()?;
    }
    let growth = || match flags & MAP_FIXED {
        0 => Growth::Fresh(length),
        _ => Growth::Over(address..address.saturating_add(length)),
    };
    if protection & PROT_WRITE != 0 && flags & (MAP_TYPE | MAP_GROWSDOWN) == MAP_PRIVATE {
        task.memory.check_data(&task.caller.limits, growth())?;
    }
    if protection & PROT_WRITE != 0 && flags & MAP_STACK == 0 && (file.is_none() || flags & MAP_TYPE == MAP_PRIVATE) {
        task.make_room(&growth())?;
    }
    if flags & MAP_LOCKED != 0 {
        check_may_lock(&task.caller)?;
    }
    task.memory.check_new_lock(&task.caller, length, flags & MAP_LOCKED != 0)?;
    // This is how runtimes give back part of a heap and keep its addresses.
    if flags & MAP_FIXED != 0 && file.is_none() && protection == 0 {
        task.before_release(length);
    }
    let stat = file.filter(|_| flags & MAP_TYPE != MAP_PRIVATE).map(fs::stat).transpose()?;
    let code = file.filter(|_| is_strict_code).map(fs::code_file).transpose()?;
    let mapped = task.memory.map(Request {
        place: match flags {
            _ if flags & MAP_FIXED_NOREPLACE != 0 => Place::Exactly(address),
            _ if flags & MAP_FIXED != 0 => Place::Over(address),
            _ if flags & MAP_32BIT != 0 => Place::Low,
            _ => Place::Near(address),
        },
        length,
        protection: protection & PROTECTIONS,
        flags: flags & !(MAP_FIXED | MAP_FIXED_NOREPLACE | MAP_32BIT | MAP_GROWSDOWN),
        file: file.map(|file| (file, offset)),
        // Each mapping of /dev/zero is an object of its own.
        object: stat
            .filter(|stat| stat.mode & S_IFMT != S_IFCHR)
            .map(|stat| Object::File { device: stat.device, inode: stat.inode }),
        is_noexec: strict::is_enabled() && file.is_some_and(is_noexec),
        code: code.as_deref(),
        label: match file {
            Some(_) => Label::File,
            None if flags & MAP_GROWSDOWN != 0 => Label::GrowsDown,
            None if flags & MAP_STACK != 0 => Label::ThreadStack,
            None => Label::Anonymous,
        },
        limit: task.caller.limits.soft(RLIMIT_AS),
    });
    match (mapped, &open) {
        (Err(EACCES), Some(open)) if is_forbidden(open, protection, flags) => {
            Err(EPERM.because("the file is sealed against writing, or its mount against executing"))
        }
        (mapped, _) => mapped,
    }
}

/// Why one of the monitor's own files cannot be mapped. The access mode is checked before the kind of file.
#[cold]
fn refusal(open: &OpenFile, protection: u32, flags: u32) -> Errno {
    match flags & MAP_TYPE {
        MAP_SHARED | MAP_SHARED_VALIDATE if protection & PROT_WRITE != 0 && !open.is_writable() => EACCES,
        MAP_SHARED | MAP_SHARED_VALIDATE | MAP_PRIVATE if !open.is_readable() => EACCES,
        MAP_SHARED | MAP_SHARED_VALIDATE | MAP_PRIVATE if protection & PROT_EXEC != 0 => EPERM,
        MAP_SHARED | MAP_SHARED_VALIDATE | MAP_PRIVATE => ENODEV,
        _ => EINVAL.because("the mapping is neither shared nor private"),
    }
}

/// Whether a seal or a mount forbids a mapping that the file's access mode allows. With protection keys a mapping gets
/// its protection from `mprotect`, which has `EACCES` for all three.
#[cold]
fn is_forbidden(open: &OpenFile, protection: u32, flags: u32) -> bool {
    let writes = protection & PROT_WRITE != 0 && flags & MAP_TYPE != MAP_PRIVATE;
    let Some(host) = open.file.host_fd().filter(|_| open.is_readable() && (open.is_writable() || !writes)) else {
        return false;
    };
    let seals = file::control(host, Control::GetSeals, 0).unwrap_or(0) as u32;
    writes && seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE) != 0 || protection & PROT_EXEC != 0 && is_noexec(host)
}

fn is_noexec(file: &HostFd) -> bool {
    fs::mount_flags(file).is_ok_and(|flags| flags & MS_NOEXEC != 0)
}

pub(super) fn munmap(task: &mut Task, address: Address, length: usize) -> Result<()> {
    match pages(address, length, EINVAL)? {
        range if range.is_empty() || range.end > USER_END => Err(EINVAL),
        range => {
            task.before_release(range.len());
            task.memory.unmap(range)
        }
    }
}

pub(super) fn mprotect(task: &mut Task, address: Address, length: usize, protection: u32) -> Result<()> {
    unless_empty(pages(address, length, ENOMEM)?, |mut range| {
        if protection & !(PROTECTIONS | PROT_SEM | PROT_GROWSDOWN) != 0 {
            return Err(EINVAL.because("unknown protection"));
        }
        if protection & PROT_GROWSDOWN != 0 {
            let (whole, region) = task.memory.region_at(range.start).ok_or(ENOMEM)?;
            range.start =
                matches!(region.label, Label::Stack | Label::GrowsDown).then_some(whole.start).ok_or(EINVAL)?;
        }
        if protection & PROT_WRITE != 0 {
            task.memory.check_data(&task.caller.limits, Growth::Writable(range.clone()))?;
            task.make_room(&Growth::Writable(range.clone()))?;
        }
        let defies_copying = || task.memory.has_shared_pages(&range) || task.memory.has_unnamed_file(&range);
        if protection & PROT_EXEC != 0 && strict::is_enabled() && defies_copying() {
            task.leave_strict_for_call()?;
        }
        task.memory.protect(range, protection & PROTECTIONS)
    })
}

pub(super) fn pkey_mprotect(task: &mut Task, address: Address, length: usize, protection: u32, key: i32) -> Result<()> {
    if matches!(key, -1 | 0) { mprotect(task, address, length, protection) } else { Err(EINVAL.because("no such key")) }
}

pub(super) fn mremap(
    task: &mut Task,
    address: Address,
    old_length: usize,
    new_length: usize,
    flags: u32,
    Address(target): Address,
) -> Result<usize> {
    let (old, length) = (pages(address, old_length, EINVAL)?, page_up(new_length).map_err(|_| EINVAL)?);
    if length == 0
        || flags & !(MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP) != 0
        || (flags != 0 && flags & MREMAP_MAYMOVE == 0)
        || (flags & MREMAP_DONTUNMAP != 0 && length != old.len())
    {
        return Err(EINVAL);
    }
    let added = if flags & MREMAP_DONTUNMAP == 0 { length.saturating_sub(old.len()) } else { length };
    task.memory.check_data(&task.caller.limits, Growth::Extended(old.start, added))?;
    task.make_room(&Growth::Extended(old.start, added))?;
    task.memory.check_longer_lock(&task.caller, old.start, added)?;
    task.before_release(old.len().saturating_sub(length));
    if length > old.len() && !old.is_empty() {
        task.memory
            .restore_originals(&(old.end - PAGE_SIZE..old.end), true, |name| fs::reopen_code(&task.caller, name))?;
    }
    task.memory.remap(old, length, flags, target, task.caller.limits.soft(RLIMIT_AS))
}

pub(super) fn madvise(task: &mut Task, address: Address, length: usize, advice: u32) -> Result<()> {
    if matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_PAGEOUT | MADV_REMOVE) {
        task.before_release(length);
    }
    let range = pages(address, length, EINVAL)?;
    if matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED) {
        task.memory.restore_originals(&range, false, |name| fs::reopen_code(&task.caller, name))?;
    }
    task.memory.advise(range, advice)
}

pub(super) fn msync(task: &mut Task, address: Address, length: usize, flags: u32) -> Result<()> {
    if flags & !(MS_ASYNC | MS_SYNC | MS_INVALIDATE) != 0 || flags & (MS_ASYNC | MS_SYNC) == MS_ASYNC | MS_SYNC {
        return Err(EINVAL);
    }
    task.memory.each_run(pages(address, length, ENOMEM)?, |run| host::sync(run, flags))
}

pub(super) fn mincore(task: &mut Task, address: Address, length: usize, vector: Address) -> Result<()> {
    task.memory.each_run(pages(address, length, ENOMEM)?, |run| {
        let mut room = [0; PAGE_SIZE];
        run.clone().step_by(room.len() * PAGE_SIZE).try_for_each(|start| {
            let answer = &mut room[..((run.end - start) / PAGE_SIZE).min(PAGE_SIZE)];
            host::residency(start, answer)?;
            vector.plus((start - address.0) / PAGE_SIZE).write(answer)
        })
    })
}

/// The pages that hold a range of bytes.
fn pages_around(Address(start): Address, length: usize) -> Result<Range<usize>> {
    pages(Address(page_down(start)), length.checked_add(start % PAGE_SIZE).ok_or(EINVAL)?, EINVAL)
}

pub(super) fn mlock(task: &mut Task, address: Address, length: usize) -> Result<()> {
    mlock2(task, address, length, 0)
}

pub(super) fn mlock2(task: &mut Task, address: Address, length: usize, flags: u32) -> Result<()> {
    if flags & !MLOCK_ONFAULT != 0 {
        return Err(EINVAL);
    }
    task.memory.lock(&task.caller, pages_around(address, length)?, flags)
}

pub(super) fn munlock(task: &mut Task, address: Address, length: usize) -> Result<()> {
    task.memory.unlock(pages_around(address, length)?)
}

pub(super) fn mlockall(task: &mut Task, flags: u32) -> Result<()> {
    if flags & !MCL_ONFAULT == 0 || flags & !(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) != 0 {
        return Err(EINVAL);
    }
    check_may_lock(&task.caller)?;
    let lazily = if flags & MCL_ONFAULT == 0 { 0 } else { MLOCK_ONFAULT };
    task.memory.note_uncopied();
    if flags & MCL_CURRENT != 0 {
        task.memory.lock_all(&task.caller, lazily)?;
    }
    task.memory.lock_new((flags & MCL_FUTURE != 0).then_some(lazily));
    Ok(())
}

pub(super) fn munlockall(task: &mut Task) -> Result<()> {
    task.memory.unlock_all()
}

pub(super) fn membarrier(_: &mut Task, command: u32, flags: u32) -> Result<u32> {
    /// `PRIVATE_EXPEDITED` and `PRIVATE_EXPEDITED_SYNC_CORE`, and the commands that register for them.
    const OFFERED: u32 = 0b1111 << 3;
    match command {
        _ if flags != 0 => Err(EINVAL),
        0 => Ok(OFFERED),
        // The barrier registers the space when it first needs to, so making one also serves as registering.
        _ if command.is_power_of_two() && command & OFFERED != 0 => {
            crate::sched::host_call(host::synchronize_threads).map(|()| 0)
        }
        _ => Err(EINVAL),
    }
}
