//! Records that are made only while somebody watches.
//!
//! Lock order: a tap's subscribers, a subscriber's batch.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::Lock;

/// How much waits for a slow watcher. Guests never wait for one: records beyond this are counted and dropped.
const BATCH_BYTES: usize = 32 << 20;

/// A source of records.
pub struct Tap<T> {
    /// Whether there are subscribers. Written under their lock.
    on: AtomicBool,
    subscribers: Lock<Vec<Arc<Lock<Batch<T>>>>>,
}

struct Batch<T> {
    records: Vec<T>,
    bytes: usize,
    dropped: u64,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self { records: Vec::new(), bytes: 0, dropped: 0 }
    }
}

/// One watcher's share of a tap. Dropping the last one turns the tap off.
pub struct Subscription<T: 'static> {
    tap: &'static Tap<T>,
    batch: Arc<Lock<Batch<T>>>,
}

impl<T: Clone> Tap<T> {
    /// A tap that is off.
    pub const fn off() -> Self {
        Self { on: AtomicBool::new(false), subscribers: Lock::new(Vec::new()) }
    }

    /// Whether to make records. This one load is all that a tap costs while it is off.
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    /// Gives every subscriber a record, which holds `heap_bytes` besides itself.
    pub fn record(&self, record: &T, heap_bytes: usize) {
        for subscriber in self.subscribers.lock().iter() {
            let mut batch = subscriber.lock();
            if batch.bytes < BATCH_BYTES {
                batch.bytes += size_of::<T>() + heap_bytes;
                batch.records.push(record.clone());
            } else {
                batch.dropped += 1;
            }
        }
    }

    /// Gives every subscriber the records that another domain has made, and tells them how many that has dropped.
    pub fn pass_on(&self, records: Vec<T>, dropped: u64, heap_bytes: impl Fn(&T) -> usize) {
        records.iter().for_each(|record| self.record(record, heap_bytes(record)));
        self.subscribers.lock().iter().for_each(|subscriber| subscriber.lock().dropped += dropped.min(u32::MAX.into()));
    }

    /// Turns the tap on.
    pub fn subscribe(&'static self) -> Subscription<T> {
        let (batch, mut subscribers) = (Arc::default(), self.subscribers.lock());
        subscribers.push(Arc::clone(&batch));
        self.on.store(true, Relaxed);
        Subscription { tap: self, batch }
    }
}

impl<T> Subscription<T> {
    /// The records since the last call, and how many after them were dropped.
    pub fn take(&self) -> (Vec<T>, u64) {
        let batch = core::mem::take(&mut *self.batch.lock());
        (batch.records, batch.dropped)
    }
}

impl<T> Drop for Subscription<T> {
    fn drop(&mut self) {
        let mut subscribers = self.tap.subscribers.lock();
        subscribers.retain(|batch| !Arc::ptr_eq(batch, &self.batch));
        self.tap.on.store(!subscribers.is_empty(), Relaxed);
    }
}
