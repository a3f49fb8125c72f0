//! The memory that a ring shares with the guest. It is a file in memory, which the monitor reaches through the guest's
//! own mapping. The guest can write all of it, so the sizes and the monitor's ends of the queues are kept apart.

use linux_raw_sys::general::{F_SEAL_GROW, F_SEAL_SEAL, F_SEAL_SHRINK, MFD_ALLOW_SEALING};
use linux_raw_sys::io_uring::*;
use serde::{Deserialize, Serialize};
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::io::{self, At};
use sinter_machine::{HostFd, guest};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::request::Entry;
use crate::abi::errno::{EFAULT, EINVAL};
use crate::abi::{Address, Events, Result};
use crate::fs;
use crate::memory::{Memory, Object, Region};
use crate::sched::host_call;

const MOST_ENTRIES: u32 = 32768;
/// Where the words of the two queues' headers are, by their indices.
const SUBMIT_HEAD: usize = 0;
const SUBMIT_TAIL: usize = 1;
const SUBMIT_FLAGS: usize = 4;
const DROPPED: usize = 5;
const COMPLETE_HEAD: usize = 16;
const COMPLETE_TAIL: usize = 17;
const COMPLETE_FLAGS: usize = 21;
const HEADER_WORDS: usize = 32;
const HEADER_BYTES: usize = HEADER_WORDS * 4;

/// `struct io_uring_params`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Parameters {
    pub(super) submission_entries: u32,
    pub(super) completion_entries: u32,
    pub(super) flags: u32,
    pub(super) poller: [u32; 2],
    pub(super) features: u32,
    pub(super) work_queue: u32,
    pub(super) reserved: [u32; 3],
    pub(super) submission_offsets: [u32; 10],
    pub(super) completion_offsets: [u32; 10],
}

/// `struct io_uring_cqe`.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Completion {
    pub(super) data: u64,
    pub(super) result: i32,
    pub(super) flags: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Shape {
    submission_entries: u32,
    pub(super) completion_entries: u32,
    /// Where the array of indices into the entries is, unless they are taken in order.
    array: Option<usize>,
    /// The flags that the submission queue always has.
    flags: u32,
}

pub(super) struct Queues {
    pub(super) file: HostFd,
    object: Object,
    pub(super) shape: Shape,
}

/// The monitor's ends of the queues, and where a guest was last found to have the queues and the entries mapped.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Cursors {
    submit_head: u32,
    complete_tail: u32,
    addresses: [usize; 2],
}

fn store(Address(address): Address, value: u32) -> Result<()> {
    // Another thread must see the word change at once, and after all that was written before.
    guest::compare_exchange_u32(address, guest::load_u32(address)?, value).map(drop)
}

impl Queues {
    /// Makes them, and fills in their sizes and offsets.
    pub(super) fn new(entries: u32, parameters: &mut Parameters) -> Result<Self> {
        let has = |flag| parameters.flags & flag != 0;
        let size = |asked: u32, most: u32| match asked {
            _ if asked == 0 || (asked > most && !has(IORING_SETUP_CLAMP)) => {
                Err(EINVAL.because("no queue has this size"))
            }
            _ => Ok(asked.min(most).next_power_of_two()),
        };
        let submit = size(entries, MOST_ENTRIES)?;
        let complete =
            size(if has(IORING_SETUP_CQSIZE) { parameters.completion_entries } else { 2 * submit }, 2 * MOST_ENTRIES)?;
        if complete < submit {
            return Err(EINVAL.because("the completion queue is the smaller"));
        }
        let array =
            (!has(IORING_SETUP_NO_SQARRAY)).then_some(HEADER_BYTES + complete as usize * size_of::<Completion>());
        let flags = if has(IORING_SETUP_SQPOLL) { IORING_SQ_NEED_WAKEUP } else { 0 };
        let mut header = [0; HEADER_WORDS];
        header[SUBMIT_HEAD..][..5].copy_from_slice(&[0, 0, submit - 1, submit, flags]);
        header[COMPLETE_HEAD..][..4].copy_from_slice(&[0, 0, complete - 1, complete]);
        let file = file::create_in_memory(c"[io_uring]", MFD_ALLOW_SEALING)?;
        host_call(|| {
            file::truncate(&file, i64::from(IORING_OFF_SQES) + i64::from(submit) * size_of::<Entry>() as i64)?;
            file::control(&file, Control::AddSeals, (F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL) as usize)?;
            io::write(&file, header.as_bytes(), At::default())
        })?;
        (parameters.submission_entries, parameters.completion_entries) = (submit, complete);
        parameters.submission_offsets = [0, 4, 8, 12, 16, 20, array.unwrap_or(0) as u32, 0, 0, 0];
        parameters.completion_offsets = [64, 68, 72, 76, 80, HEADER_BYTES as u32, 84, 0, 0, 0];
        Self::in_file(file, Shape { submission_entries: submit, completion_entries: complete, array, flags })
    }

    /// Those that `file` holds already.
    pub(super) fn in_file(file: HostFd, shape: Shape) -> Result<Self> {
        let object = fs::stat(&file).map(|stat| Object::File { device: stat.device, inode: stat.inode })?;
        Ok(Self { file, object, shape })
    }

    /// Anyone may ask, so this does without the guest's mapping.
    pub(super) fn readiness(&self) -> Events {
        let mut header = [0u32; HEADER_WORDS];
        let _ = io::read(&self.file, header.as_mut_bytes(), At { offset: Some(0), flags: 0 });
        let has_room = header[SUBMIT_TAIL].wrapping_sub(header[SUBMIT_HEAD]) != self.shape.submission_entries;
        let has_news =
            header[COMPLETE_HEAD] != header[COMPLETE_TAIL] || header[SUBMIT_FLAGS] & IORING_SQ_CQ_OVERFLOW != 0;
        let sets = [(has_room, Events::OUT | Events::WRNORM), (has_news, Events::IN | Events::RDNORM)];
        sets.into_iter().filter(|(holds, _)| *holds).map(|(_, events)| events).collect()
    }

    /// Where `memory` has `length` bytes of the file from `offset` on. It is most likely at `known`.
    fn find(&self, memory: &Memory, known: &mut usize, offset: u32, length: usize) -> Result<Address> {
        let start_in = |(range, region): (core::ops::Range<usize>, Region)| {
            let (_, bias) = region.shared.filter(|(object, _)| *object == self.object)?;
            let start = u64::from(offset).wrapping_sub(bias) as usize;
            (range.contains(&start) && range.end - start >= length).then_some(start)
        };
        let found =
            memory.region_at(*known).and_then(start_in).or_else(|| memory.regions().into_iter().find_map(start_in));
        *known = found.ok_or_else(|| EFAULT.because("the process has not mapped the ring"))?;
        Ok(Address(*known))
    }

    /// The queues as the running guest has them.
    pub(super) fn view(&self, memory: &Memory, cursors: &mut Cursors) -> Result<View<'_>> {
        let completions = HEADER_BYTES + self.shape.completion_entries as usize * size_of::<Completion>();
        let length = self.shape.array.map_or(completions, |array| array + self.shape.submission_entries as usize * 4);
        Ok(View { queues: self, base: self.find(memory, &mut cursors.addresses[0], 0, length)? })
    }

    /// Where the running guest has the entries.
    pub(super) fn entries(&self, memory: &Memory, cursors: &mut Cursors) -> Result<Address> {
        self.find(
            memory,
            &mut cursors.addresses[1],
            IORING_OFF_SQES,
            self.shape.submission_entries as usize * size_of::<Entry>(),
        )
    }
}

#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    queues: &'a Queues,
    base: Address,
}

impl View<'_> {
    fn word(self, index: usize) -> Address {
        self.base.plus(index * 4)
    }

    fn load(self, index: usize) -> Result<u32> {
        guest::load_u32(self.word(index).0)
    }

    /// How many entries wait to be submitted.
    pub(super) fn submitted(self, cursors: &Cursors) -> Result<u32> {
        Ok(self.load(SUBMIT_TAIL)?.wrapping_sub(cursors.submit_head).min(self.queues.shape.submission_entries))
    }

    /// Takes the next of those. `None` if its index is not an entry's.
    pub(super) fn take(self, cursors: &mut Cursors, entries: Address) -> Result<Option<Entry>> {
        let place = cursors.submit_head & (self.queues.shape.submission_entries - 1);
        let index =
            self.queues.shape.array.map_or(Ok(place), |array| self.base.plus(array + place as usize * 4).read())?;
        let entry = (index < self.queues.shape.submission_entries)
            .then(|| entries.plus(index as usize * size_of::<Entry>()).read());
        if entry.is_none() {
            store(self.word(DROPPED), self.load(DROPPED)?.wrapping_add(1))?;
        }
        cursors.submit_head = cursors.submit_head.wrapping_add(1);
        entry.transpose()
    }

    /// Gives the guest back the entries that have been taken.
    pub(super) fn release(self, cursors: &Cursors) -> Result<()> {
        store(self.word(SUBMIT_HEAD), cursors.submit_head)
    }

    /// How many completions the guest has yet to take.
    pub(super) fn completed(self, cursors: &Cursors) -> Result<u32> {
        Ok(cursors.complete_tail.wrapping_sub(self.load(COMPLETE_HEAD)?))
    }

    /// Adds as many completions as there is room for, and returns how many. The guest is told if some are left.
    pub(super) fn post(self, cursors: &mut Cursors, completions: &[Completion]) -> Result<usize> {
        let size = self.queues.shape.completion_entries;
        let count = completions.len().min(size.saturating_sub(self.completed(cursors)?) as usize);
        let place = (cursors.complete_tail & (size - 1)) as usize;
        let (first, wrapped) = completions[..count].split_at(count.min(size as usize - place));
        self.base.plus(HEADER_BYTES + place * size_of::<Completion>()).write(first)?;
        self.base.plus(HEADER_BYTES).write(wrapped)?;
        let flags = self.queues.shape.flags | if count < completions.len() { IORING_SQ_CQ_OVERFLOW } else { 0 };
        if self.load(SUBMIT_FLAGS)? != flags {
            store(self.word(SUBMIT_FLAGS), flags)?;
        }
        cursors.complete_tail = cursors.complete_tail.wrapping_add(count as u32);
        store(self.word(COMPLETE_TAIL), cursors.complete_tail).map(|()| count)
    }

    /// Whether the guest wants its eventfd signalled.
    pub(super) fn wants_signal(self) -> bool {
        self.load(COMPLETE_FLAGS).is_ok_and(|flags| flags & IORING_CQ_EVENTFD_DISABLED == 0)
    }
}
