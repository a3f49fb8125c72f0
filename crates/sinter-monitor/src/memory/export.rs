//! Taking a guest's memory to another monitor. A fork copies the pages, and the record is sent after them.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};
use sinter_machine::keys::Key;

use super::map::Map;
use super::{Layout, Memory, NEXT_ID, Object};
use crate::abi::Result;
use crate::abi::errno::EINVAL;

/// Another monitor may have mapped the anonymous shared mappings whose ids are below this.
static EXPORTED_BELOW: AtomicU64 = AtomicU64::new(0);

/// What a monitor must know of a guest's pages.
#[derive(Serialize, Deserialize)]
pub struct Record {
    key: usize,
    /// Its addresses outside its quarter.
    outlying: Vec<Range<usize>>,
    /// Boxed, since each level of decoding copies its value on a small stack.
    map: Box<Map>,
    next_id: u64,
    /// Whether strict isolation has kept its code from being executable.
    is_withdrawn: bool,
}

impl Object {
    /// Whether a process that this monitor does not serve may have it mapped.
    #[inline]
    pub fn is_exported(self) -> bool {
        match self {
            Self::Anonymous(id) => id < EXPORTED_BELOW.load(SeqCst),
            Self::File { .. } | Self::Segment(_) => true,
        }
    }
}

fn note_exported(map: &Map) {
    for (_, region) in map.regions.iter() {
        if let Some((Object::Anonymous(id), _)) = region.shared {
            EXPORTED_BELOW.fetch_max(id + 1, SeqCst);
        }
    }
}

impl Memory {
    /// Notes that a process which this monitor does not serve comes to have the guest's shared mappings.
    pub fn note_exported(&self) {
        note_exported(&self.map.lock());
    }

    /// Calls `fork` with every other guest marked to be left out. Returns its result, and the record of the copy.
    pub fn export<T>(&self, fork: impl FnOnce() -> Result<T>) -> Result<(T, Record)> {
        let _turn = self.layout.turn.lock();
        self.withdraw_all()?;
        let (forked, outlying) = self.layout.fork_keeping(self.key, fork)?;
        let map = Box::new(self.map.lock().clone());
        note_exported(&map);
        let (next_id, is_withdrawn) = (NEXT_ID.load(SeqCst), sinter_machine::strict::is_enabled());
        Ok((forked, Record { key: self.key.index(), outlying, map, next_id, is_withdrawn }))
    }

    /// The memory that has come with this monitor's fork. `layout` must be the caller's, and have no guest yet.
    pub fn import(layout: &Arc<Layout>, record: Record) -> Result<Arc<Self>> {
        let Record { key, outlying, map, next_id, is_withdrawn } = record;
        NEXT_ID.fetch_max(next_id, SeqCst);
        note_exported(&map);
        let memory = layout.admit_alone(Key::for_guest(key).ok_or(EINVAL)?, &outlying)?;
        *memory.map.lock() = *map;
        if is_withdrawn {
            memory.make_executable()?;
        }
        memory.key.prepare().map(|()| memory)
    }
}
