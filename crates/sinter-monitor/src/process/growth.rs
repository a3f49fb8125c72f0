//! Moving a guest that grows large to a space of its own.
//!
//! The task that asks for the memory leaves [work](crate::wait::run_work) for every other task that shares it. Each
//! stops where it next waits or would return to guest code, and its call goes on in the new space.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use super::{Member, Task, all};
use crate::abi::Result;
use crate::abi::errno::{ERESTARTNOINTR, ETIMEDOUT};
use crate::memory::Growth;
use crate::sched::{self, Thread};
use crate::space::{Apart, Residence};
use crate::wait::{self, Until};

/// How often the mover looks for tasks that have started or ended meanwhile.
const LOOK_NS: u64 = 1_000_000;
/// How long tasks stay stopped for one that is in a host call which no signal ends.
const PATIENCE_NS: u64 = 2_000_000_000;

/// One attempt to stop all the tasks that share a residence.
struct Stop {
    residence: Weak<Residence>,
    mover: Arc<Thread>,
    stopped: AtomicUsize,
    is_over: AtomicBool,
}

impl Task {
    /// Moves the task's process to a space of its own if `growth` makes it too large for its present one.
    pub fn make_room(&self, growth: &Growth) -> Result<()> {
        self.move_if_outgrown(self.memory.bytes_added_by(growth))
    }

    pub(super) fn move_if_outgrown(&self, added: usize) -> Result<()> {
        let is_outgrown = self.residence.as_ref().is_some_and(|residence| residence.is_outgrown_by(added));
        if is_outgrown { self.move_apart(Apart::Large) } else { Ok(()) }
    }

    /// Moves the task's process to a space of its own, if it can. This fails only to have the call made again, while
    /// another task moves the process.
    pub fn move_apart(&self, why: Apart) -> Result<()> {
        let Some(residence) = &self.residence else { return Ok(()) };
        let _moving = residence.moving.try_lock().ok_or(ERESTARTNOINTR)?;
        if self.memory.has_moved() {
            return Ok(());
        }
        let stop = Arc::new(Stop {
            residence: Arc::downgrade(residence),
            mover: self.caller.thread.clone(),
            stopped: AtomicUsize::new(0),
            is_over: AtomicBool::new(false),
        });
        let mut asked = Vec::new();
        if stop.await_others(&mut asked).and_then(|()| residence.move_out(&stop.mover, why)).is_err() {
            residence.tolerate();
        }
        for member in asked.iter().chain([&self.member]).filter(|member| stop.concerns(member)) {
            let (space, apart) = (residence.space(), residence.apart());
            let mut resources = member.resources.lock();
            (resources.space, resources.apart) = (space, apart);
        }
        stop.is_over.store(true, SeqCst);
        asked.iter().for_each(|member| member.thread.wake());
        self.renew_tenancy();
        Ok(())
    }
}

impl Stop {
    fn concerns(&self, member: &Member) -> bool {
        member.resources.lock().residence.ptr_eq(&self.residence)
    }

    /// Waits until every reference to the residence but the mover's belongs to a task that has stopped. `asked` gets the
    /// tasks that were asked to, in the order of their addresses.
    fn await_others(self: &Arc<Self>, asked: &mut Vec<Arc<Member>>) -> Result<()> {
        let deadline = sched::now() + PATIENCE_NS;
        while !self.is_complete() {
            let is_new = |member: &Arc<Member>| {
                !Arc::ptr_eq(&member.thread, &self.mover)
                    && self.concerns(member)
                    && asked.binary_search_by_key(&Arc::as_ptr(member), Arc::as_ptr).is_err()
            };
            let new: Vec<_> = all().iter().flat_map(|process| process.members()).filter(is_new).collect();
            for member in &new {
                let (stop, own) = (self.clone(), Arc::downgrade(member));
                member.signals.add_work(Box::new(move || own.upgrade().iter().for_each(|own| stop.join(own))));
            }
            asked.extend(new);
            asked.sort_unstable_by_key(Arc::as_ptr);
            let now = sched::now();
            if now > deadline || self.mover.is_killed() {
                return Err(ETIMEDOUT);
            }
            sched::park(&self.mover, Some(now + LOOK_NS));
        }
        Ok(())
    }

    fn is_complete(&self) -> bool {
        // In this order, for a task may make another just before it stops.
        self.stopped.load(SeqCst) + 1 == self.residence.strong_count()
    }

    /// Keeps the running task, which is `member`, away from its memory until the move is over, and then follows that.
    fn join(&self, member: &Member) {
        // A task that has called exit or exec since it was asked may no longer hold a reference.
        if member.has_left_locks.load(SeqCst) || member.thread.is_killed() || !self.concerns(member) {
            return;
        }
        self.stopped.fetch_add(1, SeqCst);
        if self.is_complete() {
            self.mover.wake();
        }
        let _ = wait::block_until(&member.thread, Until::Done, || self.is_over.load(SeqCst).then_some(()));
        sched::migrate(&member.thread, member.resources().space.scheduler());
    }
}
