//! What the monitor knows of the pod's network namespace. Its settings are read once, when first needed.

use alloc::collections::BTreeMap;
use core::net::IpAddr;
use core::ops::RangeInclusive;

use linux_raw_sys::net::SOCK_DGRAM;
use sinter_control::options::Local;
use sinter_machine::sys::socket;
use sinter_machine::{Lock, Once};

use super::name;
use crate::fs;
use crate::sched::{self, Crew};

/// For how long an address other than a loopback one is taken to stay, or not to be, the machine's.
const ROUTE_LIFETIME_NS: u64 = 1_000_000_000;
const MOST_ROUTES: usize = 256;

static POD: Once<(Local, &'static Crew)> = Once::new();

/// Says which TCP connections inside the pod skip the kernel, and where threads run that must last as long as the pod.
/// Call it before any guest runs.
pub fn configure(reach: Local, home: &'static Crew) {
    POD.get_or_init(|| (reach, home));
}

pub fn reach() -> Local {
    POD.get().map(|pod| pod.0).unwrap_or_default()
}

pub fn home() -> Option<&'static Crew> {
    POD.get().map(|pod| pod.1)
}

/// The sysctls that the local transports follow.
pub struct Settings {
    pub ephemeral_ports: RangeInclusive<u16>,
    pub most_backlog: usize,
    pub most_datagrams: usize,
}

/// The numbers in a file of `/proc`, or Linux's defaults if it cannot be read.
fn numbers<const N: usize>(path: &str, defaults: [usize; N]) -> [usize; N] {
    let text = fs::read_proc(path).unwrap_or_default();
    let mut words = str::from_utf8(&text).unwrap_or("").split_ascii_whitespace();
    defaults.map(|default| words.next().and_then(|word| word.parse().ok()).unwrap_or(default))
}

/// The caller must hold no lock.
pub fn settings() -> &'static Settings {
    static SETTINGS: Once<Settings> = Once::new();
    SETTINGS.get_or_init(|| {
        let [first, last] = numbers("sys/net/ipv4/ip_local_port_range", [32768, 60999]);
        Settings {
            ephemeral_ports: first as u16..=last as u16,
            most_backlog: numbers("sys/net/core/somaxconn", [4096])[0],
            most_datagrams: numbers("sys/net/unix/max_dgram_qlen", [10])[0],
        }
    })
}

/// How many connections a listener holds that asked for `backlog`.
pub fn backlog_limit(backlog: i32) -> usize {
    (backlog as u32 as usize).min(settings().most_backlog) + 1
}

/// The address from which the kernel would connect to `destination`, if that is one of the machine's own.
pub fn own_source_for(destination: IpAddr) -> Option<IpAddr> {
    /// By destination: the answer, and until when it holds if not for ever.
    type Routes = BTreeMap<IpAddr, (Option<IpAddr>, Option<u64>)>;
    static ROUTES: Lock<Routes> = Lock::new(BTreeMap::new());
    let known = ROUTES.lock().get(&destination).copied();
    if let Some((source, expiry)) = known
        && expiry.is_none_or(|expiry| sched::now() < expiry)
    {
        return source;
    }
    let source = ask_for_source(destination).filter(|&source| destination.is_loopback() || source == destination);
    if destination.is_loopback() && source.is_none() {
        return None;
    }
    let expiry = (!destination.is_loopback()).then(|| sched::now() + ROUTE_LIFETIME_NS);
    let mut routes = ROUTES.lock();
    if routes.len() >= MOST_ROUTES {
        routes.clear();
    }
    routes.insert(destination, (source, expiry));
    source
}

/// Connecting a UDP socket looks up the route, and sends nothing.
fn ask_for_source(destination: IpAddr) -> Option<IpAddr> {
    let domain = name::domain_of(destination);
    let probe = socket::open(domain, SOCK_DGRAM, 0).ok()?;
    socket::connect(&probe, &name::from_inet((destination, 9).into(), domain)).ok()?;
    Some(name::to_inet(&socket::own_name(&probe).ok()?, domain)?.ip())
}
