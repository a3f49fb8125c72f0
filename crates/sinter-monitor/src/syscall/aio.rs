//! libaio: io_setup(2) and its kin. As on Linux, only direct I/O, `fsync` and polls go on after `io_submit` has returned.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{PROT_READ, PROT_WRITE, RLIMIT_AS};
use sinter_machine::sys::io::At;
use zerocopy::{FromBytes, IntoBytes};

use super::files::transfer;
use crate::abi::errno::{EAGAIN, EBADF, EINPROGRESS, EINTR, EINVAL, ERESTARTNOHAND, ERESTARTSYS, ETIMEDOUT};
use crate::abi::{Address, Events, Fd, PAGE_SIZE, Result, Span, Timespec, read_spans};
use crate::aio::{self, Context, DiskCall, Event, Priority};
use crate::file::OpenFile;
use crate::memory::{Place, Request};
use crate::process::Task;
use crate::signal::SigSet;
use crate::wait::Until;
use crate::{fs, sched, space};

const READ: u16 = 0;
const WRITE: u16 = 1;
const SYNC: u16 = 2;
const SYNC_DATA: u16 = 3;
const POLL: u16 = 5;
const READ_VECTORS: u16 = 7;
const WRITE_VECTORS: u16 = 8;
const SIGNALS_EVENTFD: u32 = 1;
const HAS_PRIORITY: u32 = 2;
const USUAL_LIMIT: u64 = 0x1_0000;
const EVENT_BYTES: usize = 32;

/// `struct iocb`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Iocb {
    data: u64,
    key: u32,
    transfer_flags: u32,
    operation: u16,
    priority: u16,
    fd: i32,
    buffer: Address,
    length: usize,
    offset: i64,
    reserved: u64,
    flags: u32,
    eventfd: i32,
}

pub(super) fn io_setup(task: &mut Task, size: u32, id: Address) -> Result<()> {
    if id.read::<usize>()? != 0 || size == 0 || size > 1 << 22 {
        return Err(EINVAL);
    }
    let limit =
        fs::read_proc("sys/fs/aio-max-nr").ok().and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok());
    let used: u64 = task.process.aio.sizes().into_iter().map(|(_, size)| u64::from(size)).sum();
    if used + u64::from(size) > limit.unwrap_or(USUAL_LIMIT) {
        return Err(EAGAIN.because("the process has reached fs.aio-max-nr"));
    }
    // The id is the address of a ring. Libraries look for a magic number there, and make syscalls if they find none.
    let page = Request::anonymous(Place::Near(0), PAGE_SIZE, PROT_READ | PROT_WRITE);
    let page = task.memory.map(Request { limit: task.caller.limits.soft(RLIMIT_AS), ..page })?;
    task.process.aio.add(page, size);
    id.write(&page).inspect_err(|_| _ = io_destroy(task, page))
}

pub(super) fn io_destroy(task: &mut Task, id: usize) -> Result<()> {
    task.process.aio.destroy(id, &task.caller.thread).and_then(|()| task.memory.unmap(id..id + PAGE_SIZE))
}

pub(super) fn io_submit(task: &mut Task, id: usize, count: i64, requests: Address) -> Result<usize> {
    let (count, context) = (usize::try_from(count).map_err(|_| EINVAL)?, task.process.aio.get(id)?);
    for index in 0..count {
        if let Err(errno) = requests.plus(index * size_of::<Address>()).read().and_then(|it| submit(task, &context, it))
        {
            return if index == 0 { Err(errno) } else { Ok(index) };
        }
    }
    Ok(count)
}

fn submit(task: &Task, context: &Arc<Context>, address: Address) -> Result<()> {
    let iocb: Iocb = address.read()?;
    if iocb.reserved != 0 || iocb.length > isize::MAX as usize {
        return Err(EINVAL);
    }
    let file = task.files.get(Fd(iocb.fd))?;
    let eventfd = (iocb.flags & SIGNALS_EVENTFD != 0).then(|| task.files.get(Fd(iocb.eventfd))).transpose()?;
    if eventfd.as_ref().is_some_and(|file| !aio::is_eventfd(file)) {
        return Err(EINVAL.because("the descriptor is not an eventfd"));
    }
    address.plus(core::mem::offset_of!(Iocb, key)).write(&0u32)?;
    let event = Event { data: iocb.data, request: address, eventfd };
    let is_bare = (iocb.offset, iocb.length, iocb.transfer_flags) == (0, 0, 0);
    let spans = match iocb.operation {
        READ | WRITE => transfer::span(iocb.buffer, iocb.length)?.into(),
        READ_VECTORS | WRITE_VECTORS => read_spans(iocb.buffer, iocb.length, |spans| Ok(spans.to_vec()))?,
        SYNC | SYNC_DATA if is_bare && iocb.buffer.0 == 0 => {
            return start(task, context, DiskCall::sync(&file, iocb.operation == SYNC_DATA)?, event);
        }
        POLL if is_bare && iocb.buffer.0 <= u16::MAX.into() && file.file.wait_queue().is_some() => {
            let wanted = Events::from_bits_truncate(iocb.buffer.0 as u32);
            return context
                .reserve()
                .map(|()| context.poll(&task.caller, space::home().scheduler(), file, wanted, event));
        }
        _ => return Err(EINVAL),
    };
    read_or_write(task, context, (&iocb, &file), spans, event)
}

fn start(task: &Task, context: &Arc<Context>, call: DiskCall, event: Event) -> Result<()> {
    let context = context.reserve().map(|()| context.clone())?;
    call.start(&task.caller, space::home().scheduler(), move |caller, outcome| {
        context.complete(caller, event, outcome)
    });
    Ok(())
}

fn read_or_write(
    task: &Task,
    context: &Arc<Context>,
    (iocb, file): (&Iocb, &OpenFile),
    mut spans: Vec<Span>,
    event: Event,
) -> Result<()> {
    let writes = matches!(iocb.operation, WRITE | WRITE_VECTORS);
    if !if writes { file.is_writable() } else { file.is_readable() } {
        return Err(EBADF);
    }
    let offset = Some(u64::try_from(iocb.offset).map_err(|_| EINVAL)?).filter(|_| file.file.is_positioned());
    let at = At { offset, flags: iocb.transfer_flags };
    let priority = Priority(if iocb.flags & HAS_PRIORITY == 0 { 0 } else { iocb.priority }).check(&task.caller)?;
    if let Some(call) = DiskCall::transfer(&task.caller, file, writes, &spans, at, priority) {
        return start(task, context, call, event);
    }
    context.reserve()?;
    let result = transfer::on_file(task, file, writes, &mut spans, at, false);
    let result = result.map_err(|errno| if errno.0 >= ERESTARTSYS.0 { EINTR } else { errno });
    context.complete(&task.caller, event, result.into());
    Ok(())
}

pub(super) fn io_cancel(task: &mut Task, id: usize, request: Address, _: Address) -> Result<()> {
    if request.plus(core::mem::offset_of!(Iocb, key)).read::<u32>()? != 0 {
        return Err(EINVAL);
    }
    task.process.aio.get(id)?.cancel(request).and(Err(EINPROGRESS))
}

pub(super) fn io_getevents(
    task: &mut Task,
    id: usize,
    least: i64,
    most: i64,
    room: Address,
    timeout: Address,
) -> Result<usize> {
    let timeout = timeout.read_optional()?.map(Timespec::to_ns_unchecked);
    let (context, until) = (task.process.aio.get(id)?, Until::timeout(timeout));
    if !(0..=most).contains(&least) {
        return Err(EINVAL);
    }
    for count in 0..most as usize {
        let place = room.plus(count * EVENT_BYTES);
        let until = Some(until).filter(|_| count < least as usize && timeout != Some(0));
        match context.take(&task.caller.thread, until) {
            Ok(Some((event, outcome))) => {
                let result = outcome.deliver();
                let word = result.map_or_else(|errno| errno.0.wrapping_neg(), |count| count as u64);
                if let Err(errno) = place.write(&[event.data, event.request.0 as u64, word, 0]) {
                    context.put_back(event, result.into());
                    return if count == 0 { Err(errno) } else { Ok(count) };
                }
            }
            Ok(None) | Err(ETIMEDOUT) => return Ok(count),
            Err(_) if count != 0 => return Ok(count),
            // Linux gives `EINTR` whatever the signal, but the monitor has reasons of its own to end a wait.
            Err(ERESTARTSYS) => return Err(if timeout.is_some() { EINTR } else { ERESTARTNOHAND }),
            Err(errno) => return Err(errno),
        }
        sched::checkpoint(&task.caller.thread);
    }
    Ok(most as usize)
}

pub(super) fn io_pgetevents(
    task: &mut Task,
    id: usize,
    least: i64,
    most: i64,
    room: Address,
    timeout: Address,
    mask: Address,
) -> Result<usize> {
    let [mask, size]: [usize; 2] = mask.read_optional()?.unwrap_or_default();
    let mask = SigSet::read_optional(Address(mask), size)?;
    task.with_signal_mask(mask, |task| io_getevents(task, id, least, most, room, timeout))
}
