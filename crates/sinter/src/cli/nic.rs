//! The options and the figures of `--nic`.

use std::net::IpAddr;

use clap::Args;
use sinter_control::options::NicMode;
use sinter_control::report::{Nic, NicDrops};

use super::options::{Choices, address, choice};
use super::table::{Table, cell};
use crate::text::printable;

pub const MODE: Choices<NicMode> =
    &[("auto", NicMode::Auto), ("copy", NicMode::Copy), ("generic", NicMode::Generic), ("shared", NicMode::Shared)];

// How a link is used. A doc comment here would become the summary of each command that has these options.
#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
pub struct NicOptions {
    /// The only peers that reach the pod through --nic, and so skip the firewall; may repeat
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    pub nic_allow: Vec<(IpAddr, u8)>,
    /// How to use the interface: the fastest way, with a copy, above the driver, or without XDP [default: auto]
    #[arg(long, value_name = "MODE", value_parser = choice(MODE))]
    pub nic_mode: Option<NicMode>,
}

impl NicOptions {
    /// These options, with those that were left out taken from `other`.
    pub fn or(self, other: Self) -> Self {
        let nic_allow = if self.nic_allow.is_empty() { other.nic_allow } else { self.nic_allow };
        Self { nic_allow, nic_mode: self.nic_mode.or(other.nic_mode) }
    }

    /// The arguments that give these options.
    pub fn arguments(&self) -> impl Iterator<Item = String> {
        let mode = MODE.iter().filter(|(_, mode)| Some(*mode) == self.nic_mode);
        let allowed = self.nic_allow.iter().map(|(address, prefix)| format!("--nic-allow={address}/{prefix}"));
        allowed.chain(mode.map(|(word, _)| format!("--nic-mode={word}")))
    }
}

/// Reads a network, or the address of one host.
pub fn network(text: &str) -> Result<(IpAddr, u8), String> {
    let host = text.parse().map(|host: IpAddr| (host, if host.is_ipv4() { 32 } else { 128 }));
    host.or_else(|_| address(text.trim())).map_err(|_| "expected a network, such as 192.0.2.0/24, or an address".into())
}

/// The link's mode and size, in a few words.
pub fn summary(Nic { mode, queues, mtu, .. }: &Nic) -> String {
    format!("{}; queues {queues}, MTU {mtu}", printable(mode))
}

/// The lines of `sinter stats` that say what the link is, and what does not use it.
pub fn heading(nic: &Nic) -> String {
    let ports = Vec::from_iter(nic.kernel_ports.iter().map(u16::to_string)).join(", ");
    let left_out = [
        nic.withdrawn.as_ref().map(|reason| format!("all traffic, since {}", printable(reason))),
        (!ports.is_empty()).then(|| format!("the clients of TCP port {ports}")),
    ];
    let lines = left_out.into_iter().flatten().map(|what| format!("not on the link: {what}\n"));
    format!("link: {}\n", summary(nic)) + &String::from_iter(lines)
}

/// Each reason for a drop, as the JSON names it, with its count.
pub fn each_drop(drops: &NicDrops) -> [(&'static str, u64); 7] {
    [
        ("receive_overflow", drops.receive_overflow),
        ("invalid", drops.invalid),
        ("not_allowed", drops.not_allowed),
        ("listen_overflow", drops.listen_overflow),
        ("datagram_overflow", drops.datagram_overflow),
        ("no_neighbour", drops.no_neighbour),
        ("send_failed", drops.send_failed),
    ]
}

/// The link's drops.
pub fn drops(nic: &Nic) -> Table {
    let mut table = Table::new(&[">DROPPED", "ON THE LINK FOR"]);
    each_drop(&nic.drops).into_iter().for_each(|(reason, count)| table.push([cell(count), cell(reason)]));
    table
}
