//! How much memory a guest could make the host find for it.

use linux_raw_sys::general::PROT_WRITE;

use super::{Growth, Label, Memory, Object, Region};

impl Region {
    /// Whether its pages have no file to go back to. Stacks are left out, since they are large and mostly untouched.
    pub(super) fn is_committed(&self) -> bool {
        let has_file = matches!(self.shared, Some((Object::File { .. }, _)));
        self.protection & PROT_WRITE != 0 && !has_file && !matches!(self.label, Label::Stack | Label::ThreadStack)
    }
}

impl Memory {
    /// How many bytes of its mappings are writable, and are neither a shared file nor a stack. It visits every one.
    pub fn committed_bytes(&self) -> usize {
        let map = self.map.lock();
        map.regions.iter().filter(|(_, region)| region.is_committed()).map(|(range, _)| range.len()).sum()
    }

    /// The most that a change adds to that.
    pub fn bytes_added_by(&self, growth: &Growth) -> usize {
        let map = self.map.lock();
        match growth {
            // A runtime commits a part of the range that it has reserved by mapping over it.
            Growth::Over(range) if !range.is_empty() => {
                let pieces = map.pieces(range).into_iter().filter(|(_, region)| region.is_committed());
                range.len() - pieces.map(|(piece, _)| piece.len()).sum::<usize>()
            }
            Growth::Writable(range)
                if map.regions.get(&range.start).is_some_and(|it| it.label == Label::ThreadStack) =>
            {
                0
            }
            _ => growth.bytes(&map),
        }
    }
}
