//! Stands in for `core::sync`.

/// Atomics that can be made in a constant, which loom's cannot. Each takes a cell from a pool when it is first used.
///
/// Loom gives `SeqCst` accesses only the strength of `AcqRel`, so each such write is followed by a fence here.
pub mod atomic {
    use std::cell::RefCell;
    use std::rc::Rc;
    use std::sync::Mutex;
    pub use std::sync::atomic::Ordering;

    pub use loom::sync::atomic::{fence, fence as compiler_fence};

    const CELLS: usize = 256;

    type Cell = Rc<loom::sync::atomic::AtomicU64>;

    thread_local! {
        /// The number of the present run, its cells, and how many are taken. Loom's threads share one real thread.
        static POOL: RefCell<(u64, Vec<Cell>, usize)> = RefCell::default();
    }

    /// Begins a run, in which every atomic has its first value again.
    pub fn reset() {
        static RUNS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        POOL.set((RUNS.fetch_add(1, Ordering::Relaxed), (0..CELLS).map(|_| Cell::default()).collect(), 0));
    }

    /// What an atomic can hold.
    pub trait Value: Copy {
        /// As a word.
        fn widen(self) -> u64;
        /// From a word.
        fn narrow(word: u64) -> Self;
    }

    macro_rules! atomics {
        ($($name:ident($type:ty, $narrow:expr)),*) => {$(
            /// As in `core`.
            pub type $name = Atomic<$type>;

            impl Value for $type {
                fn widen(self) -> u64 {
                    self as u64
                }

                fn narrow(word: u64) -> Self {
                    $narrow(word)
                }
            }
        )*};
    }

    atomics!(
        AtomicBool(bool, |word| word != 0),
        AtomicU32(u32, |word| word as u32),
        AtomicU64(u64, |word| word),
        AtomicUsize(usize, |word| word as usize)
    );

    /// Its cell holds the difference from its first value. The methods are those of `core`'s atomics.
    #[derive(Default)]
    pub struct Atomic<T> {
        first: T,
        /// The run in which it last took a cell, and the cell's index.
        place: Mutex<(u64, usize)>,
    }

    impl<T: Value> Atomic<T> {
        pub(crate) const fn new(first: T) -> Self {
            Self { first, place: Mutex::new((0, 0)) }
        }

        fn cell(&self) -> Cell {
            POOL.with_borrow_mut(|(run, cells, taken)| {
                let mut place = self.place.lock().unwrap();
                if place.0 != *run {
                    *place = (*run, *taken);
                    *taken += 1;
                }
                cells[place.1].clone()
            })
        }

        fn encode(&self, value: T) -> u64 {
            value.widen().wrapping_sub(self.first.widen())
        }

        fn decode(&self, word: u64) -> T {
            T::narrow(word.wrapping_add(self.first.widen()))
        }

        fn after_write(&self, old: u64, order: Ordering) -> T {
            if order == Ordering::SeqCst {
                fence(order);
            }
            self.decode(old)
        }

        pub(crate) fn load(&self, order: Ordering) -> T {
            self.decode(self.cell().load(order))
        }

        pub(crate) fn store(&self, value: T, order: Ordering) {
            // Loom does not keep a plain store in order with other threads' exchanges on the same cell.
            self.swap(value, order);
        }

        pub(crate) fn swap(&self, value: T, order: Ordering) -> T {
            self.after_write(self.cell().swap(self.encode(value), order), order)
        }

        pub(crate) fn fetch_add(&self, amount: T, order: Ordering) -> T {
            self.after_write(self.cell().fetch_add(amount.widen(), order), order)
        }

        pub(crate) fn fetch_sub(&self, amount: T, order: Ordering) -> T {
            self.after_write(self.cell().fetch_sub(amount.widen(), order), order)
        }

        pub(crate) fn fetch_or(&self, bits: T, order: Ordering) -> T {
            self.update(order, Ordering::Relaxed, |old| T::narrow(old.widen() | bits.widen()))
        }

        pub(crate) fn fetch_and(&self, bits: T, order: Ordering) -> T {
            self.update(order, Ordering::Relaxed, |old| T::narrow(old.widen() & bits.widen()))
        }

        pub(crate) fn fetch_max(&self, least: T, order: Ordering) -> T {
            self.update(order, order, |old| T::narrow(old.widen().max(least.widen())))
        }

        pub(crate) fn update(&self, order: Ordering, failure: Ordering, next: impl Fn(T) -> T) -> T {
            self.fetch_update(order, failure, |old| Some(next(old))).unwrap_or_else(|old| old)
        }

        pub(crate) fn compare_exchange(&self, old: T, new: T, order: Ordering, failure: Ordering) -> Result<T, T> {
            let outcome = self.cell().compare_exchange(self.encode(old), self.encode(new), order, failure);
            outcome.map(|word| self.after_write(word, order)).map_err(|word| self.decode(word))
        }

        pub(crate) fn fetch_update(
            &self,
            order: Ordering,
            failure: Ordering,
            next: impl Fn(T) -> Option<T>,
        ) -> Result<T, T> {
            let mut old = self.load(failure);
            loop {
                match self.compare_exchange(old, next(old).ok_or(old)?, order, failure) {
                    Err(found) => old = found,
                    done => return done,
                }
            }
        }
    }
}
