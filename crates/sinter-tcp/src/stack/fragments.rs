//! Cutting long datagrams into IP fragments, and putting those that arrive together.

use crate::ranges::Ranges;
use crate::wire::{Envelope, Fragment, Packet};
use crate::{Micros, SECOND};
use alloc::vec::Vec;
use core::net::IpAddr;
use smoltcp::wire::IpProtocol;

/// The most payload of an IPv4 packet.
const MAX_PAYLOAD_V4: usize = 65515;
const MAX_PAYLOAD_V6: usize = 65535;
const MAX_PARTIAL: usize = 16;
const LIFETIME: Micros = 30 * SECOND;

pub fn max_payload(address: IpAddr) -> usize {
    if address.is_ipv4() { MAX_PAYLOAD_V4 } else { MAX_PAYLOAD_V6 }
}

/// Passes `send` the parts of each frame that it takes to carry `header` and `body`.
pub fn split(
    envelope: &Envelope,
    protocol: IpProtocol,
    header: &[u8; 8],
    body: &[u8],
    mtu: u16,
    id: u32,
    mut send: impl FnMut([&[u8]; 3]),
) {
    let (total, (whole, step)) = (header.len() + body.len(), envelope.room(mtu));
    if total <= whole {
        return send([envelope.headers(protocol, total, None).bytes(), header, body]);
    }
    for offset in (0..total).step_by(step) {
        let end = total.min(offset + step);
        let headers = envelope.headers(protocol, end - offset, Some(Fragment { id, offset, more: end < total }));
        let part = &body[offset.saturating_sub(header.len())..end - header.len()];
        send([headers.bytes(), if offset == 0 { header } else { &[] }, part]);
    }
}

struct Partial {
    key: (IpAddr, IpAddr, IpProtocol, u32),
    started_at: Micros,
    bytes: Vec<u8>,
    present: Ranges,
    length: Option<usize>,
}

/// The datagrams of which some fragments have come, oldest first.
#[derive(Default)]
pub struct Reassembly(Vec<Partial>);

impl Reassembly {
    /// Adds a fragment, and returns the whole payload if this completes it.
    pub fn add(&mut self, packet: &Packet, fragment: Fragment, now: Micros) -> Option<Vec<u8>> {
        let key = (packet.envelope.source, packet.envelope.destination, packet.protocol, fragment.id);
        let (start, end) = (fragment.offset, fragment.offset + packet.payload.len());
        if start == end || end > max_payload(key.0) {
            return None;
        }
        self.0.retain(|partial| now - partial.started_at < LIFETIME);
        let index = self.0.iter().position(|partial| partial.key == key).unwrap_or_else(|| {
            self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_PARTIAL));
            self.0.push(Partial { key, started_at: now, bytes: Vec::new(), present: Ranges::default(), length: None });
            self.0.len() - 1
        });
        let partial = &mut self.0[index];
        // A fragment that starts within another is a copy, or an attempt to rewrite it (RFC 5722).
        if partial.present.around(start as u64).is_some() || !partial.present.insert(start as u64..end as u64) {
            return None;
        }
        partial.bytes.resize(partial.bytes.len().max(end), 0);
        partial.bytes[start..end].copy_from_slice(packet.payload);
        if !fragment.more {
            partial.length = Some(end);
        }
        let complete = partial.present.around(0)?.end == partial.length? as u64;
        complete.then(|| self.0.remove(index).bytes)
    }
}
