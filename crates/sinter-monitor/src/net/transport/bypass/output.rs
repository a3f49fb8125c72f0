//! A queue's transmitter, as the stack's link.

use sinter_nic::{SendError, Transmitter};
use sinter_tcp::{Frame, Link, LinkFull};

use crate::observe::capture;

/// The pauses between tries while the link is full. Nothing announces room.
const FIRST_PAUSE_NS: u64 = 20_000;
const LONGEST_PAUSE_NS: u64 = 10_000_000;

pub struct Output {
    transmitter: Transmitter,
    pause_ns: u64,
    /// How many frames the link would not take.
    pub dropped: u64,
}

impl Output {
    pub fn new(transmitter: Transmitter) -> Self {
        Self { transmitter, pause_ns: FIRST_PAUSE_NS, dropped: 0 }
    }

    /// Starts the frames on their way. If any are left, here or in the stack, returns when to try again.
    pub fn flush(&mut self, offered: Result<(), LinkFull>) -> Option<u64> {
        if self.transmitter.flush() && offered.is_ok() {
            return None;
        }
        self.pause_ns = (2 * self.pause_ns).min(LONGEST_PAUSE_NS);
        Some(self.pause_ns / 2)
    }
}

impl Link for Output {
    #[inline]
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), LinkFull> {
        let [headers, payload @ ..] = &frame.parts;
        let result = match frame.segmentation {
            None => self.transmitter.send(&frame.parts),
            Some(how) => self.transmitter.send_segmented(headers, payload, how.segment_size),
        };
        match result {
            Ok(()) => capture::frame(frame.parts),
            Err(SendError::Full) => return Err(LinkFull),
            // The frame is lost, as on a cut wire. The user has been told that the link is down.
            Err(SendError::Down | SendError::Invalid) => self.dropped += 1,
        }
        self.pause_ns = FIRST_PAUSE_NS;
        Ok(())
    }
}
