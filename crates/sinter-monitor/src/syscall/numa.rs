//! numa(7). A range's policy is the host's. A thread has none of its own, for threads share host threads.

use sinter_machine::sys::memory::{self as host, Nodes};
use zerocopy::IntoBytes;

use super::memory::pages;
use super::on_linux;
use crate::abi::errno::{EFAULT, EINVAL, ENOMEM};
use crate::abi::{Address, Result};
use crate::process::Task;

const DEFAULT_MODE: u32 = 0;
const ASKS_ABOUT_ADDRESS: usize = 2;

/// How many bytes of a node mask a guest means. As in Linux, its count is one too high.
fn mask_bytes(count: usize) -> usize {
    (count.saturating_sub(1).div_ceil(64) * 8).min(size_of::<Nodes>())
}

pub(super) fn mbind(
    task: &mut Task,
    address: Address,
    length: usize,
    mode: u32,
    mask: Address,
    count: usize,
    flags: u32,
) -> Result<()> {
    let mut nodes = Nodes::default();
    if let Some(mask) = mask.non_null() {
        mask.read_into(&mut nodes.as_mut_bytes()[..mask_bytes(count)])?;
    }
    let bound = task.memory.each_run(pages(address, length, EINVAL)?, |run| host::bind(run, mode, &nodes, flags));
    bound.map_err(|errno| if errno == ENOMEM { EFAULT } else { errno })
}

pub(super) fn get_mempolicy(
    task: &mut Task,
    mode: Address,
    mask: Address,
    count: usize,
    address: Address,
    flags: usize,
) -> Result<()> {
    if flags & ASKS_ABOUT_ADDRESS != 0 {
        task.memory.region_at(address.0).ok_or(EFAULT)?;
    }
    let (own_mode, nodes) = host::policy(address.0, flags)?;
    mode.write_optional(&own_mode)?;
    mask.write_optional(&nodes.as_bytes()[..mask_bytes(count)])
}

pub(super) fn set_mempolicy(task: &mut Task, mode: u32) -> Result<()> {
    const PREFERRED_MANY_MODE: u32 = 5;
    match mode {
        DEFAULT_MODE => Ok(()),
        // libnuma tries this mode in every program that loads it, and Linux before 5.15 refuses it too.
        PREFERRED_MANY_MODE => Err(EINVAL.because("there is no such NUMA policy")),
        _ => Err(on_linux(task, "a NUMA policy for a thread", EINVAL)),
    }
}
