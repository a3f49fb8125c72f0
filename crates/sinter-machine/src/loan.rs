//! Using a shared value again and again with no atomic instruction.
//!
//! Looking a descriptor up takes a lock, and taking and dropping a reference to its file: three atomic instructions in
//! a syscall that is otherwise cheaper than they are. So a table may lend a value to one fiber, who keeps an uncounted
//! copy of the reference on its [`Shelf`] and announces each use with a plain store. Whoever takes the value out of the
//! table pays instead: it recalls the loan, and if the fiber is another, makes its stores visible with `membarrier`. A
//! value that is still in use gets a counted reference then, which the end of the use drops.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::{OnceCell, UnsafeCell};
use core::mem::MaybeUninit;
use core::num::NonZeroU64;
use core::ops::Deref;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};

use crate::sys::memory::{synchronize_machine, synchronize_threads};
use crate::{Lock, worker};

const PLACES: usize = 128;
/// How many lookups a value has before it is lent, and before it is taken from one fiber for another.
const LOOKUPS_TO_LEND: u16 = 8;
const LOOKUPS_TO_MOVE: u16 = 512;

struct Place<T: ?Sized> {
    /// Under which name `copy` was lent, or 0.
    name: AtomicU64,
    /// Written only by the borrower.
    uses: AtomicU32,
    /// Used only by the borrower.
    copy: UnsafeCell<MaybeUninit<Arc<T>>>,
}

struct Places<T: ?Sized> {
    places: [Place<T>; PLACES],
    /// The borrower's fiber, or 0 once its shelf is gone.
    fiber: AtomicUsize,
    /// Values that were recalled while they may have been in use, each with its place.
    kept: Lock<Vec<(usize, Arc<T>)>>,
    /// Written under `kept`.
    keeps_any: AtomicBool,
}

// SAFETY: the copies, which are the only part that is not `Sync`, are reached only through the shelf, which is not.
unsafe impl<T: ?Sized + Send + Sync> Sync for Places<T> {}

/// What one fiber has on loan.
pub struct Shelf<T: ?Sized>(OnceCell<Arc<Places<T>>>, core::marker::PhantomData<*mut T>);

/// A use of a value: of a loan, or of a counted reference.
pub struct Use<'a, T: ?Sized>(Held<'a, T>);

enum Held<'a, T: ?Sized> {
    Lent(&'a Places<T>, &'a Place<T>),
    Counted(Arc<T>),
}

/// A table's reference to a value, which it may lend.
pub struct Lender<T: ?Sized> {
    /// Declared first, so that it is recalled before the value is dropped.
    loan: Option<Loan<T>>,
    lookups: u16,
    value: Arc<T>,
}

struct Loan<T: ?Sized> {
    to: Arc<Places<T>>,
    name: NonZeroU64,
    /// The host pid of the borrower's space.
    space: i32,
    value: Arc<T>,
}

fn index(name: NonZeroU64) -> usize {
    name.get() as usize % PLACES
}

fn running_fiber() -> usize {
    worker::current().fiber.load(Relaxed)
}

impl<T: ?Sized> Default for Shelf<T> {
    fn default() -> Self {
        Self(OnceCell::new(), core::marker::PhantomData)
    }
}

impl<T: ?Sized> Shelf<T> {
    /// Uses the value that is on loan under `name`, if one is.
    #[inline(always)]
    pub fn find(&self, name: NonZeroU64) -> Option<Use<'_, T>> {
        let places = self.0.get()?;
        let place = &places.places[index(name)];
        place.uses.store(place.uses.load(Relaxed) + 1, Relaxed);
        compiler_fence(SeqCst);
        let held = Use(Held::Lent(places, place));
        (place.name.load(Relaxed) == name.get()).then_some(held)
    }

    fn places(&self) -> &Arc<Places<T>> {
        let place = |_| Place { name: AtomicU64::new(0), uses: AtomicU32::new(0), copy: MaybeUninit::uninit().into() };
        self.0.get_or_init(|| {
            let (fiber, keeps_any) = (AtomicUsize::new(running_fiber()), AtomicBool::new(false));
            Arc::new(Places { places: core::array::from_fn(place), fiber, kept: Lock::default(), keeps_any })
        })
    }
}

impl<T: ?Sized> Drop for Shelf<T> {
    fn drop(&mut self) {
        if let Some(places) = self.0.get() {
            places.fiber.store(0, Release);
            places.let_go(|_, _| true);
        }
    }
}

impl<T: ?Sized> Places<T> {
    /// Drops the kept values that `chosen` picks, with no lock held.
    #[cold]
    fn let_go(&self, chosen: impl Fn(usize, &Arc<T>) -> bool) {
        let mut kept = self.kept.lock();
        let freed: Vec<_> = kept.extract_if(.., |(index, value)| chosen(*index, value)).collect();
        self.keeps_any.store(!kept.is_empty(), SeqCst);
        drop(kept);
        drop(freed);
    }
}

impl<T: ?Sized> Deref for Use<'_, T> {
    type Target = Arc<T>;

    #[inline(always)]
    fn deref(&self) -> &Arc<T> {
        match &self.0 {
            // SAFETY: the place had a name, so its copy is written, and it is not written again while it is in use. The
            // loan counts a reference until it is recalled, and the recall leaves one if this use has not ended.
            Held::Lent(_, place) => unsafe { (*place.copy.get()).assume_init_ref() },
            Held::Counted(value) => value,
        }
    }
}

impl<T: ?Sized> Drop for Use<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Held::Lent(places, place) = self.0 {
            place.uses.store(place.uses.load(Relaxed) - 1, Release);
            compiler_fence(SeqCst);
            if places.keeps_any.load(Relaxed) {
                places.let_go(|index, _| places.places[index].uses.load(Relaxed) == 0);
            }
        }
    }
}

impl<T: ?Sized> Lender<T> {
    /// A reference that is not lent.
    pub fn new(value: Arc<T>) -> Self {
        Self { loan: None, lookups: 0, value }
    }

    /// The value.
    pub fn value(&self) -> &Arc<T> {
        &self.value
    }

    /// The value, once no new use of a loan can begin.
    pub fn into_value(self) -> Arc<T> {
        self.value
    }

    /// Uses the value for the running fiber, who owns `shelf`, and lends it under `name` if that seems to pay.
    pub fn look_up<'a>(&mut self, shelf: &Shelf<T>, name: NonZeroU64) -> Use<'a, T> {
        self.lookups = self.lookups.saturating_add(1);
        let is_ours = |loan: &Loan<T>| loan.name == name && shelf.0.get().is_some_and(|own| Arc::ptr_eq(own, &loan.to));
        let was_evicted = self.loan.as_ref().is_some_and(is_ours);
        if was_evicted || self.lookups >= if self.loan.is_some() { LOOKUPS_TO_MOVE } else { LOOKUPS_TO_LEND } {
            let (to, value) = (shelf.places(), &self.value);
            if !was_evicted {
                self.lookups = 0;
                self.loan = Some(Loan { to: to.clone(), name, space: worker::current().pid(), value: value.clone() });
            }
            let place = &to.places[index(name)];
            if place.uses.load(Relaxed) == 0 {
                // SAFETY: this is the shelf's fiber, and nothing uses the place. The copy is never dropped.
                unsafe { (*place.copy.get()).write(core::ptr::read(value)) };
                place.name.store(name.get(), Release);
            }
        }
        Use(Held::Counted(self.value.clone()))
    }
}

impl<T: ?Sized> Drop for Loan<T> {
    fn drop(&mut self) {
        let (to, at) = (&self.to, index(self.name));
        let is_in_use = || to.places[at].uses.load(Acquire) != 0;
        let borrower = to.fiber.load(Acquire);
        // A place that has gone to another value was not in use then.
        if to.places[at].name.compare_exchange(self.name.get(), 0, SeqCst, Acquire).is_err()
            || borrower == 0
            || (borrower == running_fiber() && !is_in_use())
        {
            return;
        }
        let mut kept = to.kept.lock();
        kept.push((at, self.value.clone()));
        to.keeps_any.store(true, SeqCst);
        drop(kept);
        let seen = if self.space == worker::current().pid() { synchronize_threads() } else { synchronize_machine() };
        if seen.is_ok() && !is_in_use() {
            to.let_go(|index, value| index == at && Arc::ptr_eq(value, &self.value));
        }
    }
}
