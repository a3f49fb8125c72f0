//! `RLIMIT_DATA`, which bounds the private writable mappings other than the first stack: getrlimit(2).

use core::ops::Range;

use linux_raw_sys::general::{PROT_WRITE, RLIMIT_AS, RLIMIT_DATA};

use super::map::Map;
use super::{Label, Memory, Region};
use crate::abi::Result;
use crate::abi::errno::ENOMEM;
use crate::identity::{Limits, UNLIMITED};

impl Region {
    /// Whether it counts as data.
    pub fn is_data(&self) -> bool {
        self.protection & PROT_WRITE != 0
            && self.shared.is_none()
            && !matches!(self.label, Label::Stack | Label::GrowsDown)
    }
}

/// A change that may give a guest more data.
pub enum Growth {
    /// A new mapping of data, of this many bytes.
    Fresh(usize),
    /// A new mapping of data, in place of whatever is in this range.
    Over(Range<usize>),
    /// The mapping at this address gains this many bytes.
    Extended(usize, usize),
    /// This range becomes writable.
    Writable(Range<usize>),
}

impl Growth {
    pub(super) fn bytes(&self, map: &Map) -> usize {
        match self {
            Self::Fresh(length) => *length,
            Self::Over(range) if range.is_empty() => 0,
            Self::Over(range) => range.len() - map.bytes_in(range),
            Self::Extended(address, added) => map.regions.get(address).filter(|it| it.is_data()).map_or(0, |_| *added),
            Self::Writable(range) => {
                let turns =
                    |region: &Region| !region.is_data() && Region { protection: PROT_WRITE, ..*region }.is_data();
                map.pieces(range).iter().filter(|(_, region)| turns(region)).map(|(piece, _)| piece.len()).sum()
            }
        }
    }
}

impl Memory {
    /// Checks that a program which has just been loaded is within `RLIMIT_AS` and `RLIMIT_DATA`.
    pub fn check_loaded(&self, limits: &Limits) -> Result<()> {
        if self.map.lock().size() as u64 > limits.soft(RLIMIT_AS) {
            return Err(ENOMEM.because("the program is larger than RLIMIT_AS"));
        }
        self.check_data(limits, Growth::Fresh(1))
    }

    /// Checks that the guest's data stays within its limit. The mappings are added up only if there is one.
    pub fn check_data(&self, limits: &Limits, growth: Growth) -> Result<()> {
        let limit = match limits.soft(RLIMIT_DATA) {
            UNLIMITED => return Ok(()),
            // A soft limit of 0 stops only `brk`. Valgrind relies on that.
            0 => limits.get(RLIMIT_DATA).map_or(0, |limit| limit.hard),
            soft => soft,
        };
        let map = self.map.lock();
        let used: usize = map.regions.iter().filter(|(_, region)| region.is_data()).map(|(range, _)| range.len()).sum();
        match growth.bytes(&map) {
            added @ 1.. if used.saturating_add(added) as u64 > limit => {
                Err(ENOMEM.because("the process has reached RLIMIT_DATA"))
            }
            _ => Ok(()),
        }
    }
}
