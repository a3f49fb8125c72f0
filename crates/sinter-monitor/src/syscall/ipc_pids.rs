//! The pids in the records of System V objects. The kernel notes the space that made a call, and this the guest.

use alloc::collections::BTreeMap;

use sinter_machine::{Lock, worker};

use crate::abi::{Address, Pid, Result};
use crate::process::Task;

/// The low bits of an id, which are its place in the kernel's table. So a removed object's entries are used again.
const INDEX_MASK: i32 = 0x7fff;

/// A field that holds a pid.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Field {
    Creator,
    Attacher,
    Sender,
    Receiver,
    /// The last to change the semaphore with this number.
    Changer(i32),
}

#[derive(Clone, Copy)]
struct Entry {
    id: i32,
    space: Pid,
    guest: Pid,
}

static ENTRIES: Lock<BTreeMap<(i32, Field), Entry>> = Lock::new(BTreeMap::new());

/// Notes that the task's call has set a field. An object has only one creator.
pub(super) fn note(task: &Task, id: i32, field: Field) {
    let new = Entry { id, space: worker::current().pid(), guest: task.caller.pid };
    let mut entries = ENTRIES.lock();
    let entry = entries.entry((id & INDEX_MASK, field)).or_insert(new);
    if field != Field::Creator || entry.id != id {
        *entry = new;
    }
}

/// What a guest is to see in a field in which the kernel has `hosts`.
pub(super) fn shown(id: i32, field: Field, hosts: Pid) -> Pid {
    let entry = ENTRIES.lock().get(&(id & INDEX_MASK, field)).copied();
    entry.filter(|entry| (entry.id, entry.space) == (id, hosts)).map_or(hosts, |entry| entry.guest)
}

/// The same for two fields of a record that the guest has been given.
pub(super) fn amend(id: i32, fields: [Field; 2], at: Address) -> Result<()> {
    let hosts: [Pid; 2] = at.read()?;
    at.write(&[0, 1].map(|index| shown(id, fields[index], hosts[index])))
}
