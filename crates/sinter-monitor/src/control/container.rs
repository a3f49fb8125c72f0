//! The orders of an OCI runtime.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use sinter_control::container::Order;
use sinter_machine::HostFd;

use crate::process::Container;
use crate::sched::Thread;

/// Carries out an order about the container `id`. An error is in words for the user.
pub(super) fn obey(thread: &Thread, id: String, order: Order, descriptors: Vec<HostFd>) -> Result<(), String> {
    let container = Container::find(&id);
    let outcome = match order {
        Order::Open(policy) => Container::open(id, policy, descriptors),
        Order::Pause => container.map(|container| container.pause(thread)),
        Order::Resume => container.map(|container| container.resume()),
        Order::Stop { all } => container.map(|container| container.stop(all)),
        // A `create` that failed may not have got as far as opening it.
        Order::Close => container.map(|container| container.close(thread)).or(Ok(())),
    };
    outcome.map_err(|errno| format!("the pod refuses the order: {errno:?}"))
}
