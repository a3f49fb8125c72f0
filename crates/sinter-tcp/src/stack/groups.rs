//! MLD (RFC 3810, RFC 2710). A switch that snoops it passes neighbour solicitations only to hosts that report.

use super::Stack;
use super::discovery::{group_mac, solicited_node};
use crate::wire::{Envelope, Packet};
use crate::{MILLISECOND, Micros, NEVER, Resolution, SECOND};
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv6Addr};
use smoltcp::wire::{Icmpv6Message, Icmpv6Packet, IpProtocol};

const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x16);
/// The hop-by-hop header of every report: ICMPv6 follows, the router alert for MLD, and padding.
const ROUTER_ALERT: [u8; 8] = [58, 0, 5, 2, 0, 0, 1, 0];
const V1_QUERY_BYTES: usize = 24;
const V1_REPORT: u8 = 131;
const V2_REPORT: u8 = 143;
/// The types of a record: the answer to a query, and the news of a join.
const MODE_IS_EXCLUDE: u8 = 2;
const CHANGE_TO_EXCLUDE: u8 = 4;
/// Queries that come within this time get one answer.
const ANSWER_DELAY: Micros = 10 * MILLISECOND;

/// The reports that are to be sent.
pub struct Reports {
    pub due: Micros,
    /// How many more times the joins are announced.
    announcements: u8,
    /// Whether the last query was of version 1.
    is_v1: bool,
}

impl Reports {
    pub const NONE: Self = Self { due: NEVER, announcements: 0, is_v1: false };
}

impl Stack {
    /// Announces the multicast groups of the stack's IPv6 addresses. The owner calls it when the link has come up.
    pub fn join_groups(&mut self, now: Micros) {
        if self.config.resolution == Resolution::Own && self.own_ipv6().next().is_some() {
            (self.reports.due, self.reports.announcements) = (now, 2);
        }
    }

    fn own_ipv6(&self) -> impl Iterator<Item = Ipv6Addr> {
        self.config.interface.addresses.iter().filter_map(|own| match own.address {
            IpAddr::V4(_) => None,
            IpAddr::V6(address) => Some(address),
        })
    }

    /// Takes the packet if it is a query.
    pub(super) fn receive_query(&mut self, packet: &Packet) -> Option<()> {
        let Envelope { source: IpAddr::V6(source), destination: IpAddr::V6(to), hop_limit: 1, .. } = packet.envelope
        else {
            return None;
        };
        let icmp = Icmpv6Packet::new_unchecked(packet.payload);
        let group = Ipv6Addr::from(*packet.payload.get(8..)?.first_chunk::<16>()?);
        let is_query = icmp.msg_type() == Icmpv6Message::MldQuery && source.is_unicast_link_local();
        if !is_query || !icmp.verify_checksum(&source, &to) {
            return None;
        }
        if self.own_ipv6().any(|own| group.is_unspecified() || group == solicited_node(own)) {
            self.reports.due = self.reports.due.min(self.shared.now + ANSWER_DELAY);
            self.reports.is_v1 = packet.payload.len() == V1_QUERY_BYTES;
        }
        Some(())
    }

    pub(super) fn send_reports(&mut self) {
        let record = if self.reports.announcements > 0 { CHANGE_TO_EXCLUDE } else { MODE_IS_EXCLUDE };
        self.reports.announcements = self.reports.announcements.saturating_sub(1);
        self.reports.due = if self.reports.announcements > 0 { self.shared.now + SECOND } else { NEVER };
        for group in self.own_ipv6().map(solicited_node).collect::<Vec<_>>() {
            if self.reports.is_v1 {
                self.send_report(group, &[V1_REPORT, 0, 0, 0, 0, 0, 0, 0], group);
            } else {
                self.send_report(ALL_ROUTERS, &[V2_REPORT, 0, 0, 0, 0, 0, 0, 1, record, 0, 0, 0], group);
            }
        }
    }

    /// Sends the message that consists of `front` and `group`.
    fn send_report(&mut self, to: Ipv6Addr, front: &[u8], group: Ipv6Addr) {
        let from = self.own_ipv6().find(Ipv6Addr::is_unicast_link_local).unwrap_or(Ipv6Addr::UNSPECIFIED);
        let mut message = [front, &group.octets()].concat();
        Icmpv6Packet::new_unchecked(&mut message).fill_checksum(&from, &to);
        let envelope = Envelope {
            source_mac: self.config.interface.mac,
            destination_mac: group_mac(to),
            source: from.into(),
            destination: to.into(),
            hop_limit: 1,
            traffic_class: 0,
        };
        let headers = envelope.headers(IpProtocol::HopByHop, ROUTER_ALERT.len() + message.len(), None);
        self.shared.outbox.post([headers.bytes(), &ROUTER_ALERT, &message]);
    }
}
