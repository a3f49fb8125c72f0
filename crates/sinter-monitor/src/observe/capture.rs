//! The traffic that `tcpdump` cannot see.

use alloc::vec::Vec;

use sinter_control::watch::{Captured, Traffic};

use super::{Tap, time_of_day};

/// Local TCP streams, which [`Flow`](super::Flow) records, and the frames of the bypass link.
pub static TAP: Tap<Captured> = Tap::off();

/// Records an Ethernet frame that the bypass link sent or received, given in pieces.
#[inline]
pub fn frame<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) {
    if TAP.is_on() {
        let mut bytes = Vec::new();
        pieces.into_iter().for_each(|piece| bytes.extend_from_slice(piece));
        record(bytes.len(), Traffic::Frame(bytes));
    }
}

#[cold]
pub(super) fn record(heap_bytes: usize, traffic: Traffic) {
    TAP.record(&Captured { time_ns: time_of_day(), traffic }, heap_bytes);
}
