//! Knowing without a host call that a descriptor has had no event.
//!
//! A multishot poll on a ring with `IORING_SETUP_DEFER_TASKRUN` does nothing by itself when its file is woken. The kernel
//! only sets `IORING_SQ_TASKRUN` in shared memory, before the call that caused the event returns, and leaves the rest
//! until the ring's thread next enters it. It sends that thread no signal, so it interrupts no host call.

use core::sync::atomic::Ordering::Acquire;

use linux_raw_sys::general::POLLIN;
use linux_raw_sys::io_uring::{
    IORING_CQE_F_MORE, IORING_POLL_ADD_MULTI, IORING_SETUP_DEFER_TASKRUN, IORING_SETUP_SINGLE_ISSUER,
    IORING_SETUP_TASKRUN_FLAG, IORING_SQ_TASKRUN, io_uring_op, io_uring_sqe,
};

use super::batch::Ring;
use crate::errno::EIO;
use crate::{HostFd, Result};

/// A flag that is raised whenever a descriptor becomes readable. Only the host thread that made it can lower it.
pub struct EventFlag(Ring);

impl EventFlag {
    /// One that is low, whatever `watched` holds now. Fails where io_uring is denied, or older than Linux 6.6.
    pub fn new(watched: &HostFd) -> Result<Self> {
        let mut ring = Ring::with(IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_TASKRUN_FLAG)?;
        // SAFETY: zeroes must be valid for every field, and all are integers.
        let mut poll: io_uring_sqe = unsafe { core::mem::zeroed() };
        (poll.opcode, poll.fd, poll.len) =
            (io_uring_op::IORING_OP_POLL_ADD as u8, watched.number(), IORING_POLL_ADD_MULTI);
        poll.__bindgen_anon_3.poll32_events = POLLIN;
        // SAFETY: the entry must point at no memory, and a poll has no buffer.
        unsafe { ring.submit(poll) }?;
        let mut flag = Self(ring);
        flag.lower().map(|()| flag)
    }

    /// Whether an event may have come since the flag was last lowered.
    #[inline]
    pub fn is_raised(&self) -> bool {
        // A poll that has ended, as it does with its thread, leaves a completion.
        self.0.flags().load(Acquire) & IORING_SQ_TASKRUN != 0 || self.0.has_completions()
    }

    /// Lowers the flag. After a failure it is of no more use.
    pub fn lower(&mut self) -> Result<()> {
        self.0.enter(0, 0)?;
        let mut goes_on = true;
        self.0.take_completions(|completion| goes_on &= completion.flags & IORING_CQE_F_MORE != 0);
        if goes_on { Ok(()) } else { Err(EIO) }
    }
}
