//! A device whose work arrives in memory, so that workers can look for it without a host call.

use sinter_machine::Once;

use super::standing::is_mixed;
use super::{Crew, tick};

/// Every worker that is awake polls the device. Its methods run on any stack, with no lock held, and must not wait.
pub trait Device: Sync {
    /// Takes in what has come, and sends what was put off. `lane` is a number that tells a space's workers apart.
    fn poll(&self, lane: usize);

    /// Sees to it that new work will wake some worker through its reactor. False if there is work already.
    fn prepare_sleep(&self) -> bool;
}

static DEVICE: Once<&'static dyn Device> = Once::new();

/// Gives the pod its one device.
pub fn attach(device: &'static dyn Device) {
    DEVICE.get_or_init(|| device);
    tick::ensure();
}

/// Has the calling worker poll the device within a tick, even if its thread never waits.
#[inline]
pub fn poll_soon() {
    tick::ensure();
}

/// Polls the device now, for a thread that is about to look at many sockets. It must hold no lock.
#[inline]
pub fn poll_now() {
    if exists() {
        super::lane::current().inspect(|lane| poll(lane.index));
    }
}

/// Whether nobody in the caller's space would be woken by a host event, as all its workers look for themselves.
pub fn is_only_polled() -> bool {
    Crew::current().is_some_and(Crew::needs_polling) && !is_mixed()
}

#[inline]
pub(super) fn exists() -> bool {
    DEVICE.get().is_some()
}

#[inline]
pub(super) fn poll(lane: usize) {
    DEVICE.get().inspect(|device| device.poll(lane));
}

/// Whether the calling worker may stop polling.
pub(super) fn prepare_sleep() -> bool {
    DEVICE.get().is_none_or(|device| device.prepare_sleep())
}
