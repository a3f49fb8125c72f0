//! A guest's place in a space, and choosing one at exec.

use alloc::sync::{Arc, Weak};
use core::ops::Range;

use sinter_machine::Lock;

use super::growth::Size;
use super::{Space, Stay, all, home};
use crate::abi::Result;
use crate::abi::errno::{ENOMEM, ESRCH};
use crate::fs::locks;
use crate::memory::{Conflict, Memory};
use crate::sched::{self, Scheduler, Thread};
use crate::wait::Mutex;

/// Why a guest is not in the home space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Apart {
    /// It was forked, and has not called exec.
    Forked,
    /// It has forked, and left its place there to the child.
    MadeWay,
    /// The home space could not take it.
    Conflict(Conflict),
    /// It has mapped so much that it would endanger its neighbours.
    Large,
    /// It has attached a System V segment under strict isolation.
    Segment,
    /// It asked for a space of its own.
    Asked,
}

/// A guest's memory, and the space that holds it.
///
/// The last reference unmaps the memory. So only threads that are in the space may hold one.
pub struct Residence {
    /// Its space, and why that is not the home space.
    pub(super) place: Lock<(Stay, Option<Apart>)>,
    pub(super) memory: Arc<Memory>,
    pub(super) size: Size,
    /// Held by a visitor, and while the memory moves.
    pub(super) pin: Mutex<()>,
    /// Held by the one task that stops the others for a move.
    pub moving: Mutex<()>,
}

impl Drop for Residence {
    fn drop(&mut self) {
        if !self.memory.is_admitted() {
            return;
        }
        let (stay, _) = self.place.get_mut();
        if !stay.close_if_last() {
            self.memory.evict();
        } else if Scheduler::current().is_some_and(|scheduler| core::ptr::eq(scheduler, stay.0.scheduler)) {
            // A space that closes takes its mappings along, but only after the guest's end has been reported.
            self.memory.drop_what_shows(locks::has_description_locks());
        }
    }
}

fn admit(stay: Stay, fixed: Option<&Range<usize>>, apart: Option<Apart>) -> core::result::Result<Residence, Conflict> {
    stay.0.layout.admit(fixed).map(|memory| Residence::new(stay, memory, apart))
}

impl Residence {
    pub(super) fn new(stay: Stay, memory: Arc<Memory>, apart: Option<Apart>) -> Self {
        let (size, pin, moving) = Default::default();
        Self { place: Lock::new((stay, apart)), memory, size, pin, moving }
    }

    /// For a task in the home space that has yet to call exec.
    pub fn empty() -> Self {
        home().users.lock().count += 1;
        Self::new(Stay(home().clone()), Arc::new(Memory::empty()), None)
    }

    /// The space.
    pub fn space(&self) -> Arc<Space> {
        self.place.lock().0.0.clone()
    }

    /// The memory.
    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// Why it is not in the home space, if it is not.
    pub fn apart(&self) -> Option<Apart> {
        self.place.lock().1
    }

    /// Copies the guest into a new space. Only a thread that starts there may drop the copy, unless it is alone there.
    pub fn fork(&self) -> Result<Self> {
        let (stay, memory) = self.space().fork(Some(&self.memory))?;
        Ok(Self::new(stay, memory.ok_or(ENOMEM)?, Some(Apart::Forked)))
    }

    /// The same, with another reason for not being in the home space.
    pub fn because(mut self, why: Apart) -> Self {
        self.place.get_mut().1 = Some(why);
        self
    }

    /// Gives up `old`, finds an empty memory for a new program, and moves the running thread there with its key.
    ///
    /// A program that may be fused goes to the home space if its addresses are free there and a key is left. Otherwise
    /// it goes to the first other space that will do, or to a new one.
    pub fn relocate(old: Option<Arc<Self>>, thread: &Thread, fixed: Option<&Range<usize>>, fuse: bool) -> Result<Self> {
        let here = old.as_ref().map_or_else(|| home().clone(), |old| old.space());
        let at_home = || admit(home().enter().ok_or(Conflict::Keys)?, fixed, None);
        // A fork's child that goes home need not unmap anything: its space ends.
        let early = (fuse && !here.is_home()).then(at_home).and_then(|admitted| admitted.ok());
        let stay = early.is_none().then(|| here.enter()).flatten();
        drop(old);
        let new = match early.map_or_else(|| fuse.then(at_home), |new| Some(Ok(new))) {
            Some(Ok(new)) => new,
            Some(Err(conflict)) => elsewhere(stay, fixed, Apart::Conflict(conflict))?,
            None => elsewhere(stay, fixed, Apart::Asked)?,
        };
        sched::migrate(thread, new.space().scheduler);
        new.memory.arrive();
        new.memory.key().prepare()?;
        new.memory.key().adopt();
        if fuse && !core::mem::replace(&mut new.space().users.lock().is_public, true) {
            new.space().scheduler.take_newcomers();
        }
        Ok(new)
    }

    /// Runs `look` in the space of `guest` and with its key, so that guest copies reach it, if it still lives.
    /// Afterwards the running thread is back where it was, with the key of `own`.
    pub fn visit<T>(
        guest: &Weak<Self>,
        thread: &Thread,
        own: Option<&Memory>,
        look: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (back, guest) = (Scheduler::current().ok_or(ESRCH)?, guest.upgrade().ok_or(ESRCH)?);
        let pinned = guest.pin.lock();
        sched::migrate(thread, guest.space().scheduler);
        guest.memory.key().adopt();
        let result = look();
        drop(pinned);
        // The guest may have moved and ended since.
        drop(Arc::into_inner(guest).inspect(|last| sched::migrate(thread, last.space().scheduler)));
        sched::migrate(thread, back);
        own.inspect(|own| own.key().adopt());
        result
    }
}

/// Finds a place outside the home space, for a thread that is in the space of `here`.
fn elsewhere(here: Option<Stay>, fixed: Option<&Range<usize>>, why: Apart) -> Result<Residence> {
    let here = here.ok_or(ENOMEM)?;
    let is_public = |space: &Arc<Space>| space.users.lock().is_public;
    let may_stay = {
        let users = here.0.users.lock();
        if why == Apart::Asked { !users.is_public } else { users.is_public || users.count == 1 }
    };
    let others = all().into_iter().filter(|space| why != Apart::Asked && is_public(space));
    let candidates = others.chain(may_stay.then(|| here.0.clone())).filter(|space| !space.is_home());
    // A space may have become a large guest's own since it was listed.
    let stays = candidates.filter_map(|space| space.enter());
    let mut stays = stays.filter(|stay| Arc::ptr_eq(&stay.0, &here.0) || is_public(&stay.0));
    if let Some(found) = stays.find_map(|stay| admit(stay, fixed, Some(why)).ok()) {
        return Ok(found);
    }
    let (stay, _) = here.0.fork(None)?;
    admit(stay, fixed, Some(why)).map_err(|_| ENOMEM.because("it must be loaded at addresses that Sinter keeps"))
}
