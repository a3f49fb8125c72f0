//! How many packet buffers each queue gets, and how long they are.

use crate::area::{Area, PAGE_BYTES};
use crate::error::Error;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// What a queue gets where there is room. One flow can fill a queue, however many others there are.
const WANTED: usize = 1664;
/// With fewer, a burst is lost, and a driver that takes its buffers in batches may get none.
const FEWEST: usize = 128;
/// The most address space that a queue's four rings take.
const RINGS_BYTES: usize = 17 * PAGE_BYTES;
/// How much of `ulimit -l` the buffers may take. The user's other processes and rings count against it too.
const LOCKED_PERCENT: usize = 80;
/// What the kernel keeps free at the start of a receive buffer: `XDP_PACKET_HEADROOM`.
const HEADROOM_BYTES: usize = 256;

/// The buffers of one queue. Those for receiving come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffers {
    /// The length of each, a power of two.
    pub bytes: usize,
    pub receive: usize,
    pub transmit: usize,
}

impl Buffers {
    /// Sizes the buffers for an interface. A device that may use them itself gets pages, which every driver takes.
    pub fn plan(name: &str, queues: u32, may_be_zero_copy: bool) -> Result<Self, Error> {
        let bytes = if may_be_zero_copy { PAGE_BYTES } else { PAGE_BYTES / 2 };
        let most = (Area::BYTES / (FEWEST * bytes + RINGS_BYTES)) as u32;
        if queues > most {
            return Err(Error::TooManyQueues { name: name.into(), queues, most });
        }
        let queues = queues as usize;
        let room =
            (Area::BYTES / queues - RINGS_BYTES).min(lockable_bytes().saturating_mul(LOCKED_PERCENT) / 100 / queues);
        let count = WANTED.min(room / PAGE_BYTES * PAGE_BYTES / bytes);
        if count < FEWEST {
            return Err(Error::LockedMemory { kibibytes: queues * FEWEST * bytes / 1024 * 100 / LOCKED_PERCENT });
        }
        let transmit = (count / 4).min(256);
        Ok(Self { bytes, receive: count - transmit, transmit })
    }

    pub fn total_bytes(&self) -> usize {
        (self.receive + self.transmit) * self.bytes
    }

    /// The longest frame that one buffer receives.
    pub fn frame_bytes(&self) -> usize {
        self.bytes - HEADROOM_BYTES
    }
}

fn lockable_bytes() -> usize {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt).map_or(usize::MAX, |bytes| bytes as usize)
}
