//! The processes that live in a space, and what the host's OOM killer is told about them.
//!
//! The killer sees only spaces, and ends all the guests of one. So a space has the lowest `oom_score_adj` of its
//! processes: none of them dies sooner than it has asked to.

use alloc::string::ToString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use linux_raw_sys::general::O_WRONLY;
use sinter_machine::Once;
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::path::{self, How};

use super::Space;
use crate::abi::Result;
use crate::abi::errno::EINVAL;
use crate::wait::Mutex;
use crate::{fs, identity, sched};

/// Until this is set, every space has the pod's first adjustment. Afterwards a new one may have inherited any.
static HAS_ADJUSTED: AtomicBool = AtomicBool::new(false);

/// The `oom_score_adj` of a host process.
pub fn host_oom_adjustment(pid: i32) -> Result<i32> {
    let text = fs::read_of_process(pid, "oom_score_adj")?;
    str::from_utf8(&text).ok().and_then(|text| text.trim().parse().ok()).ok_or(EINVAL)
}

/// Changes that.
pub fn set_host_oom_adjustment(pid: i32, adjustment: i32) -> Result<()> {
    let (name, text) = (fs::of_process(pid, "oom_score_adj")?, adjustment.to_string());
    sched::host_call(|| {
        identity::assume_pod()?;
        let file = path::open((fs::host_proc()?, &name), How { flags: O_WRONLY.into(), ..How::default() })?;
        io::write(&file, text.as_bytes(), At::default()).map(drop)
    })
}

/// The `oom_score_adj` that the pod was started with. It is first asked for before any space is adjusted.
pub fn pod_oom_adjustment() -> i32 {
    static FIRST: Once<i32> = Once::new();
    FIRST.get().copied().unwrap_or_else(|| {
        // Without `/proc` nobody can read or write an adjustment, so any value serves.
        let value = host_oom_adjustment(super::home().pid()).unwrap_or(0);
        *FIRST.get_or_init(|| value)
    })
}

#[derive(Default)]
pub(super) struct Tenants {
    count: AtomicUsize,
    adjustments: Mutex<Adjustments>,
}

#[derive(Default)]
struct Adjustments {
    /// Each tenancy's id, and what it asks for.
    wanted: Vec<(u64, i32)>,
    /// What was last written, and to which host process.
    written: Option<(i32, i32)>,
}

impl Tenants {
    pub(super) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }
}

/// One process's stay in a space. Only a thread may drop it.
pub struct Tenancy {
    space: Arc<Space>,
    id: u64,
}

impl Tenancy {
    /// Counts a process among those of `space`.
    pub fn new(space: Arc<Space>, oom_adjustment: i32) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        space.tenants.count.fetch_add(1, Relaxed);
        let tenancy = Self { space, id: LAST_ID.fetch_add(1, Relaxed) };
        // The host refuses only a value below all that the pod may have, and then the space keeps the nearest.
        let _ = tenancy.adjust(Some(oom_adjustment));
        tenancy
    }

    /// The space.
    pub fn space(&self) -> &Arc<Space> {
        &self.space
    }

    /// Changes or withdraws the `oom_score_adj` that the process asks for.
    pub fn adjust(&self, wanted: Option<i32>) -> Result<()> {
        let (pid, mut adjustments) = (self.space.pid(), self.space.tenants.adjustments.lock());
        adjustments.wanted.retain(|(id, _)| *id != self.id);
        adjustments.wanted.extend(wanted.map(|value| (self.id, value)));
        let Some(lowest) = adjustments.wanted.iter().map(|(_, value)| *value).min() else { return Ok(()) };
        if adjustments.written == Some((pid, lowest)) || (lowest == pod_oom_adjustment() && !HAS_ADJUSTED.load(SeqCst))
        {
            return Ok(());
        }
        HAS_ADJUSTED.store(true, SeqCst);
        set_host_oom_adjustment(pid, lowest)?;
        adjustments.written = Some((pid, lowest));
        Ok(())
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.space.tenants.count.fetch_sub(1, Relaxed);
        // This can only raise the space's value, which fails only if the space has gone.
        let _ = self.adjust(None);
    }
}
