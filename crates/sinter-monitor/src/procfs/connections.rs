//! `/proc/net/tcp` and `tcp6`: the host's lines, then those of the connections that the kernel does not know of.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use linux_raw_sys::general::W_OK;

use crate::abi::errno::{EACCES, EINVAL};
use crate::abi::{Result, Stat};
use crate::file::OpenFile;
use crate::fs::{self, Node};
use crate::identity::Caller;
use crate::net::tcp::{self, Listed};

/// Linux pads the lines for IPv4 to this.
const LINE_WIDTH: usize = 149;

pub(super) struct Connections {
    /// The host's file.
    pub(super) host: OpenFile,
    pub(super) is_ipv6: bool,
}

impl Connections {
    /// Linux prints each 32 bits of an address as the number that they are in memory.
    fn address(&self, address: SocketAddr) -> String {
        let octets = match address.ip() {
            IpAddr::V4(ip) if self.is_ipv6 => ip.to_ipv6_mapped().octets().to_vec(),
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let bytes = octets.chunks(4).flat_map(|word| word.iter().rev());
        format!("{}:{:04X}", bytes.map(|byte| format!("{byte:02X}")).collect::<String>(), address.port())
    }

    fn line(&self, slot: usize, Listed { ends, status, uid, inode, .. }: Listed) -> String {
        let ([own, peer], state) = (ends.map(|end| self.address(end)), status.state as u8);
        let queues = format!("{:08X}:{:08X}", status.unacknowledged, status.unread);
        let line = format!(
            "{slot:4}: {own} {peer} {state:02X} {queues} 00:00000000 00000000 {uid:5}        0 {inode} 1 \
             0000000000000000 20 0 0 10 -1"
        );
        format!("{line:<0$}\n", if self.is_ipv6 { 0 } else { LINE_WIDTH })
    }
}

impl Node for Connections {
    fn stat(&self) -> Stat {
        self.host.file.stat().unwrap_or_default()
    }

    fn path(&self) -> Vec<u8> {
        self.host.file.link_text()
    }

    fn check_open(&self, _: &Caller, access: u32) -> Result<()> {
        if access & W_OK == 0 { Ok(()) } else { Err(EACCES) }
    }

    fn contents(&self, caller: &Caller) -> Result<Vec<u8>> {
        let host = self.host.file.host_fd().ok_or(EINVAL)?;
        let mut text = fs::as_caller(caller, None, || fs::by_descriptor(host, fs::read_all))?;
        let first_slot = text.iter().filter(|&&byte| byte == b'\n').count().saturating_sub(1);
        let local = tcp::list().into_iter().filter(|end| end.is_ipv6 == self.is_ipv6);
        text.extend((first_slot..).zip(local).flat_map(|(slot, end)| self.line(slot, end).into_bytes()));
        Ok(text)
    }
}
