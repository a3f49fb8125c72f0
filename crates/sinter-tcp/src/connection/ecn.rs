//! Explicit congestion notification (RFC 3168). As by default on Linux, it is used when the peer that connects asks.

use super::Connection;
use crate::wire::{EcnFlags, Header, Segment};

/// The codepoint ECT(0) of the IP header.
const CAPABLE: u8 = 0b10;

/// The state of a connection that uses ECN.
#[derive(Clone, Copy, Default)]
pub struct Ecn {
    /// Whether a mark has arrived that the peer has yet to act on.
    echoing: bool,
    /// Whether the peer has yet to be told that the window was reduced.
    reduced: bool,
}

impl Connection {
    /// Agrees to ECN if the peer's SYN asks for it.
    pub fn accept_ecn(&mut self, syn: &Header) {
        self.ecn = syn.ecn.is_all().then(Ecn::default);
    }

    /// The flags for any segment but a SYN.
    pub(super) fn ecn_flags(&self) -> EcnFlags {
        if self.ecn.is_some_and(|ecn| ecn.echoing) { EcnFlags::ECE } else { EcnFlags::empty() }
    }

    /// The codepoint and the further flags for data that is sent for the first time. No other packet may be marked.
    pub(super) fn ecn_for_new_data(&self) -> (u8, EcnFlags) {
        match self.ecn {
            None => (0, EcnFlags::empty()),
            Some(ecn) => (CAPABLE, if ecn.reduced { EcnFlags::CWR } else { EcnFlags::empty() }),
        }
    }

    pub(super) fn note_ecn_sent(&mut self, flags: EcnFlags) {
        if let Some(ecn) = &mut self.ecn {
            ecn.reduced &= !flags.contains(EcnFlags::CWR);
        }
    }

    /// Takes the marks of an acceptable segment, which acknowledges `ack`.
    pub(super) fn receive_ecn(&mut self, segment: &Segment, ack: u64) {
        let Some(ecn) = &mut self.ecn else { return };
        ecn.echoing &= !segment.header.ecn.contains(EcnFlags::CWR);
        if segment.met_congestion && !segment.payload.is_empty() {
            self.receiver.ack_due |= !ecn.echoing;
            ecn.echoing = true;
        }
        if segment.header.ecn.contains(EcnFlags::ECE) {
            ecn.reduced |= self.sender.on_congestion_echo(ack);
        }
    }
}
