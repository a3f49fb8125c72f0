//! sched(7).

use sinter_machine::sys::process as host;

use crate::abi::errno::EINVAL;
use crate::abi::{Address, Pid, Result};
use crate::process::Task;
use crate::sched;

pub(super) fn sched_yield(task: &mut Task) -> Result<()> {
    sched::yield_now(&task.caller.thread);
    Ok(())
}

pub(super) fn sched_getaffinity(task: &mut Task, tid: Pid, size: usize, mask: Address) -> Result<usize> {
    let (cpus, used) = host::affinity()?;
    if size < used || !size.is_multiple_of(size_of::<u64>()) {
        return Err(EINVAL.because("the mask is too small"));
    }
    if tid != 0 {
        task.process.realm.process(tid)?;
    }
    mask.write(&cpus[..used]).map(|()| used)
}

pub(super) fn getcpu(_: &mut Task, cpu: Address, node: Address) -> Result<()> {
    let [own_cpu, own_node] = host::cpu_and_node()?;
    cpu.write_optional(&own_cpu)?;
    node.write_optional(&own_node)
}
