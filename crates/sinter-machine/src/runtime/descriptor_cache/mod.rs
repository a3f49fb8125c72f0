//! The descriptor cache: using an open file again and again with no atomic instruction.
//!
//! Looking a descriptor up takes a lock, and taking and dropping a reference to its file: three atomic instructions in
//! a syscall that is otherwise cheaper than they are. So each fiber has a [`Cache`] of uncounted references, and
//! announces each use of one with a plain store. The table's own reference is an [`Owner`], which invalidates the cache
//! entry as it is dropped. A value that is still in use gets a counted reference then, which the end of the use drops.
//!
//! Only another fiber's close can race with a use. The first such close puts the cache in *fenced* mode for good, with
//! one `membarrier`. From then on its fiber fences its own stores, and no close interrupts anyone.
//!
//! Lock order: the lock of the owner's table, then a cache's retired values.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::{OnceCell, UnsafeCell};
use core::hint::cold_path;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::num::NonZeroU64;
use core::ops::Deref;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence, fence};

use crate::sys::barrier;
use crate::sys::io::Way;
use crate::{HostFd, Lock};

const ENTRIES: usize = 128;
/// How many lookups a value has before it is cached, and before it moves from one fiber's cache to another's.
const LOOKUPS_TO_CACHE: u16 = 8;
const LOOKUPS_TO_MOVE: u16 = 512;

/// What can be cached.
pub trait Cacheable {
    /// The host descriptor to which it would only pass on a transfer, now and for the rest of its life.
    fn shortcut(&self, way: Way) -> Option<&HostFd>;
}

/// A value's [shortcuts](Cacheable::shortcut): a descriptor's number, times four, plus each [`Way`] that it serves.
fn shortcuts(value: &(impl Cacheable + ?Sized)) -> u32 {
    let code = |way| Some(u32::try_from(value.shortcut(way)?.number()).ok()?.checked_mul(4)? | way as u32);
    match [Way::Read, Way::Write].map(code) {
        [Some(read), Some(write)] if read / 4 == write / 4 => read | write,
        [read, write] => read.or(write).unwrap_or(0),
    }
}

/// While `key` is not 0, `copy` is written, and some [`Claim`] with this key and that value keeps the value alive.
struct Entry<T: ?Sized> {
    /// Written under the cache's lock.
    key: AtomicU64,
    /// Written only by the cache's fiber.
    uses: AtomicU32,
    /// The copy's [`shortcuts`]. Used only by that fiber.
    shortcuts: AtomicU32,
    /// Written only by that fiber, under the lock. Others read it under the lock.
    copy: UnsafeCell<MaybeUninit<Arc<T>>>,
}

struct Shared<T: ?Sized> {
    entries: [Entry<T>; ENTRIES],
    /// The cache's fiber, or 0 once the cache is gone.
    fiber: AtomicUsize,
    retired: Lock<Retired<T>>,
    /// These two are written under `retired`.
    is_fenced: AtomicBool,
    has_retired: AtomicBool,
}

struct Retired<T: ?Sized> {
    /// Values that were invalidated while they may have been in use, each with the index of its entry.
    values: Vec<(usize, Arc<T>)>,
    /// Whether the `membarrier` for fenced mode has been made.
    has_synchronized: bool,
}

// SAFETY: only the copies are not `Sync`, and none may be read while it is written. The one writer is the cache's fiber,
// since a `Cache` cannot leave it. It writes under the lock, and every other fiber reads under the lock.
unsafe impl<T: ?Sized + Send + Sync> Sync for Shared<T> {}

/// One fiber's cache.
pub struct Cache<T: ?Sized>(OnceCell<Arc<Shared<T>>>, PhantomData<*mut T>);

/// A use of a value: through a cache, or through a counted reference.
pub struct Use<'a, T: ?Sized> {
    /// It counts only if there is no entry.
    value: ManuallyDrop<Arc<T>>,
    entry: Option<(&'a Shared<T>, &'a Entry<T>)>,
}

/// A table's reference to a value, which one cache may have a copy of.
pub struct Owner<T: ?Sized> {
    claim: Option<Box<Claim<T>>>,
    lookups: u16,
    value: Arc<T>,
}

/// Keeps a value alive for a cache, and invalidates its entry when dropped.
struct Claim<T: ?Sized> {
    cache: Arc<Shared<T>>,
    key: NonZeroU64,
    value: Arc<T>,
}

fn index(key: NonZeroU64) -> usize {
    key.get() as usize % ENTRIES
}

/// 0 on a worker's own stack. A unit test's thread stands for a fiber.
fn running_fiber() -> usize {
    #[cfg(test)]
    return tests::FIBER.with(|marker| core::ptr::from_ref(marker).addr());
    #[cfg(not(test))]
    crate::worker::current().fiber.load(Relaxed)
}

impl<T: ?Sized> Default for Cache<T> {
    fn default() -> Self {
        Self(OnceCell::new(), PhantomData)
    }
}

impl<T: ?Sized> Cache<T> {
    /// Uses the value that is cached under `key`, if one is.
    #[inline(always)]
    pub fn find(&self, key: NonZeroU64) -> Option<Use<'_, T>> {
        let (shared, entry) = self.begin_use(key)?;
        // SAFETY: the copy must be written, alive for the whole use, and never dropped. The entry had a key, so it is
        // written and a claim keeps it. That claim retires a reference if it sees this use, which `begin_use` has
        // ensured. The copy of the copy stays in a `ManuallyDrop`.
        let value = ManuallyDrop::new(unsafe { (*entry.copy.get()).assume_init_read() });
        Some(Use { value, entry: Some((shared, entry)) })
    }

    /// The entry of what is cached under `key`. The caller must [end](Shared::end_use) the use.
    #[inline(always)]
    fn begin_use(&self, key: NonZeroU64) -> Option<(&Shared<T>, &Entry<T>)> {
        let shared = self.0.get()?;
        let entry = &shared.entries[index(key)];
        entry.uses.store(entry.uses.load(Relaxed) + 1, Relaxed);
        shared.fence();
        if entry.key.load(Relaxed) != key.get() {
            cold_path();
            shared.end_use(entry);
            return None;
        }
        Some((shared, entry))
    }

    /// Gives `transfer` the [shortcut](Cacheable::shortcut) of the value that is cached under `key`, if there is one.
    /// That touches no memory of the value's: a syscall starts only when every load before it has ended.
    #[inline(always)]
    pub fn take_shortcut<R>(&self, key: NonZeroU64, way: Way, transfer: impl FnOnce(&HostFd) -> R) -> Option<R> {
        let shortcuts = self.0.get()?.entries[index(key)].shortcuts.load(Relaxed);
        if shortcuts & way as u32 == 0 {
            return None;
        }
        // The use keeps the value, which keeps the descriptor.
        let (shared, entry) = self.begin_use(key)?;
        let result = transfer(&ManuallyDrop::new(HostFd::new(shortcuts as usize / 4)));
        shared.end_use(entry);
        Some(result)
    }

    fn shared(&self) -> &Arc<Shared<T>> {
        let entry = |_| {
            let (key, uses, shortcuts) = Default::default();
            Entry { key, uses, shortcuts, copy: MaybeUninit::uninit().into() }
        };
        self.0.get_or_init(|| {
            let (fiber, (is_fenced, has_retired)) = (AtomicUsize::new(running_fiber()), Default::default());
            let retired = Lock::new(Retired { values: Vec::new(), has_synchronized: false });
            Arc::new(Shared { entries: core::array::from_fn(entry), fiber, retired, is_fenced, has_retired })
        })
    }
}

impl<T: ?Sized> Drop for Cache<T> {
    fn drop(&mut self) {
        if let Some(shared) = self.0.get() {
            shared.fiber.store(0, Release);
            shared.drop_unused();
        }
    }
}

impl<T: ?Sized> Shared<T> {
    /// Orders the fiber's last store before its next load, as far as a close by another fiber can tell.
    #[inline(always)]
    fn fence(&self) {
        compiler_fence(SeqCst);
        if self.is_fenced.load(Relaxed) {
            cold_path();
            fence(SeqCst);
        }
        compiler_fence(SeqCst);
    }

    #[inline(always)]
    fn end_use(&self, entry: &Entry<T>) {
        entry.uses.store(entry.uses.load(Relaxed) - 1, Release);
        self.fence();
        if self.has_retired.load(Relaxed) {
            self.drop_unused();
        }
    }

    /// Drops the retired values that are not in use, with no lock held. For the cache's fiber.
    #[cold]
    fn drop_unused(&self) {
        let mut retired = self.retired.lock();
        let unused: Vec<_> =
            retired.values.extract_if(.., |(at, _)| self.entries[*at].uses.load(Relaxed) == 0).collect();
        self.has_retired.store(!retired.values.is_empty(), Relaxed);
        drop(retired);
        drop(unused);
    }
}

impl<T: ?Sized> Deref for Use<'_, T> {
    type Target = Arc<T>;

    #[inline(always)]
    fn deref(&self) -> &Arc<T> {
        &self.value
    }
}

impl<T: ?Sized> From<Arc<T>> for Use<'_, T> {
    #[inline(always)]
    fn from(value: Arc<T>) -> Self {
        Self { value: ManuallyDrop::new(value), entry: None }
    }
}

impl<T: ?Sized> Drop for Use<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn uncount<T: ?Sized>(_: Arc<T>) {}
        match self.entry {
            Some((shared, entry)) => shared.end_use(entry),
            // SAFETY: the reference must be counted, and not used again. Without an entry it is, and this is its drop.
            None => uncount(unsafe { ManuallyDrop::take(&mut self.value) }),
        }
    }
}

impl<T: ?Sized + Cacheable> Owner<T> {
    /// A reference that is in no cache.
    pub fn new(value: Arc<T>) -> Self {
        Self { claim: None, lookups: 0, value }
    }

    /// The value.
    pub fn value(&self) -> &Arc<T> {
        &self.value
    }

    /// The value, once no new use through a cache can begin.
    pub fn into_value(self) -> Arc<T> {
        self.value
    }

    /// Gives the value to the running fiber, and puts it in that fiber's `cache` under `key` if that seems to pay.
    pub fn look_up(&mut self, cache: &Cache<T>, key: NonZeroU64) -> Arc<T> {
        self.lookups = self.lookups.saturating_add(1);
        let is_ours =
            |claim: &Claim<T>| claim.key == key && cache.0.get().is_some_and(|own| Arc::ptr_eq(own, &claim.cache));
        let was_evicted = self.claim.as_deref().is_some_and(is_ours);
        let is_due = self.lookups >= if self.claim.is_some() { LOOKUPS_TO_MOVE } else { LOOKUPS_TO_CACHE };
        if !was_evicted && is_due && running_fiber() != 0 {
            self.lookups = 0;
            // The old claim goes first, for it may be on the very entry that the new one fills.
            self.claim = None;
            self.claim.insert(Box::new(Claim { cache: cache.shared().clone(), key, value: self.value.clone() })).fill();
        } else if let Some(claim) = self.claim.as_ref().filter(|_| was_evicted) {
            claim.fill();
        }
        self.value.clone()
    }
}

impl<T: ?Sized + Cacheable> Claim<T> {
    /// Puts the value in its entry, unless that is in use. For the cache's fiber.
    fn fill(&self) {
        let (entry, shortcuts) = (&self.cache.entries[index(self.key)], shortcuts(&*self.value));
        let _retired = self.cache.retired.lock();
        if entry.uses.load(Relaxed) == 0 {
            // SAFETY: nobody may read the copy meanwhile, and it must never be dropped. This is the cache's fiber, which
            // has no use of the entry, and others read only under the lock. A `MaybeUninit` drops nothing.
            unsafe { (*entry.copy.get()).write(core::ptr::read(&self.value)) };
            entry.shortcuts.store(shortcuts, Relaxed);
            entry.key.store(self.key.get(), Relaxed);
        }
    }
}

impl<T: ?Sized> Drop for Claim<T> {
    fn drop(&mut self) {
        let (cache, at) = (&*self.cache, index(self.key));
        let (entry, mut retired) = (&cache.entries[at], cache.retired.lock());
        // SAFETY: the copy must be written and alive, and not be changed meanwhile. The entry has a key, so it is written
        // and a claim keeps it. That claim needs the lock to end, and so does a writer.
        let has_value = || Arc::ptr_eq(unsafe { (*entry.copy.get()).assume_init_ref() }, &self.value);
        // An entry that has gone to another value was not in use then. Two owners may have one key, so both are compared.
        if entry.key.load(Relaxed) != self.key.get() || !has_value() {
            return;
        }
        entry.key.store(0, Relaxed);
        let fiber = cache.fiber.load(Acquire);
        if fiber == 0 {
            return;
        }
        cache.has_retired.store(true, Relaxed);
        let is_count_true = fiber == running_fiber() || {
            cache.is_fenced.store(true, Relaxed);
            fence(SeqCst);
            retired.has_synchronized = retired.has_synchronized || barrier::all_spaces().is_ok();
            retired.has_synchronized
        };
        if !is_count_true || entry.uses.load(Acquire) != 0 {
            retired.values.push((at, self.value.clone()));
        }
        cache.has_retired.store(!retired.values.is_empty(), Relaxed);
    }
}

#[cfg(test)]
mod tests;
