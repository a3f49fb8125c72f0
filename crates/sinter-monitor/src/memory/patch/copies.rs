//! Lets `serde` carry the maps that share patches. Each entry gets a copy of its own.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sinter_patch::Patch;

use super::Purpose;

/// A value that holds a shared patch.
pub(super) trait Entry {
    type Owned: Serialize + DeserializeOwned;
    fn copy(&self) -> Self::Owned;
    fn share(owned: Self::Owned) -> Self;
}

impl Entry for Arc<Patch> {
    type Owned = Patch;

    fn copy(&self) -> Patch {
        Patch::clone(self)
    }

    fn share(patch: Patch) -> Self {
        Self::new(patch)
    }
}

impl Entry for (Arc<Patch>, Purpose) {
    type Owned = (Patch, Purpose);

    fn copy(&self) -> Self::Owned {
        (self.0.copy(), self.1)
    }

    fn share((patch, purpose): Self::Owned) -> Self {
        (Arc::new(patch), purpose)
    }
}

pub(super) fn serialize<S: Serializer, K: Serialize, V: Entry>(map: &BTreeMap<K, V>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(map.iter().map(|(key, value)| (key, value.copy())))
}

pub(super) fn deserialize<'a, D, K, V>(from: D) -> Result<BTreeMap<K, V>, D::Error>
where
    D: Deserializer<'a>,
    K: Deserialize<'a> + Ord,
    V: Entry,
{
    Ok(Vec::<(K, V::Owned)>::deserialize(from)?.into_iter().map(|(key, owned)| (key, V::share(owned))).collect())
}
