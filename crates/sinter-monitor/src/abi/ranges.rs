//! Lets `serde` carry sets and maps of ranges. The library's own support needs `std`.

/// For a [`RangeSet`](rangemap::RangeSet).
pub mod set {
    use alloc::vec::Vec;
    use core::ops::Range;

    use rangemap::RangeSet;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// Writes its ranges.
    pub fn serialize<S: Serializer>(set: &RangeSet<usize>, to: S) -> Result<S::Ok, S::Error> {
        set.iter().collect::<Vec<_>>().serialize(to)
    }

    /// Reads them.
    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<RangeSet<usize>, D::Error> {
        Vec::<Range<usize>>::deserialize(from).map(RangeSet::from_iter)
    }
}

/// For a [`RangeMap`](rangemap::RangeMap).
pub mod map {
    use alloc::vec::Vec;
    use core::ops::Range;

    use rangemap::RangeMap;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// Writes its ranges and their values.
    pub fn serialize<S: Serializer, V: Serialize>(map: &RangeMap<usize, V>, to: S) -> Result<S::Ok, S::Error> {
        map.iter().collect::<Vec<_>>().serialize(to)
    }

    /// Reads them.
    pub fn deserialize<'a, D, V>(from: D) -> Result<RangeMap<usize, V>, D::Error>
    where
        D: Deserializer<'a>,
        V: Deserialize<'a> + Clone + Eq,
    {
        Vec::<(Range<usize>, V)>::deserialize(from).map(RangeMap::from_iter)
    }
}
