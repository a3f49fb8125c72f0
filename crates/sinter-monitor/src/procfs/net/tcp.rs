//! `/proc/net/tcp` and `tcp6`: the host's lines, then those of the connections that the kernel does not know of.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use crate::net::tcp::{self, Listed};

/// Linux pads the lines for IPv4 to this.
const LINE_WIDTH: usize = 149;

/// Linux prints each 32 bits of an address as the number that they are in memory.
fn address(address: SocketAddr, is_ipv6: bool) -> String {
    let octets = match address.ip() {
        IpAddr::V4(ip) if is_ipv6 => ip.to_ipv6_mapped().octets().to_vec(),
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let bytes = octets.chunks(4).flat_map(|word| word.iter().rev());
    format!("{}:{:04X}", bytes.map(|byte| format!("{byte:02X}")).collect::<String>(), address.port())
}

fn line(slot: usize, Listed { ends, is_ipv6, status, uid, inode }: Listed) -> String {
    let ([own, peer], state) = (ends.map(|end| address(end, is_ipv6)), status.state as u8);
    let queues = format!("{:08X}:{:08X}", status.unacknowledged, status.unread);
    let line = format!(
        "{slot:4}: {own} {peer} {state:02X} {queues} 00:00000000 00000000 {uid:5}        0 {inode} 1 \
         0000000000000000 20 0 0 10 -1"
    );
    format!("{line:<0$}\n", if is_ipv6 { 0 } else { LINE_WIDTH })
}

/// A listener's line, with the connections that `waiting` has for its inode added to its queue.
fn with_waiting(line: &[u8], waiting: &[(u64, usize)]) -> Option<Vec<u8>> {
    let line = str::from_utf8(line).ok()?;
    let mut fields = line.split_ascii_whitespace();
    let (queues, inode) = (fields.nth(4)?, fields.nth(4)?.parse::<u64>().ok()?);
    let (_, more) = waiting.iter().find(|(listener, _)| *listener == inode)?;
    let (sent, received) = queues.split_once(':')?;
    let amended = format!(" {sent}:{:08X} ", usize::from_str_radix(received, 16).ok()? + more);
    Some(line.replacen(&format!(" {queues} "), &amended, 1).into_bytes())
}

pub(super) fn amend(host: Vec<u8>, is_ipv6: bool) -> Vec<u8> {
    let (waiting, lines) = (tcp::waiting_clients(), host.split_inclusive(|&byte| byte == b'\n'));
    let mut text: Vec<u8> =
        lines.flat_map(|line| with_waiting(line, &waiting).unwrap_or_else(|| line.to_vec())).collect();
    let first_slot = text.iter().filter(|&&byte| byte == b'\n').count().saturating_sub(1);
    let own = tcp::list().into_iter().filter(|end| end.is_ipv6 == is_ipv6);
    text.extend((first_slot..).zip(own).flat_map(|(slot, end)| line(slot, end).into_bytes()));
    text
}
