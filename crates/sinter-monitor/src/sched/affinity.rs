//! The CPUs that a thread may run on. A worker takes on the mask of the thread that it runs.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::errno::{EINVAL, ENOMEM};
use sinter_machine::sys::process as host;
use sinter_machine::{Lock, Result};

use super::{Thread, Worker};

const MAX_MASKS: usize = 4096;
/// What a worker records while its mask is not known.
pub(super) const UNKNOWN: usize = usize::MAX;

/// A bit for each CPU.
pub type CpuMask = [u8; 128];

/// Every mask that has been asked for, after the pod's own. Empty until a thread asks for one.
static MASKS: Lock<Vec<CpuMask>> = Lock::new(Vec::new());

/// A thread's mask, and how many of its bytes the kernel uses.
pub fn affinity(thread: &Thread) -> Result<(CpuMask, usize)> {
    let (own, used) = host::affinity()?;
    Ok((MASKS.lock().get(thread.mask.load(Relaxed)).copied().unwrap_or(own), used))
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
    thread.set_mask(index, &mask);
    thread.reconsider();
    Ok(())
}

impl Thread {
    /// Gives a new thread the CPUs of its creator.
    pub fn inherit_affinity(&self, creator: &Self) {
        let index = creator.mask.load(Relaxed);
        if index != 0 {
            self.set_mask(index, &MASKS.lock()[index]);
        }
    }

    fn set_mask(&self, index: usize, mask: &CpuMask) {
        self.mask.store(index, Relaxed);
        self.entity.set_cpus(mask.iter().map(|cpus| cpus.count_ones() as usize).sum());
    }
}

/// Gives the calling worker the mask of a thread.
#[inline(always)]
pub(super) fn adopt(worker: &Worker, thread: &Thread) {
    #[cold]
    fn change(worker: &Worker, index: usize) {
        let mask = MASKS.lock().get(index).copied();
        // This fails only if the pod has lost all those CPUs. The kernel then picks others, as it would for a task.
        let _ = mask.map(|mask| host::set_affinity(&mask));
        worker.driver.mask.store(index, Relaxed);
    }
    let index = thread.mask.load(Relaxed);
    if worker.driver.mask.load(Relaxed) != index {
        change(worker, index);
    }
}
