//! A device whose work arrives in memory, so that workers can look for it without a host call.

use sinter_machine::Once;

use super::scheduler::pod;
use super::{Worker, mailbox, worker};

/// Every worker that is awake polls the device. Its methods run on any stack, with no lock held, and must not wait.
pub trait Device: Sync {
    /// Takes in what has come, and sends what was put off. `worker` is a number that tells a space's workers apart.
    fn poll(&self, worker: usize);

    /// Sees to it that new work will wake some worker through its reactor. False if there is work already.
    fn prepare_sleep(&self) -> bool;
}

static DEVICE: Once<&'static dyn Device> = Once::new();

/// Gives the pod its one device.
pub fn attach(device: &'static dyn Device) {
    DEVICE.get_or_init(|| device);
    pod().add_device();
}

/// Whether nobody in the caller's space would be woken by a host event, as all its workers look for themselves.
pub fn is_only_polled() -> bool {
    worker::current().is_some_and(|worker| worker.space().needs_polling() && !pod().has_ranks())
}

#[inline(always)]
pub(super) fn poll(worker: &Worker) {
    DEVICE.get().inspect(|device| device.poll(worker.queue_index()));
    mailbox::poll(worker.space());
}

/// Whether the calling worker may stop polling.
pub(super) fn prepare_sleep() -> bool {
    DEVICE.get().is_none_or(|device| device.prepare_sleep())
}
