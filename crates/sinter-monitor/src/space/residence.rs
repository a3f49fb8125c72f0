//! A guest's place in a space, and choosing one at exec.

use alloc::sync::Arc;
use core::ops::Range;

use super::{Space, Stay, all, home};
use crate::abi::Result;
use crate::abi::errno::{ENOMEM, ESRCH};
use crate::fs::locks;
use crate::memory::{Conflict, Memory};
use crate::sched::{self, Crew, Thread};

/// Why a guest is not in the home space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Apart {
    /// It was forked, and has not called exec.
    Forked,
    /// It has forked, and left its place there to the child.
    MadeWay,
    /// The home space could not take it.
    Conflict(Conflict),
    /// It asked for a space of its own.
    Asked,
}

/// A guest's memory, and the space that holds it.
///
/// The last reference unmaps the memory. So only threads that are in the space may hold one.
pub struct Residence {
    stay: Stay,
    memory: Arc<Memory>,
    apart: Option<Apart>,
}

impl Drop for Residence {
    fn drop(&mut self) {
        if !self.memory.is_admitted() {
            return;
        }
        if !self.stay.close_if_last() {
            self.memory.evict();
        } else if Crew::current().is_some_and(|crew| core::ptr::eq(crew, self.space().crew)) {
            // A space that closes takes its mappings along, but only after the guest's end has been reported.
            self.memory.drop_what_shows(locks::has_description_locks());
        }
    }
}

fn admit(stay: Stay, fixed: Option<&Range<usize>>, apart: Option<Apart>) -> core::result::Result<Residence, Conflict> {
    stay.0.layout.admit(fixed).map(|memory| Residence { stay, memory, apart })
}

impl Residence {
    /// For a task in the home space that has yet to call exec.
    pub fn empty() -> Self {
        home().users.lock().count += 1;
        Self { stay: Stay(home().clone()), memory: Arc::new(Memory::empty()), apart: None }
    }

    /// The space.
    pub fn space(&self) -> &Arc<Space> {
        &self.stay.0
    }

    /// The memory.
    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// Why it is not in the home space, if it is not.
    pub fn apart(&self) -> Option<Apart> {
        self.apart
    }

    /// Copies the guest into a new space. Only a thread that starts there may drop the copy, unless it is alone there.
    pub fn fork(&self) -> Result<Self> {
        let (stay, memory) = self.space().fork(Some(&self.memory))?;
        Ok(Self { stay, memory: memory.ok_or(ENOMEM)?, apart: Some(Apart::Forked) })
    }

    /// The same, with another reason for not being in the home space.
    pub fn because(mut self, why: Apart) -> Self {
        self.apart = Some(why);
        self
    }

    /// Gives up `old`, finds an empty memory for a new program, and moves the running thread there with its key.
    ///
    /// A program that may be fused goes to the home space if its addresses are free there and a key is left. Otherwise
    /// it goes to the first other space that will do, or to a new one.
    pub fn relocate(old: Option<Arc<Self>>, thread: &Thread, fixed: Option<&Range<usize>>, fuse: bool) -> Result<Self> {
        let here = old.as_ref().map_or(home(), |old| old.space()).clone();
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
        sched::migrate(thread, new.space().crew);
        new.memory.key().prepare()?;
        new.memory.key().adopt();
        if fuse && !core::mem::replace(&mut new.space().users.lock().is_public, true) {
            new.space().crew.take_newcomers();
        }
        Ok(new)
    }

    /// Runs `look` in `space` with the key of `memory`, so that guest copies reach that guest, if it still lives there.
    /// Afterwards the running thread is back where it was, with the key of `own`.
    pub fn visit<T>(
        guest: &alloc::sync::Weak<Self>,
        space: &Arc<Space>,
        thread: &Thread,
        own: Option<&Memory>,
        look: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (back, _stay) = (Crew::current().ok_or(ESRCH)?, space.enter().ok_or(ESRCH)?);
        sched::migrate(thread, space.crew);
        let result = guest.upgrade().ok_or(ESRCH).and_then(|guest| {
            guest.memory.key().adopt();
            look()
        });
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
    if let Some(found) =
        candidates.filter_map(|space| space.enter()).find_map(|stay| admit(stay, fixed, Some(why)).ok())
    {
        return Ok(found);
    }
    let (stay, _) = here.0.fork(None)?;
    admit(stay, fixed, Some(why)).map_err(|_| ENOMEM.because("it must be loaded at addresses that Sinter keeps"))
}
