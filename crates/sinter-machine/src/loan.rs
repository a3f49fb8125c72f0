//! Using a shared value again and again with no atomic instruction.
//!
//! Looking a descriptor up takes a lock, and taking and dropping a reference to its file: three atomic instructions in
//! a syscall that is otherwise cheaper than they are. So a table may lend a value to one fiber, who keeps an uncounted
//! copy of the reference on its [`Shelf`] and announces each use with a plain store. Whoever takes the value out of the
//! table pays instead: it recalls the loan, and if the fiber is another, makes its stores visible with `membarrier`. A
//! value that is still in use gets a counted reference then, which the end of the use drops.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::{OnceCell, UnsafeCell};
use core::hint::cold_path;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::num::NonZeroU64;
use core::ops::Deref;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};

use crate::sys::memory::{synchronize_machine, synchronize_threads};
use crate::{HostFd, Lock, worker};

const PLACES: usize = 128;
/// How many lookups a value has before it is lent, and before it is taken from one fiber for another.
const LOOKUPS_TO_LEND: u16 = 8;
const LOOKUPS_TO_MOVE: u16 = 512;

/// A way in which bytes move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// From a file.
    Read = 1,
    /// To a file.
    Write = 2,
}

/// What can be lent.
pub trait Lendable {
    /// The host descriptor to which it would only pass on a transfer, now and for the rest of its life.
    fn shortcut(&self, way: Way) -> Option<&HostFd>;
}

/// A value's [shortcuts](Lendable::shortcut): a descriptor's number, times four, plus each [`Way`] that it serves.
fn shortcuts(value: &(impl Lendable + ?Sized)) -> u32 {
    let code = |way| Some(u32::try_from(value.shortcut(way)?.number()).ok()?.checked_mul(4)? | way as u32);
    match [Way::Read, Way::Write].map(code) {
        [Some(read), Some(write)] if read / 4 == write / 4 => read | write,
        [read, write] => read.or(write).unwrap_or(0),
    }
}

struct Place<T: ?Sized> {
    /// Under which name `copy` was lent, or 0.
    name: AtomicU64,
    /// Written only by the borrower.
    uses: AtomicU32,
    /// The copy's [`shortcuts`]. Used only by the borrower.
    shortcuts: AtomicU32,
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
pub struct Use<'a, T: ?Sized> {
    /// It counts only if there is no loan.
    value: ManuallyDrop<Arc<T>>,
    loan: Option<(&'a Places<T>, &'a Place<T>)>,
}

/// A table's reference to a value, which it may lend.
pub struct Lender<T: ?Sized> {
    /// Declared first, so that it is recalled before the value is dropped.
    loan: Option<Box<Loan<T>>>,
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
        let (places, place) = self.begin_use(name)?;
        // SAFETY: the place had a name, so its copy is written. The loan counts a reference until it is recalled, and
        // the recall leaves one if this use has not ended. The copy of the copy is never dropped.
        let value = ManuallyDrop::new(unsafe { (*place.copy.get()).assume_init_read() });
        Some(Use { value, loan: Some((places, place)) })
    }

    /// The place of what is on loan under `name`. The caller must [end](Places::end_use) the use.
    #[inline(always)]
    fn begin_use(&self, name: NonZeroU64) -> Option<(&Places<T>, &Place<T>)> {
        let places = self.0.get()?;
        let place = &places.places[index(name)];
        place.uses.store(place.uses.load(Relaxed) + 1, Relaxed);
        compiler_fence(SeqCst);
        if place.name.load(Relaxed) != name.get() {
            cold_path();
            places.end_use(place);
            return None;
        }
        Some((places, place))
    }

    /// Gives `transfer` the [shortcut](Lendable::shortcut) of the value that is on loan under `name`, if there is one.
    /// That touches no memory of the value's: a syscall starts only when every load before it has ended.
    #[inline(always)]
    pub fn take_shortcut<R>(&self, name: NonZeroU64, way: Way, transfer: impl FnOnce(&HostFd) -> R) -> Option<R> {
        let shortcuts = self.0.get()?.places[index(name)].shortcuts.load(Relaxed);
        if shortcuts & way as u32 == 0 {
            return None;
        }
        // The use keeps the value, which keeps the descriptor.
        let (places, place) = self.begin_use(name)?;
        let result = transfer(&ManuallyDrop::new(HostFd::new(shortcuts as usize / 4)));
        places.end_use(place);
        Some(result)
    }

    fn places(&self) -> &Arc<Places<T>> {
        let place = |_| Place {
            name: AtomicU64::new(0),
            uses: AtomicU32::new(0),
            shortcuts: AtomicU32::new(0),
            copy: MaybeUninit::uninit().into(),
        };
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
    #[inline(always)]
    fn end_use(&self, place: &Place<T>) {
        place.uses.store(place.uses.load(Relaxed) - 1, Release);
        compiler_fence(SeqCst);
        if self.keeps_any.load(Relaxed) {
            self.let_go(|index, _| self.places[index].uses.load(Relaxed) == 0);
        }
    }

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
        &self.value
    }
}

impl<T: ?Sized> From<Arc<T>> for Use<'_, T> {
    #[inline(always)]
    fn from(value: Arc<T>) -> Self {
        Self { value: ManuallyDrop::new(value), loan: None }
    }
}

impl<T: ?Sized> Drop for Use<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn uncount<T: ?Sized>(_: Arc<T>) {}
        match self.loan {
            Some((places, place)) => places.end_use(place),
            // SAFETY: without a loan the reference is this value's own, which is not used again.
            None => uncount(unsafe { ManuallyDrop::take(&mut self.value) }),
        }
    }
}

impl<T: ?Sized + Lendable> Lender<T> {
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

    /// Gives the value to the running fiber, who owns `shelf`, and lends it under `name` if that seems to pay.
    pub fn look_up(&mut self, shelf: &Shelf<T>, name: NonZeroU64) -> Arc<T> {
        self.lookups = self.lookups.saturating_add(1);
        let is_ours = |loan: &Loan<T>| loan.name == name && shelf.0.get().is_some_and(|own| Arc::ptr_eq(own, &loan.to));
        let was_evicted = self.loan.as_deref().is_some_and(is_ours);
        if was_evicted || self.lookups >= if self.loan.is_some() { LOOKUPS_TO_MOVE } else { LOOKUPS_TO_LEND } {
            let (to, value) = (shelf.places(), &self.value);
            if !was_evicted {
                self.lookups = 0;
                let space = worker::current().pid();
                self.loan = Some(Box::new(Loan { to: to.clone(), name, space, value: value.clone() }));
            }
            let place = &to.places[index(name)];
            if place.uses.load(Relaxed) == 0 {
                // SAFETY: this is the shelf's fiber, and nothing uses the place. The copy is never dropped.
                unsafe { (*place.copy.get()).write(core::ptr::read(value)) };
                place.shortcuts.store(shortcuts(&**value), Relaxed);
                place.name.store(name.get(), Release);
            }
        }
        self.value.clone()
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
