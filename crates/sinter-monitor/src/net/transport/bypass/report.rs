//! The link in `sinter stats`: its mode, and what was dropped on it.

use alloc::string::ToString;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::report::{Nic, NicDrops};

use super::Bypass;

impl Bypass {
    /// The link's state and totals.
    pub fn report(&self) -> Nic {
        let mut drops = NicDrops { datagram_overflow: self.datagram_overflows.load(Relaxed), ..NicDrops::default() };
        for queue in &self.queues {
            let (received, sent) = queue.dropped();
            let stack = queue.look(|state| state.stack.counters());
            drops.receive_overflow += received;
            drops.invalid += stack.frames_rejected;
            drops.not_allowed += stack.peers_refused;
            drops.listen_overflow += stack.listen_overflows;
            drops.datagram_overflow += stack.datagram_overflows;
            drops.no_neighbour += stack.no_neighbour;
            drops.send_failed += sent + stack.outbox_overflows;
        }
        drops.send_failed += self.unsent_datagrams.load(Relaxed);
        let properties = self.link.lock().properties();
        Nic {
            mode: properties.mode.to_string(),
            queues: self.queues.len() as u32,
            mtu: properties.mtu as u32,
            drops,
            kernel_ports: self.given_up.lock().iter().copied().collect(),
            withdrawn: self.withdrawal.get().cloned(),
        }
    }
}
