//! Memory in which another monitor posts work for a space. Only the workers of spaces that use it look there.
//!
//! A space's list is held while its mailboxes deliver, so it comes before every lock that a wake-up takes.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use sinter_machine::sys::{event, process};
use sinter_machine::{HostFd, Lock, clock};

use super::scheduler::pod;
use super::{Scheduler, Space, worker};

/// A space with more mailboxes than this stops polling those that are idle.
const ALWAYS_POLLED: usize = 8;

/// Its methods run on any stack, and must not wait.
pub trait Mailbox: Send + Sync {
    /// Delivers what has been posted. If it `may_park`, it can see to it that every post is a host event, and return false.
    /// It is then not polled until it is added again.
    fn poll(&self, may_park: bool) -> bool;

    /// Sees to it that the next post is a host event. False if there is one to deliver already.
    fn prepare_sleep(&self) -> bool;
}

/// Those of one space.
#[derive(Default)]
pub(super) struct Mailboxes {
    polled: Lock<Vec<Weak<dyn Mailbox>>>,
    /// The doorbells of other monitors that its workers have yet to ring.
    owed: Lock<Vec<Arc<HostFd>>>,
}

impl Scheduler {
    /// Has its workers poll a mailbox for as long as that exists. They must watch its doorbell too.
    pub fn add_mailbox(&self, mailbox: Weak<dyn Mailbox>) {
        let mut list = self.mailboxes.polled.lock();
        if !list.iter().any(|other| Weak::ptr_eq(other, &mailbox)) {
            list.push(mailbox);
        }
        self.space().set_has_mailboxes(true);
    }

    /// Has the caller's scheduler poll its mailboxes too. They stay for the space that gets this scheduler next.
    pub(super) fn hand_over_mailboxes(&self) {
        let list = self.mailboxes.polled.lock().clone();
        Self::current().inspect(|heir| list.into_iter().for_each(|mailbox| heir.add_mailbox(mailbox)));
    }
}

/// The CPU on which the pod runs, if it has only one.
pub fn only_cpu() -> Option<u32> {
    (pod().settings.cpus == 1).then(process::cpu_and_node)?.ok().map(|[cpu, _]| cpu)
}

/// Rings the doorbell of a monitor on the same CPU, once the running thread's worker has finished its batch. The host
/// would switch to that monitor at once.
pub fn ring_later(doorbell: Arc<HostFd>) {
    match worker::current().filter(|worker| !worker.is_in_call()) {
        Some(worker) => {
            worker.space().driver.mailboxes.owed.lock().push(doorbell);
            worker.defer_ring(clock::rough(), worker::perform);
        }
        None => event::ring_shared(&doorbell),
    }
}

/// Rings the doorbells that were put off.
pub(super) fn ring_owed(space: &Space) {
    let next = || space.driver.mailboxes.owed.lock().pop();
    core::iter::from_fn(next).for_each(|doorbell| event::ring_shared(&doorbell));
}

/// Says that the running thread has posted to another monitor on the same CPU.
#[inline]
pub fn note_post() {
    worker::current().inspect(|worker| worker.note_post());
}

/// Delivers what has been posted for the caller's space.
#[inline]
pub fn poll_now() {
    worker::current().inspect(|worker| poll(worker.space()));
}

#[inline]
pub(super) fn poll(space: &Space) {
    if space.has_mailboxes() {
        visit(space, |mailbox, count| mailbox.poll(count > ALWAYS_POLLED));
    }
}

/// Whether the space may stop polling.
pub(super) fn prepare_sleep(space: &Space) -> bool {
    let mut is_quiet = true;
    if space.has_mailboxes() {
        visit(space, |mailbox, _| {
            is_quiet &= mailbox.prepare_sleep();
            true
        });
    }
    is_quiet
}

/// Gives `stays` each mailbox, and how many there are.
#[inline(never)]
fn visit(space: &Space, mut stays: impl FnMut(&dyn Mailbox, usize) -> bool) {
    let mut list = space.driver.mailboxes.polled.lock();
    let count = list.len();
    list.retain(|mailbox| mailbox.upgrade().is_some_and(|mailbox| stays(&*mailbox, count)));
    if list.is_empty() {
        space.set_has_mailboxes(false);
    }
}
