extern crate std;

use alloc::sync::Weak;

use super::*;

std::thread_local!(pub(super) static FIBER: u8 = const { 0 });

const KEY: NonZeroU64 = NonZeroU64::MIN;

impl Cacheable for u32 {
    fn shortcut(&self, _: Way) -> Option<&HostFd> {
        None
    }
}

fn cached(cache: &Cache<u32>, value: u32) -> (Owner<u32>, Weak<u32>) {
    let mut owner = Owner::new(Arc::new(value));
    (0..LOOKUPS_TO_CACHE).for_each(|_| _ = owner.look_up(cache, KEY));
    let weak = Arc::downgrade(owner.value());
    (owner, weak)
}

#[test]
fn a_value_outlives_its_owner_while_it_is_in_use() {
    let cache = Cache::default();
    let (owner, value) = cached(&cache, 1);
    let in_use = cache.find(KEY).unwrap();
    drop(owner);
    assert!(value.strong_count() != 0 && cache.find(KEY).is_none());
    drop(in_use);
    assert_eq!(value.strong_count(), 0);
}

#[test]
fn two_owners_with_one_key_free_nothing_that_is_in_use() {
    let cache = Cache::default();
    let ((first, _), (second, value)) = (cached(&cache, 1), cached(&cache, 2));
    let in_use = cache.find(KEY).unwrap();
    drop((first, second));
    assert_eq!((value.strong_count(), **in_use), (1, 2));
    drop(in_use);
    assert_eq!(value.strong_count(), 0);
}

#[test]
fn a_close_that_races_with_uses_frees_the_value_after_the_last() {
    barrier::register().unwrap();
    let cache = Cache::default();
    for round in 0..200 {
        let (owner, value) = cached(&cache, round);
        let closer = std::thread::spawn(move || drop(owner));
        while let Some(_in_use) = cache.find(KEY) {
            assert_ne!(value.strong_count(), 0);
        }
        closer.join().unwrap();
        assert_eq!(value.strong_count(), 0);
    }
}
