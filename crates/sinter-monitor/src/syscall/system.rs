//! What the machine is, and random bytes.

use sinter_machine::sys::process as host;

use crate::abi::{Address, MAX_TRANSFER_BYTES, Result};
use crate::process::Task;
use crate::sched;

pub(super) fn uname(_: &mut Task, names: Address) -> Result<()> {
    names.write(&host::names()?)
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
        if done == length || task.caller.thread.is_interrupted() {
            return Ok(done);
        }
        sched::checkpoint(&task.caller.thread);
    }
}
