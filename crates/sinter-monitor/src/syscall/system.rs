//! What the machine is, and random bytes.

use linux_raw_sys::general::CAP_SYS_ADMIN;
use sinter_machine::sys::{namespace, process as host};

use crate::abi::errno::{EINVAL, EPERM};
use crate::abi::{Address, MAX_TRANSFER_BYTES, Result};
use crate::fs::as_caller;
use crate::process::Task;
use crate::sched;

pub(super) fn uname(task: &mut Task, names: Address) -> Result<()> {
    // Only a container's names can differ from those that any worker sees.
    let is_contained = task.process.container().is_some();
    names.write(&if is_contained { as_caller(&task.caller, None, host::names) } else { host::names() }?)
}

fn set_name(task: &Task, name: Address, length: i32, set: fn(&[u8]) -> Result<()>) -> Result<()> {
    const MOST_BYTES: usize = 64;
    if !task.caller.credentials.has(CAP_SYS_ADMIN) {
        return Err(EPERM);
    }
    let name = name.read_bytes(usize::try_from(length).ok().filter(|length| *length <= MOST_BYTES).ok_or(EINVAL)?)?;
    as_caller(&task.caller, None, || set(&name))
}

pub(super) fn sethostname(task: &mut Task, name: Address, length: i32) -> Result<()> {
    set_name(task, name, length, namespace::set_host_name)
}

pub(super) fn setdomainname(task: &mut Task, name: Address, length: i32) -> Result<()> {
    set_name(task, name, length, namespace::set_domain_name)
}

pub(super) fn sysinfo(_: &mut Task, info: Address) -> Result<()> {
    info.write(&host::system_info()?)
}

pub(super) fn getrandom(task: &mut Task, buffer: Address, length: usize, flags: u32) -> Result<usize> {
    let (mut room, length, mut done) = ([0; 2048], length.min(MAX_TRANSFER_BYTES), 0);
    loop {
        let piece = &mut room[..(length - done).min(2048)];
        let copied = sched::host_call(|| host::random(piece, flags))
            .and_then(|count| buffer.plus(done).write(&piece[..count]).map(|()| count));
        match copied {
            Ok(count) => done += count,
            Err(errno) if done == 0 => return Err(errno),
            Err(_) => return Ok(done),
        }
        if done == length || crate::wait::is_signalled(&task.caller.thread) {
            return Ok(done);
        }
        sched::checkpoint(&task.caller.thread);
    }
}
