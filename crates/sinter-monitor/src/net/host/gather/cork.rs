//! `TCP_CORK`. Most corks come out again after a few small sends, which the outbox joins just as well. So the kernel is
//! told of one only if it gets bytes, or any other call, while the cork is in.

use linux_raw_sys::net::{SOL_TCP, TCP_CORK};
use sinter_machine::sys::socket;

use super::round::Round;
use super::{HostSocket, State};
use crate::host::batch;

impl HostSocket {
    /// Puts in a cork where there was none, or takes it out. False if the caller has to tell the kernel.
    pub fn change_cork(&self, is_in: bool) -> bool {
        let mut state = self.gather.state.lock();
        // Bytes that were sent before the cork must not be held by it.
        let is_done = if is_in {
            self.is_gathering() && state.outbox.is_empty() && !state.has_said_more
        } else {
            state.owes_cork
        };
        if !is_done {
            return false;
        }
        state.owes_cork = is_in;
        drop(state);
        batch::count(1, 0);
        if !is_in && !Round::current().is_some_and(Round::is_busy) {
            self.catch_up();
        }
        true
    }

    /// Tells the kernel of a cork that it does not know of.
    #[inline]
    pub(super) fn pay_cork(&self, state: &mut State) {
        if core::mem::take(&mut state.owes_cork) {
            batch::count(0, 1);
            // Every TCP socket takes this option.
            let _ = socket::set_int(&self.descriptor, SOL_TCP, TCP_CORK, 1);
        }
    }
}
