//! Registered files and buffers, provided buffers, and io_uring_register(2).

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::RLIMIT_NOFILE;
use linux_raw_sys::io_uring::io_uring_register_op as op;
use serde::{Deserialize, Serialize};
use sinter_machine::{guest, heap};

use super::Ring;
use super::engine::Engine;
use super::request::{Entry, OPERATIONS, Operation};
use crate::abi::errno::{E2BIG, EBADF, EBUSY, EEXIST, EFAULT, EINVAL, EMFILE, ENFILE, ENOBUFS, ENOENT, ENXIO};
use crate::abi::{Address, Fd, PAGE_SIZE, Result, Span};
use crate::aio;
use crate::file::OpenFile;
use crate::memory::{Memory, Pin};
use crate::process::Task;
use crate::syscall::files::transfer::span;

const MOST_FILES: u32 = 1 << 20;
const MOST_BUFFERS: u32 = 1 << 14;
const MOST_PROVIDED: usize = 1 << 16;
/// In an update of the registered files: this one stays.
const SKIP: i32 = -2;
/// In an entry's slot: any that is free.
pub(super) const ANY_SLOT: u32 = u32::MAX;
const SPARSE: u32 = 1;

/// Buffers from which reads choose.
#[derive(Clone, Serialize, Deserialize)]
enum Group {
    /// Each with its id.
    List(VecDeque<(Span, u16)>),
    /// A ring of `struct io_uring_buf` in the guest's memory.
    Ring { address: Address, entries: u16, head: u16 },
}

#[derive(Default)]
pub(super) struct Resources {
    files: Vec<Option<OpenFile>>,
    /// Where a free slot is looked for, and where the next search starts.
    allocation: (Range<usize>, usize),
    /// As they were registered.
    buffers: Option<(Vec<Span>, Pin)>,
    groups: BTreeMap<u16, Group>,
    pub(super) eventfd: Option<OpenFile>,
}

/// [`Resources`] on their way to another domain, with the files apart.
#[derive(Serialize, Deserialize)]
pub(super) struct Registered {
    /// Which slots have a file, and last whether there is an eventfd.
    files: Vec<bool>,
    allocation: (Range<usize>, usize),
    buffers: Option<(Vec<Span>, Pin)>,
    groups: BTreeMap<u16, Group>,
}

impl Resources {
    pub(super) fn pack(&self) -> (Registered, Vec<OpenFile>) {
        let slots = || self.files.iter().chain([&self.eventfd]);
        let (allocation, buffers, groups) = (self.allocation.clone(), self.buffers.clone(), self.groups.clone());
        let registered = Registered { files: slots().map(Option::is_some).collect(), allocation, buffers, groups };
        (registered, slots().flatten().cloned().collect())
    }

    pub(super) fn unpack(Registered { files, allocation, buffers, groups }: Registered, opens: Vec<OpenFile>) -> Self {
        let mut opens = opens.into_iter();
        let mut files: Vec<_> = files.into_iter().map(|is_set| is_set.then(|| opens.next())?).collect();
        Self { eventfd: files.pop().flatten(), files, allocation, buffers, groups }
    }

    pub(super) fn file(&self, index: u32) -> Result<OpenFile> {
        self.files.get(index as usize).cloned().flatten().ok_or(EBADF)
    }

    /// Returns the file that was there.
    pub(super) fn set_file(&mut self, index: u32, file: Option<OpenFile>) -> Result<Option<OpenFile>> {
        let missing = if self.files.is_empty() { ENXIO } else { EINVAL };
        // A ring that held a ring could keep itself open.
        if file.as_ref().is_some_and(|file| Ring::of(file).is_ok()) {
            return Err(EBADF);
        }
        Ok(core::mem::replace(self.files.get_mut(index as usize).ok_or(missing)?, file))
    }

    /// Registers a file as an entry's `slot` asks, and returns the request's result.
    pub(super) fn register_new(&mut self, file: OpenFile, slot: u32) -> Result<usize> {
        if slot != ANY_SLOT {
            return self.set_file(slot - 1, Some(file)).map(|_| 0);
        }
        let (range, hint) = self.allocation.clone();
        let free =
            (hint..range.end).chain(range).find(|&index| matches!(self.files.get(index), Some(None))).ok_or(ENFILE)?;
        self.allocation.1 = free + 1;
        self.set_file(free as u32, Some(file)).map(|_| free)
    }

    /// Registers the descriptors in an array from `first` on, and returns how many.
    pub(super) fn update_files(&mut self, task: &Task, first: u32, array: Address, count: u32) -> Result<usize> {
        if first as usize + count as usize > self.files.len() {
            return Err(if self.files.is_empty() { ENXIO } else { EINVAL });
        }
        for index in 0..count {
            let updated = array.plus(index as usize * 4).read().and_then(|fd| match fd {
                SKIP => Ok(None),
                -1 => self.set_file(first + index, None),
                _ => self.set_file(first + index, Some(task.files.get(Fd(fd))?)),
            });
            if let Err(errno) = updated {
                return if index == 0 { Err(errno) } else { Ok(index as usize) };
            }
        }
        Ok(count as usize)
    }

    fn register_files(&mut self, task: &Task, array: Address, count: u32) -> Result<()> {
        match count {
            _ if !self.files.is_empty() => return Err(EBUSY),
            0 => return Err(EINVAL),
            _ if count > MOST_FILES || u64::from(count) > task.caller.limits.soft(RLIMIT_NOFILE) => return Err(EMFILE),
            _ => (self.files, self.allocation) = (heap::filled(None, count as usize)?, (0..count as usize, 0)),
        }
        let filled = array.non_null().map_or(Ok(count as usize), |array| self.update_files(task, 0, array, count));
        filled
            .and_then(|filled| if filled == count as usize { Ok(()) } else { Err(EBADF) })
            .inspect_err(|_| self.files.clear())
    }

    fn register_buffers(&mut self, task: &Task, array: Address, count: u32) -> Result<()> {
        let read = |index: usize| {
            let [address, length]: [usize; 2] = array.plus(index * 16).read()?;
            let is_valid = (address == 0) == (length == 0) && length <= 1 << 30;
            if is_valid { Ok(Span { address, length }) } else { Err(EFAULT) }
        };
        let all: Vec<_> = match count {
            _ if self.buffers.is_some() => Err(EBUSY),
            1..=MOST_BUFFERS => (0..count as usize).map(read).collect(),
            _ => Err(EINVAL),
        }?;
        task.memory.pin(&all).map(|pin| self.buffers = Some((all, pin)))
    }

    /// Where some bytes of a registered buffer are now, given the address that they had.
    pub(super) fn part_of_buffer(
        &self,
        memory: &Memory,
        index: u16,
        start: Address,
        length: usize,
    ) -> Result<Vec<Span>> {
        let ((all, pin), index) = (self.buffers.as_ref().ok_or(EFAULT)?, usize::from(index));
        let whole = all.get(index).filter(|whole| whole.length != 0);
        let offset = whole.and_then(|it| start.0.checked_sub(it.address).filter(|&offset| offset <= it.length));
        memory.pinned(pin, index, offset.ok_or(EFAULT)?, length)
    }

    /// `IORING_OP_PROVIDE_BUFFERS`.
    pub(super) fn provide(
        &mut self,
        Entry { fd: count, address, length, offset: first, buffer, .. }: Entry,
    ) -> Result<()> {
        let (count, length) = (count as usize, length as usize);
        if !(1..=MOST_PROVIDED).contains(&count) || first >= MOST_PROVIDED as u64 {
            return Err(E2BIG);
        }
        span(address, count * length).and_then(|_| heap::check_room(count * size_of::<(Span, u16)>()))?;
        match self.groups.entry(buffer).or_insert(Group::List(VecDeque::new())) {
            Group::List(list) if first as usize + count <= MOST_PROVIDED && length != 0 => {
                let each =
                    |index| (Span { address: address.0 + index * length, length }, (first as usize + index) as u16);
                list.extend((0..count).map(each));
                Ok(())
            }
            _ => Err(EINVAL),
        }
    }

    /// `IORING_OP_REMOVE_BUFFERS`.
    pub(super) fn take_back(&mut self, group: u16, count: usize) -> Result<usize> {
        match self.groups.get_mut(&group).ok_or(ENOENT)? {
            Group::List(list) if (1..=MOST_PROVIDED).contains(&count) => {
                Ok(list.drain(..count.min(list.len())).count())
            }
            _ => Err(EINVAL),
        }
    }

    /// The next buffer of a group, and its id. It stays the next until it is [consumed](Resources::consume_provided).
    pub(super) fn next_provided(&self, group: u16) -> Result<(Span, u16)> {
        match *self.groups.get(&group).ok_or(ENOBUFS)? {
            Group::List(ref list) => list.front().copied().ok_or(ENOBUFS),
            // The tail is the last field of the first entry.
            Group::Ring { address, head, .. } if (guest::load_u32(address.0 + 12)? >> 16) as u16 == head => {
                Err(ENOBUFS)
            }
            Group::Ring { address, entries, head } => {
                let [address, rest]: [usize; 2] = address.plus(usize::from(head & (entries - 1)) * 16).read()?;
                Ok((Span { address, length: rest as u32 as usize }, (rest >> 32) as u16))
            }
        }
    }

    pub(super) fn consume_provided(&mut self, group: u16) {
        match self.groups.get_mut(&group) {
            Some(Group::List(list)) => _ = list.pop_front(),
            Some(Group::Ring { head, .. }) => *head = head.wrapping_add(1),
            None => {}
        }
    }

    /// Adds or removes the ring of buffers that a `struct io_uring_buf_reg` describes.
    fn register_group(&mut self, description: Address, adds: bool) -> Result<()> {
        let [address, fields, reserved @ ..]: [usize; 5] = description.read()?;
        let (entries, group, flags) = (fields as u32, (fields >> 32) as u16, fields >> 48);
        let is_valid = address != 0 && address % PAGE_SIZE == 0 && entries.is_power_of_two() && entries < 1 << 16;
        match self.groups.get(&group) {
            _ if flags != 0 || reserved != [0; 3] || (adds && !is_valid) => Err(EINVAL),
            Some(Group::Ring { .. }) if !adds => self.groups.remove(&group).map(drop).ok_or(ENOENT),
            found if !adds => Err(if found.is_some() { EINVAL } else { ENOENT }),
            Some(Group::Ring { .. }) => Err(EEXIST),
            Some(Group::List(list)) if !list.is_empty() => Err(EEXIST),
            _ => Address(address.saturating_add(entries as usize * 16 - 1)).read::<u8>().map(|_| {
                _ = self
                    .groups
                    .insert(group, Group::Ring { address: Address(address), entries: entries as u16, head: 0 })
            }),
        }
    }
}

fn probe(room: Address, count: u32) -> Result<()> {
    let count = count.min(OPERATIONS.into()) as u8;
    if room.read_bytes(16 + 8 * usize::from(count))?.iter().any(|&byte| byte != 0) {
        return Err(EINVAL);
    }
    let each = (0..count).map(|number| u64::from(number) | u64::from(Operation::new(number).is_some()) << 16);
    room.write(&[u64::from(OPERATIONS - 1) | u64::from(count) << 8, 0].into_iter().chain(each).collect::<Vec<_>>()[..])
}

pub(in crate::syscall) fn io_uring_register(
    task: &mut Task,
    fd: Fd,
    command: u32,
    argument: Address,
    count: u32,
) -> Result<usize> {
    let (open, is) = (task.files.get(fd)?, |wanted: op| command == wanted as u32);
    let emptied = |was_empty: bool| if was_empty { Err(ENXIO) } else { Ok(()) };
    Engine::with(task, &open, |Engine { task, state, .. }| {
        let own = &mut state.resources;
        match () {
            () if is(op::IORING_REGISTER_PROBE) && count <= 256 => probe(argument, count),
            () if is(op::IORING_REGISTER_BUFFERS) => own.register_buffers(task, argument, count),
            () if is(op::IORING_UNREGISTER_BUFFERS) => {
                own.buffers.take().map(|(_, pin)| task.memory.unpin(pin)).ok_or(ENXIO)
            }
            () if is(op::IORING_REGISTER_FILES) => own.register_files(task, argument.non_null().ok_or(EFAULT)?, count),
            () if is(op::IORING_REGISTER_FILES2) && count == 32 => match argument.read::<[usize; 4]>()? {
                [sizes, 0, array, 0] if (sizes >> 32) as u32 == u32::from(array == 0) * SPARSE => {
                    own.register_files(task, Address(array), sizes as u32)
                }
                _ => Err(EINVAL.because("registered files have no tags")),
            },
            () if is(op::IORING_UNREGISTER_FILES) => emptied(core::mem::take(&mut own.files).is_empty()),
            () if is(op::IORING_REGISTER_FILES_UPDATE) => {
                let [first, array]: [usize; 2] = argument.read()?;
                return own.update_files(task, first.try_into().map_err(|_| EINVAL)?, Address(array), count);
            }
            () if is(op::IORING_REGISTER_FILE_ALLOC_RANGE) => {
                match argument.read::<[u32; 4]>()?.map(|it| it as usize) {
                    [first, length, 0, 0] if first + length <= own.files.len() => {
                        own.allocation = (first..first + length, first);
                        Ok(())
                    }
                    _ => Err(EINVAL),
                }
            }
            () if is(op::IORING_REGISTER_EVENTFD) && own.eventfd.is_some() => Err(EBUSY),
            () if is(op::IORING_REGISTER_EVENTFD) && count == 1 => {
                let file = Some(task.files.get(Fd(argument.read()?))?).filter(aio::is_eventfd);
                file.map(|file| own.eventfd = Some(file)).ok_or(EINVAL)
            }
            () if is(op::IORING_UNREGISTER_EVENTFD) => emptied(own.eventfd.take().is_none()),
            () if is(op::IORING_REGISTER_PBUF_RING) && count == 1 => own.register_group(argument, true),
            () if is(op::IORING_UNREGISTER_PBUF_RING) && count == 1 => own.register_group(argument, false),
            () => Err(EINVAL.because("Sinter's rings cannot register that")),
        }
        .map(|()| 0)
    })?
}
