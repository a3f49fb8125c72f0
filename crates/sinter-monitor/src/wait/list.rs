//! The ordered list under every kind of wait.

use alloc::collections::BTreeMap;

/// An ordered map that keeps its first entry in line. One waiter, which is the usual case, touches no allocator, and
/// each of many costs the logarithm of their number.
pub(super) struct List<K, V> {
    /// Empty only if `rest` is.
    first: Option<(K, V)>,
    rest: BTreeMap<K, V>,
}

impl<K: Ord + Copy, V> Default for List<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Ord + Copy, V> List<K, V> {
    pub(super) const fn new() -> Self {
        Self { first: None, rest: BTreeMap::new() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// The entries by ascending key.
    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let rest = (!self.rest.is_empty()).then_some(&self.rest);
        self.first.iter().map(|(key, value)| (key, value)).chain(rest.into_iter().flatten())
    }

    /// Adds an entry under a key that no other has.
    #[inline(always)]
    pub(super) fn insert(&mut self, key: K, value: V) {
        match &mut self.first {
            empty @ None => *empty = Some((key, value)),
            Some(first) => insert_beside(first, &mut self.rest, (key, value)),
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, key: K) -> Option<V> {
        if self.first.as_ref()?.0 == key { self.pop_first() } else { self.rest.remove(&key) }
    }

    #[inline(always)]
    pub(super) fn pop_first(&mut self) -> Option<V> {
        let next = if self.rest.is_empty() { None } else { self.rest.pop_first() };
        core::mem::replace(&mut self.first, next).map(|(_, value)| value)
    }

    #[inline(always)]
    pub(super) fn pop_last(&mut self) -> Option<V> {
        if self.rest.is_empty() { self.first.take() } else { self.rest.pop_last() }.map(|(_, value)| value)
    }

    /// The first entry whose key is `key` or above.
    #[inline(always)]
    pub(super) fn seek(&self, key: K) -> Option<(K, &V)> {
        match self.first.as_ref()? {
            (first, value) if *first >= key => Some((*first, value)),
            _ => self.rest.range(key..).next().map(|(key, value)| (*key, value)),
        }
    }
}

#[inline(never)]
fn insert_beside<K: Ord, V>(first: &mut (K, V), rest: &mut BTreeMap<K, V>, new: (K, V)) {
    let (key, value) = if new.0 < first.0 { core::mem::replace(first, new) } else { new };
    rest.insert(key, value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behaves_as_an_ordered_map() {
        // Every sequence of five steps on three keys.
        for script in 0..8u32.pow(5) {
            let (mut list, mut model) = (List::new(), BTreeMap::new());
            for step in 0..5 {
                match script >> (3 * step) & 7 {
                    key @ 0..3 if model.contains_key(&key) => {}
                    key @ 0..3 => _ = (list.insert(key, step), model.insert(key, step)),
                    key @ 3..6 => assert_eq!(list.remove(key - 3), model.remove(&(key - 3))),
                    6 => assert_eq!(list.pop_first(), model.pop_first().map(|(_, value)| value)),
                    _ => assert_eq!(list.pop_last(), model.pop_last().map(|(_, value)| value)),
                }
                assert!(list.iter().eq(&model));
                assert_eq!(list.seek(1), model.range(1..).next().map(|(key, value)| (*key, value)));
            }
        }
    }
}
