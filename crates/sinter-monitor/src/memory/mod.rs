//! Guests' address maps, and how several share one space.
//!
//! The monitor chooses every address. Each guest of a space has a key and a quarter of its own, where its mappings go
//! unless it asks for other addresses. The kernel keeps the pages; the monitor keeps who owns which addresses.
//!
//! Lock order: a layout's turn (which may be held across waits), a guest's map, the layout's claims.

mod change;
mod data;
mod defaults;
mod export;
mod footprint;
mod layout;
mod location;
mod locking;
mod map;
mod mapping;
mod patch;
mod pins;
mod remap;
mod segment;
mod size;
mod stack;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

pub use data::Growth;
pub use export::Record;
pub use footprint::{Count, Footprint, Resident, Totals, Urgency};
pub use layout::{Conflict, Layout};
pub use locking::check_may_lock;
pub use map::{Label, Object, Region, Sizes, set_mapping_limit};
pub use mapping::{Place, Request};
pub use patch::{CodeFile, FileName, TrapHistory};
pub use pins::Pin;
use sinter_machine::Lock;
use sinter_machine::keys::Key;

use self::location::Location;
use self::map::Map;
use crate::abi::errno::{EFAULT, ENOMEM};
use crate::abi::{Address, PAGE_SIZE, Result};

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

fn fresh_id() -> u64 {
    NEXT_ID.fetch_add(1, Relaxed)
}

/// Rounds a length up to whole pages.
pub fn page_up(length: usize) -> Result<usize> {
    length.checked_next_multiple_of(PAGE_SIZE).ok_or(ENOMEM)
}

/// Rounds an address down to its page.
pub fn page_down(address: usize) -> usize {
    address & !(PAGE_SIZE - 1)
}

/// The memory of one guest. Methods that change it must be called in its space.
pub struct Memory {
    id: u64,
    key: Key,
    layout: Location,
    map: Lock<Map>,
}

impl Memory {
    /// A memory with nothing in it and no addresses to put anything.
    pub fn empty() -> Self {
        Self { id: 0, key: Key::NONE, layout: Location::new(Arc::default(), false), map: Lock::default() }
    }

    /// Whether it is one that a space has admitted, and not [the empty one](Memory::empty).
    pub fn is_admitted(&self) -> bool {
        self.key != Key::NONE
    }

    /// A number that no other memory of the pod has had.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its protection key.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The addresses that are kept for it.
    pub fn quarter(&self) -> Range<usize> {
        layout::quarter(self.key)
    }

    /// What is mapped, in ascending order.
    pub fn regions(&self) -> Vec<(Range<usize>, Region)> {
        self.map.lock().regions.iter().map(|(range, region)| (range.clone(), *region)).collect()
    }

    /// At most how much of the monitor's memory a copy of the record takes.
    pub fn record_bytes(&self) -> usize {
        4 * size_of::<(Range<usize>, Region)>() * self.map.lock().regions.len()
    }

    /// What is mapped at an address.
    pub fn region_at(&self, address: usize) -> Option<(Range<usize>, Region)> {
        self.map.lock().regions.get_key_value(&address).map(|(range, region)| (range.clone(), *region))
    }

    /// Whether a shared mapping lies in `range`.
    pub fn has_shared_pages(&self, range: &Range<usize>) -> bool {
        self.map.lock().regions.overlapping(range).any(|(_, region)| region.shared.is_some())
    }

    /// The object and offset at an address of a shared mapping, or `None` for a private one.
    pub fn shared_object(&self, Address(address): Address) -> Result<Option<(Object, u64)>> {
        let (_, region) = self.region_at(address).ok_or(EFAULT)?;
        Ok(region.shared.map(|(object, bias)| (object, bias.wrapping_add(address as u64))))
    }

    /// How much it has mapped.
    pub fn sizes(&self) -> Sizes {
        self.map.lock().sizes()
    }

    /// The start and the end of the heap that `brk` moves.
    pub fn heap(&self) -> Range<usize> {
        self.map.lock().heap.clone()
    }
}
