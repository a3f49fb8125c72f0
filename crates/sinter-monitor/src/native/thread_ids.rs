//! Finding the copies that a process keeps of its threads' ids.
//!
//! Those ids exist only in the pod, so on Linux every thread but the first gets a new one. A word that merely equals an id
//! may be any data, and stays as it is. One is renumbered only where its surroundings show what it is:
//!
//! | Copy | Known by |
//! | --- | --- |
//! | A C library's record of a thread | Its place after the FS base, or the address that `set_tid_address` has |
//! | The owner of a robust lock | The thread's robust list |
//! | The owner of a mutex or a read-write lock of glibc's or musl's | The lock's other fields |
//! | `procid` in an `m` of Go's runtime | The `m`'s `g0`, which points back at it |
//! | What a thread is just storing in a lock | Its registers, and the top of its stack |
//!
//! The ids are large and not round, so the last are seldom anything else. No id of the pod's is ever one of Linux's, so a call
//! with a copy that is missed fails with `ESRCH`.

use alloc::collections::{BTreeMap, BTreeSet};

use linux_raw_sys::general::{FUTEX_TID_MASK, PROT_WRITE, ROBUST_LIST_LIMIT};

use super::restorer::Restorer;
use crate::abi::{Address, Pid};
use crate::memory::Memory;
use crate::process::domain::Frozen;
use crate::signal::frame::Return;

const WORD: usize = size_of::<u32>();
/// How far after the FS base glibc and musl have the id.
const CONTROL_BLOCK_BYTES: usize = 1024;
const RED_ZONE_BYTES: usize = 128;
/// How much of a stack the functions that take a lock use.
const TOP_OF_STACK_BYTES: usize = 384;

/// The ids that will change, and the words that hold them.
pub(super) struct ThreadIds {
    changing: BTreeSet<Pid>,
    copies: BTreeMap<usize, Pid>,
}

fn id_in(word: u32) -> Pid {
    (word & FUTEX_TID_MASK) as Pid
}

fn pointer_at(address: usize) -> Option<usize> {
    Address(address).read().ok()
}

/// The words of a structure that is aligned for pointers, given the address of one of them and its index.
fn fields<const N: usize>(address: usize, index: usize) -> Option<[u32; N]> {
    let start = address.checked_sub(index * WORD).filter(|start| start.is_multiple_of(8))?;
    Address(start).read().ok()
}

/// Whether `address` is the word with this index in a `pthread_mutex_t` of glibc's that `tid` holds, or is just taking.
fn is_glibc_mutex(address: usize, index: usize, tid: Pid) -> bool {
    const ROBUST_OR_INHERITING: u32 = 16 | 32;
    const BELOW_CEILING: u32 = (1 << 19) - 1;
    fields(address, index).is_some_and(|[lock, count, owner, users, kind, _, list @ ..]: [u32; 10]| {
        let is_held = match kind & ROBUST_OR_INHERITING {
            0 => matches!(lock & BELOW_CEILING, 1 | 2) && owner == tid as u32 && list == [0; 4],
            _ => id_in(lock) == tid && [0, tid as u32, i32::MAX as u32].contains(&owner),
        };
        is_held && kind < 1 << 10 && count < 1 << 16 && users < 1 << 16
    })
}

/// Whether it is the writer in a `pthread_rwlock_t` of glibc's.
fn is_glibc_writer(address: usize) -> bool {
    const WRITE_LOCKED: u32 = 3;
    fields(address, 6).is_some_and(|[readers, writers, phase, turn, pad3, pad4, _, shared]: [u32; 8]| {
        let are_counts = readers < 1 << 20 && writers < 1 << 16;
        readers & WRITE_LOCKED == WRITE_LOCKED && are_counts && (phase | turn) < 4 && pad3 | pad4 == 0 && shared < 2
    })
}

/// Whether it is the owner in a `pthread_mutex_t` of musl's. One that has an owner is on that thread's list.
fn is_musl_mutex(address: usize) -> bool {
    let (previous, next) = (address + 20, address + 28);
    fields(address, 1).is_some_and(|[kind]| kind < 1 << 8) && pointer_at(previous).and_then(pointer_at) == Some(next)
}

/// Whether it is `procid` in an `m` of Go's, which lies after a `gobuf` of six or seven words.
fn is_go_thread(address: usize) -> bool {
    const M_IN_G: usize = 48;
    let is_m = |m| pointer_at(m).and_then(|g0| pointer_at(g0.wrapping_add(M_IN_G))) == Some(m);
    [64, 72].into_iter().filter_map(|offset| address.checked_sub(offset)).any(is_m)
}

impl ThreadIds {
    pub(super) fn new(pid: Pid, threads: &[Frozen]) -> Self {
        let changing = threads.iter().map(|thread| thread.tid).filter(|&tid| tid != pid).collect();
        Self { changing, copies: BTreeMap::new() }
    }

    /// Looks through the bytes of a private page that the process has written.
    pub(super) fn search_page(&mut self, address: usize, bytes: &[u8]) {
        let Some((&lowest, &highest)) = self.changing.first().zip(self.changing.last()) else { return };
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            let tid = id_in(u32::from_ne_bytes(*word));
            if lowest <= tid && tid <= highest && self.changing.contains(&tid) {
                self.consider(address + index * WORD, tid);
            }
        }
    }

    fn consider(&mut self, address: usize, tid: Pid) {
        let is_lock = [0, 2].into_iter().any(|index| is_glibc_mutex(address, index, tid))
            || is_glibc_writer(address)
            || is_musl_mutex(address);
        if (is_lock || is_go_thread(address)) && Address(address).read().map(id_in) == Ok(tid) {
            self.copies.insert(address, tid);
        }
    }

    /// Looks at what belongs to one thread, which goes on with `frame`.
    pub(super) fn search_thread(&mut self, restorer: &Restorer, memory: &Memory, thread: &Frozen, frame: &Return) {
        let (tid, registers) = (thread.tid, frame.registers());
        let places = (restorer.frame_of(tid) + Return::REGISTERS_AT..).step_by(size_of::<u64>());
        let as_id = |value: u64| u32::try_from(value).ok().map(id_in).filter(|id| self.changing.contains(id));
        self.copies.extend(places.zip(registers.to_words()).filter_map(|(place, value)| Some((place, as_id(value)?))));
        if !self.changing.contains(&tid) {
            return;
        }
        let is_writable =
            |address: &usize| memory.region_at(*address).is_some_and(|(_, region)| region.protection & PROT_WRITE != 0);
        let words = |start: usize, bytes| (start & !3..start.saturating_add(bytes)).step_by(WORD);
        let stack = words((registers.rsp as usize).wrapping_sub(RED_ZONE_BYTES), RED_ZONE_BYTES + TOP_OF_STACK_BYTES);
        let own = words(thread.fs_base, CONTROL_BLOCK_BYTES).chain([thread.clear_tid.0]).chain(stack);
        let own = own.filter(|&address| Address(address).read() == Ok(tid));
        self.copies.extend(own.filter(is_writable).map(|address| (address, tid)));
        // These may lie in shared memory, which is not searched.
        for lock in robust_locks(thread.robust_list).filter(is_writable) {
            if Address(lock).read().map(id_in) == Ok(tid) {
                self.copies.insert(lock, tid);
                self.consider(lock + 2 * WORD, tid);
            }
        }
    }

    /// Adds the steps, which must follow the start of the threads.
    pub(super) fn renumber(self, restorer: &mut Restorer) {
        self.copies.into_iter().for_each(|(address, tid)| restorer.renumber(address, tid));
    }
}

/// The futex words on a robust list.
fn robust_locks(head: usize) -> impl Iterator<Item = usize> {
    const INHERITS: usize = 1;
    let [first, offset, pending]: [usize; 3] = Address(head).read().unwrap_or_default();
    let links = core::iter::successors(Some(first), |link| pointer_at(link & !INHERITS));
    let links = links.take_while(move |link| link & !INHERITS != head).take(ROBUST_LIST_LIMIT as usize);
    links.chain([pending]).filter(|&link| link != 0).map(move |link| (link & !INHERITS).wrapping_add(offset))
}
