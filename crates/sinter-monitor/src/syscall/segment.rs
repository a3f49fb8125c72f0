//! shmget(2) and its kin. The segments are the host's.

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE, RLIMIT_AS};
use sinter_machine::sys::segment as host;
use zerocopy::IntoBytes;

use crate::abi::errno::EINVAL;
use crate::abi::{Address, Result};
use crate::fs::as_caller;
use crate::memory::{Place, page_down};
use crate::process::Task;

const READ_ONLY: u32 = 0o10000;
const ROUND: u32 = 0o20000;
const REMAP: u32 = 0o40000;
const EXECUTABLE: u32 = 0o100000;

pub(super) fn shmget(task: &mut Task, key: i32, size: usize, flags: u32) -> Result<usize> {
    as_caller(&task.caller, None, || host::get(key, size, flags))
}

pub(super) fn shmctl(task: &mut Task, id: i32, command: u32, buffer: Address) -> Result<usize> {
    const IPC_SET: u32 = 1;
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
    let result = as_caller(&task.caller, None, || host::control(id, command, &mut record))?;
    buffer.write(&record.as_bytes()[..written_bytes]).map(|()| result)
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
    let limit = task.caller.limits.soft(RLIMIT_AS);
    task.memory.attach((id, flags), place, protection, limit, |call| as_caller(&task.caller, None, call))
}

pub(super) fn shmdt(task: &mut Task, Address(address): Address) -> Result<()> {
    task.memory.detach(address)
}
