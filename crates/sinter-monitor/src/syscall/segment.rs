//! shmget(2) and its kin. The segments are the host's.

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE, RLIMIT_AS, RLIMIT_MEMLOCK};
use sinter_machine::sys::segment as host;
use zerocopy::IntoBytes;

use super::ipc_pids::{self, Field};
use crate::abi::errno::{EBUSY, EINVAL, ENOMEM};
use crate::abi::{Address, Result};
use crate::fs::as_caller;
use crate::memory::{Object, Place, page_down};
use crate::process::Task;
use crate::space::Apart;

const READ_ONLY: u32 = 0o10000;
const ROUND: u32 = 0o20000;
const REMAP: u32 = 0o40000;
const EXECUTABLE: u32 = 0o100000;

pub(super) fn shmget(task: &mut Task, key: i32, size: usize, flags: u32) -> Result<usize> {
    as_caller(&task.caller, None, || host::get(key, size, flags))
        .inspect(|&id| ipc_pids::note(task, id as i32, Field::Creator))
}

pub(super) fn shmctl(task: &mut Task, id: i32, command: u32, buffer: Address) -> Result<usize> {
    const IPC_SET: u32 = 1;
    const SHM_LOCK: u32 = 11;
    /// Where `struct shmid64_ds` has its pids.
    const PIDS_AT: usize = 80;
    let mut record = host::Record::default();
    let written_bytes = match command {
        // IPC_STAT, SHM_STAT and SHM_STAT_ANY; IPC_INFO; SHM_INFO.
        2 | 13 | 15 => size_of::<host::Record>(),
        3 => 72,
        14 => 48,
        _ => 0,
    };
    if command == IPC_SET {
        record = buffer.read()?;
    }
    let mut control = || as_caller(&task.caller, None, || host::control(id, command, &mut record));
    let result = if command == SHM_LOCK {
        task.memory.with_host_limit(&task.caller, RLIMIT_MEMLOCK, control)
    } else {
        control()
    }?;
    buffer.write(&record.as_bytes()[..written_bytes])?;
    if written_bytes == size_of::<host::Record>() {
        // The commands other than IPC_STAT give the id.
        let id = if command == 2 { id } else { result as i32 };
        ipc_pids::amend(id, [Field::Creator, Field::Attacher], buffer.plus(PIDS_AT))?;
    }
    Ok(result)
}

pub(super) fn shmat(task: &mut Task, id: i32, Address(address): Address, flags: u32) -> Result<usize> {
    let place = match (if flags & ROUND == 0 { address } else { page_down(address) }, flags & REMAP != 0) {
        (0, false) => Place::Near(0),
        (0, true) => return Err(EINVAL),
        (address, false) => Place::Exactly(address),
        (address, true) => Place::Over(address),
    };
    let protection = PROT_READ
        | if flags & READ_ONLY == 0 { PROT_WRITE } else { 0 }
        | if flags & EXECUTABLE == 0 { 0 } else { PROT_EXEC };
    if flags & EXECUTABLE != 0 {
        task.leave_strict_for_call()?;
    }
    let limit = task.caller.limits.soft(RLIMIT_AS);
    let attach =
        || task.memory.attach((id, flags), place, protection, limit, |call| as_caller(&task.caller, None, call));
    match attach() {
        Err(EBUSY) => task.move_apart(Apart::Segment).and_then(|()| attach()).map_err(|errno| match errno {
            EBUSY => ENOMEM.because("it cannot leave its neighbours, who could read the segment"),
            other => other,
        }),
        outcome => outcome,
    }
    .inspect(|_| ipc_pids::note(task, id, Field::Attacher))
}

pub(super) fn shmdt(task: &mut Task, Address(address): Address) -> Result<()> {
    let attached = task.memory.region_at(address);
    task.before_release(attached.as_ref().map_or(0, |(range, _)| range.len()));
    task.memory.detach(address)?;
    if let Some((Object::Segment(id), _)) = attached.and_then(|(_, region)| region.shared) {
        ipc_pids::note(task, id, Field::Attacher);
    }
    Ok(())
}
