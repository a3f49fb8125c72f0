//! The CPUs that a thread may run on. A worker takes on the mask of the thread that it runs.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::errno::{EINVAL, ENOMEM};
use sinter_machine::sys::process as host;
use sinter_machine::{Lock, Result};

use super::lane::Lane;
use super::thread::Thread;

const MAX_MASKS: usize = 4096;
/// What a lane records while its worker's mask is not known.
pub(super) const UNKNOWN: usize = usize::MAX;

/// A bit for each CPU.
pub type CpuMask = [u8; 128];

/// Every mask that has been asked for, after the pod's own. Empty until a thread asks for one.
static MASKS: Lock<Vec<CpuMask>> = Lock::new(Vec::new());

/// A thread's mask, and how many of its bytes the kernel uses.
pub fn affinity(thread: &Thread) -> Result<(CpuMask, usize)> {
    let (own, used) = host::affinity()?;
    Ok((MASKS.lock().get(thread.standing.mask.load(Relaxed)).copied().unwrap_or(own), used))
}

/// Keeps a thread to those of the pod's CPUs that are in `wanted`.
pub fn set_affinity(thread: &Thread, wanted: CpuMask) -> Result<()> {
    let (own, _) = host::affinity()?;
    let mut masks = MASKS.lock();
    if masks.is_empty() {
        masks.push(own);
    }
    let mask: CpuMask = core::array::from_fn(|byte| wanted[byte] & masks[0][byte]);
    let index = match masks.iter().position(|known| *known == mask) {
        Some(index) => index,
        None if mask == [0; 128] => return Err(EINVAL.because("the mask has none of the pod's CPUs")),
        None if masks.len() == MAX_MASKS => return Err(ENOMEM.because("the pod uses 4096 different CPU masks")),
        None => {
            masks.push(mask);
            masks.len() - 1
        }
    };
    drop(masks);
    thread.standing.set_mask(index);
    thread.reconsider();
    Ok(())
}

/// Gives the lane's worker, which is the caller, the mask of a thread.
#[inline]
pub(super) fn adopt(lane: &Lane, thread: &Thread) {
    let index = thread.standing.mask.load(Relaxed);
    if lane.mask.load(Relaxed) != index {
        let mask = MASKS.lock().get(index).copied();
        if let Some(mask) = mask {
            // This fails only if the pod has lost all those CPUs. The kernel then picks others, as it would for a task.
            let _ = host::set_affinity(&mask);
        }
        lane.mask.store(index, Relaxed);
    }
}
