//! A program's ceiling on CPU time. Once its processes are in several domains, their monitors charge one shared page.

use alloc::sync::Arc;
use core::num::NonZeroU32;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::shared::SharedFile;
use sinter_machine::sys::file;
use sinter_machine::{HostFd, Lock};
use sinter_sched::CommonClock;

use crate::abi::{PAGE_SIZE, Result};

#[derive(Default)]
struct Page(Lock<Option<SharedFile>>);

impl CommonClock for Page {
    fn update(&self, change: &dyn Fn(u64) -> u64) -> Option<u64> {
        let mut file = self.0.lock();
        let view = file.as_mut()?.view().ok()?;
        let time = &view.page()[0];
        // A peer that keeps writing could make every exchange fail, and is then left with its own time.
        (0..8).find_map(|_| {
            let old = time.load(Relaxed);
            let new = change(old);
            time.compare_exchange(old, new, Relaxed, Relaxed).is_ok().then_some(new)
        })
    }
}

/// A share of one CPU for a program and all that it starts.
pub struct Quota {
    percent: NonZeroU32,
    pub(super) core: Arc<sinter_sched::Quota>,
    page: Arc<Page>,
}

impl Quota {
    /// For so many hundredths of one CPU.
    pub fn new(percent: NonZeroU32) -> Self {
        let page = Arc::<Page>::default();
        Self { percent, core: Arc::new(sinter_sched::Quota::new(percent, Some(page.clone()))), page }
    }

    /// Its size, in hundredths of one CPU.
    pub fn percent(&self) -> NonZeroU32 {
        self.percent
    }

    /// The file with which another monitor can [join](Self::join).
    pub fn share(&self) -> Result<HostFd> {
        let mut page = self.page.0.lock();
        let shared = page.take().map_or_else(|| SharedFile::create(PAGE_SIZE), Ok)?;
        file::duplicate(page.insert(shared).descriptor())
    }

    /// Makes it one with the quota that has shared `file`.
    pub fn join(&self, file: HostFd) -> Result<()> {
        SharedFile::adopt(file, PAGE_SIZE).map(|shared| *self.page.0.lock() = Some(shared))
    }
}
