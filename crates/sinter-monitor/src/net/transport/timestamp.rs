//! `SO_TIMESTAMP` and its kin, for transports that skip the kernel.

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use linux_raw_sys::general::CLOCK_REALTIME;
use linux_raw_sys::net::{SO_TIMESTAMP_NEW, SO_TIMESTAMP_OLD, SOL_SOCKET};
use sinter_machine::clock;
use sinter_machine::sys::socket::Control;
use zerocopy::IntoBytes;

use crate::abi::{Timespec, Timeval};
use crate::file::OpenFile;

/// Beyond so many, an arrival joins the one before it, as when Linux merges segments.
const MOST_ARRIVALS: usize = 256;

/// The time of day.
pub fn now_ns() -> Option<u64> {
    clock::read(CLOCK_REALTIME as i32).ok()
}

/// The control message of the option `kind`.
pub fn message(kind: u32, time_ns: u64) -> Control<OpenFile> {
    let (coarse, fine) = (Timeval::from_ns(time_ns), Timespec::from_ns(time_ns));
    let data = if matches!(kind, SO_TIMESTAMP_OLD | SO_TIMESTAMP_NEW) { coarse.as_bytes() } else { fine.as_bytes() };
    Control::Plain { level: SOL_SOCKET, kind, data: data.to_vec() }
}

/// When the unread bytes of a stream came. A position counts all the bytes that the stream has ever had.
pub struct Arrivals {
    kind: u32,
    /// Where each arrival ends, and its time. Bytes that came before anybody asked have none.
    times: VecDeque<(u64, Option<u64>)>,
}

impl Arrivals {
    /// Starts, changes or ends the record of a stream that has had `received` bytes.
    pub fn follow(record: &mut Option<Box<Self>>, kind: Option<u32>, received: u64) {
        match kind {
            Some(kind) => {
                record.get_or_insert_with(|| Box::new(Self { kind, times: [(received, None)].into() })).kind = kind
            }
            None => *record = None,
        }
    }

    /// Whatever is new of the stream's `received` bytes has just come. `unread` of them wait.
    #[cold]
    pub fn note(&mut self, received: u64, unread: usize) {
        if self.times.back().is_some_and(|&(end, _)| end >= received) {
            return;
        }
        while self.times.pop_front_if(|(end, _)| *end + unread as u64 <= received).is_some() {}
        self.times.truncate(MOST_ARRIVALS - 1);
        self.times.push_back((received, now_ns()));
    }

    /// The control message for a read that ends at the position `end`. It tells when the last byte came.
    #[cold]
    pub fn message(&self, end: u64) -> Option<Control<OpenFile>> {
        Some(message(self.kind, self.times.iter().find(|&&(own_end, _)| own_end >= end)?.1?))
    }
}
