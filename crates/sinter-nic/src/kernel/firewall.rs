//! Whether the network namespace has filter rules, which a packet that XDP takes would skip.

use super::netlink::{Attributes, Message, Request, Socket};
use crate::error::{Error, Step};
use crate::sys;
use alloc::format;
use alloc::string::String;
use core::ffi::CStr;
use linux_raw_sys::netlink::NLM_F_DUMP;
use rustix::event::epoll::EventFlags;
use rustix::fd::OwnedFd;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

// From linux/netfilter/nf_tables.h.
const GET_CHAIN: u32 = 10 << 8 | 4;
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_USE: u16 = 6;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const FAMILY_ARP: u8 = 3;
const HOOK_FORWARD: u32 = 2;
const POLICY_DROP: u32 = 0;
const GROUP_NFTABLES: u32 = 7;

/// How often the tables of iptables-legacy are listed. The kernel sends no news of those.
const LEGACY_PERIOD: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// The most notifications that one call takes in.
const NOTIFICATION_BATCH: usize = 256;

const LEGACY_LISTS: [&CStr; 2] = [c"/proc/thread-self/net/ip_tables_names", c"/proc/thread-self/net/ip6_tables_names"];

/// Looks out for filter rules. Dropping it takes it out of its epoll set.
pub struct Watch {
    /// Absent if the kernel has no nfnetlink.
    changes: Option<Socket>,
    timer: OwnedFd,
}

impl Watch {
    /// Has the epoll set `wake` become readable when it is time to [check](Self::check). It fails if there are rules now.
    pub fn begin(wake: &OwnedFd) -> Result<Self, Error> {
        let changes = match Socket::open(Some(NETFILTER), 1 << (GROUP_NFTABLES - 1)) {
            Err(Errno::PROTONOSUPPORT) => None,
            other => Some(other.privileged_step("listen to the firewall's changes")?),
        };
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags).step("create a timer")?;
        let every = Itimerspec { it_interval: LEGACY_PERIOD, it_value: LEGACY_PERIOD };
        time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &every).step("set a timer")?;
        sys::watch(wake, &timer, EventFlags::empty()).step("watch a timer")?;
        changes.iter().try_for_each(|it| sys::watch(wake, it.fd(), EventFlags::empty())).step("watch the firewall")?;
        refuse_filters(true, true).map(|()| Self { changes, timer })
    }

    /// Fails if there are rules by now, or if that cannot be told.
    pub fn check(&mut self) -> Result<(), Error> {
        let is_news = |socket: &mut Socket| !matches!(socket.read(), Err(Errno::AGAIN));
        let news = (0..NOTIFICATION_BATCH).take_while(|_| self.changes.as_mut().is_some_and(is_news)).count();
        refuse_filters(news > 0, rustix::io::read(&self.timer, &mut [0; 8]).is_ok())
    }
}

/// Fails for a chain or table that may filter the host's own TCP and UDP.
fn refuse_filters(of_nftables: bool, of_legacy: bool) -> Result<(), Error> {
    let mut found = if of_nftables { nftables_filter().privileged_step("read the firewall's chains")? } else { None };
    for list in LEGACY_LISTS.into_iter().filter(|_| of_legacy) {
        found = found.or(legacy_filter(list).step("list the tables of iptables-legacy")?);
    }
    found.map_or(Ok(()), |filter| Err(Error::Firewall(filter)))
}

fn nftables_filter() -> Result<Option<String>, Errno> {
    let all_families = [0_u8; 4];
    let request = Request::new(GET_CHAIN, NLM_F_DUMP, &all_families);
    match Socket::open(Some(NETFILTER), 0).and_then(|mut socket| socket.ask(request, filtering_chain)) {
        // The kernel has no nfnetlink, or no nftables.
        Err(Errno::PROTONOSUPPORT | Errno::INVAL) => Ok(None),
        chains => Ok(chains?.into_iter().next()),
    }
}

fn filtering_chain(message: &Message) -> Option<String> {
    let ([family, ..], chain) = message.parse::<[u8; 4]>()?;
    let number = |list: Attributes, kind| list.value(kind).map(u32::from_be_bytes);
    let text = |kind| Some(CStr::from_bytes_until_nul(chain.bytes(kind)?).ok()?.to_string_lossy());
    let hook = number(Attributes(chain.bytes(CHAIN_HOOK)?), HOOK_NUMBER)?;
    // Nothing can jump to a base chain, so its uses are its rules.
    let can_drop = number(chain, CHAIN_POLICY) == Some(POLICY_DROP) || number(chain, CHAIN_USE) != Some(0);
    let applies = family != FAMILY_ARP && hook != HOOK_FORWARD && text(CHAIN_TYPE)? != "nat";
    let (name, table) = (text(CHAIN_NAME)?, text(CHAIN_TABLE)?);
    (can_drop && applies).then(|| format!("the chain {name:?} of the table {table:?}"))
}

/// The monitor may not read these tables' rules, so a table counts even if it is empty.
fn legacy_filter(list: &CStr) -> Result<Option<String>, Errno> {
    let file = match fs::openat(fs::CWD, list, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(None),
        Err(Errno::ACCESS) => return Ok(Some("any tables of iptables-legacy, which only root can list".into())),
        other => other?,
    };
    let mut names = [0; 256];
    let length = rustix::io::read(file, &mut names)?;
    let names = String::from_utf8_lossy(&names[..length]);
    Ok(names.lines().find(|&name| name != "nat").map(|name| format!("the table {name:?} of iptables-legacy")))
}
