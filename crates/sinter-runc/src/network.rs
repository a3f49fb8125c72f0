//! A container's network namespace.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink};
use sinter::{Context, Error, Result};

use crate::process::Process;

const HEADER_BYTES: usize = 16;
/// `struct nfgenmsg`.
const FAMILY_BYTES: usize = 4;
/// The attribute `NFTA_CHAIN_TYPE`, with its length and the value `nat`.
const NAT_TYPE: &[u8] = b"\x08\0\x07\0nat\0";

fn has_legacy_table() -> bool {
    let tables = ["ip", "ip6"].map(|it| std::fs::read_to_string(format!("/proc/thread-self/net/{it}_tables_names")));
    tables.iter().flatten().any(|names| names.lines().any(|name| name == "nat"))
}

fn has_nftables_chain() -> io::Result<bool> {
    let socket = match rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::NETFILTER)) {
        Err(rustix::io::Errno::PROTONOSUPPORT) => return Ok(false),
        other => other?,
    };
    let mut request = [0; HEADER_BYTES + FAMILY_BYTES];
    request[0] = request.len() as u8;
    request[4..6].copy_from_slice(&[libc::NFT_MSG_GETCHAIN as u8, libc::NFNL_SUBSYS_NFTABLES as u8]);
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_le_bytes());
    rustix::net::send(&socket, &request, SendFlags::empty())?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        let (length, _) = rustix::net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while let [a, b, c, d, _, subsystem, ..] = *rest {
            // The end of the list, or the error of a kernel without nftables.
            if subsystem != libc::NFNL_SUBSYS_NFTABLES as u8 {
                return Ok(false);
            }
            let length = (u32::from_le_bytes([a, b, c, d]) as usize).next_multiple_of(4).max(HEADER_BYTES);
            let (message, after) = rest.split_at(length.min(rest.len()));
            if message.windows(NAT_TYPE.len()).step_by(4).any(|bytes| bytes == NAT_TYPE) {
                return Ok(true);
            }
            rest = after;
        }
    }
}

/// Runs `work` on a thread that is in the network namespace of `member`.
fn inside<T: Send>(member: Process, step: &str, work: fn() -> io::Result<T>) -> Result<T> {
    let namespace = member.namespace("net")?;
    let body =
        || rustix::thread::move_into_link_name_space(namespace.as_fd(), None).map_err(Into::into).and_then(|()| work());
    std::thread::scope(|scope| scope.spawn(body).join().unwrap_or_else(|it| std::panic::resume_unwind(it)))
        .context(step)
}

/// Fails if there is a NAT table or chain, which a pod that bypasses the kernel would skip.
pub fn refuse_nat(member: Process) -> Result<()> {
    if inside(member, "cannot read the pod's firewall rules", || Ok(has_legacy_table() || has_nftables_chain()?))? {
        return Err(Error::new(
            "sinter.nic would skip the pod's NAT rules, and so a sidecar behind them; leave it out",
        ));
    }
    Ok(())
}

/// Brings up the loopback interface, as runc does in a namespace that it has made and `libcontainer` does not.
pub fn raise_loopback(member: Process) -> Result<()> {
    inside(member, "cannot bring up the loopback interface", || {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        let mut ifr_name = [0; libc::IFNAMSIZ];
        ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
        let request =
            libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as i16 } };
        // SAFETY: the call only reads the `ifreq`, of which it uses the name and the flags.
        let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    })
}
