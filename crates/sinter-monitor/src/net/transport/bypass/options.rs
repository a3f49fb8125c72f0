//! A socket's options, as the stack takes them.

use alloc::collections::BTreeSet;
use alloc::format;
use core::net::SocketAddr;

use linux_raw_sys::net::{
    IP_TOS, IP_TTL, IPV6_TCLASS, IPV6_UNICAST_HOPS, SOL_IP, SOL_IPV6, SOL_TCP, TCP_DEFER_ACCEPT, TCP_MAXSEG,
};
use sinter_control::report::Transport;
use sinter_machine::Lock;
use sinter_tcp::KeepAlive;

use crate::host::notice;
use crate::net::{Base, Opt, Options};

/// The stack's one congestion control.
pub const CONGESTION: &[u8] = b"cubic";

/// Why a TCP socket with these options cannot use the link.
pub fn needs_kernel(options: &Options) -> Option<&'static str> {
    let other = options.congestion().filter(|&name| name != CONGESTION);
    options
        .needs_kernel(Transport::Bypass)
        .or(other.map(|_| "the socket asks for a congestion control other than CUBIC"))
}

/// Whether a socket may use the link, given why it needs the kernel, if it does. The user hears each reason once.
pub fn allow_bypass(needs_kernel: Option<&'static str>) -> bool {
    static TOLD: Lock<BTreeSet<&str>> = Lock::new(BTreeSet::new());
    let Some(reason) = needs_kernel else { return true };
    if TOLD.lock().insert(reason) {
        notice(format!("some traffic does not bypass the kernel: {reason}"));
    }
    false
}

pub fn for_packets(options: &Options) -> sinter_tcp::Options {
    let byte = |level, name| options.other(level, name).and_then(|value| u8::try_from(value).ok());
    let (defaults, service) = (sinter_tcp::Options::default(), options.given(Opt::TypeOfService).map(|it| it as u8));
    sinter_tcp::Options {
        hop_limit: byte(SOL_IP, IP_TTL).or(byte(SOL_IPV6, IPV6_UNICAST_HOPS)).unwrap_or(defaults.hop_limit),
        traffic_class: service.or(byte(SOL_IP, IP_TOS)).or(byte(SOL_IPV6, IPV6_TCLASS)).unwrap_or(0),
        ..defaults
    }
}

/// `None` if the socket is not to connect to `to` over the link.
pub fn for_client(base: &Base, to: SocketAddr) -> Option<sinter_tcp::Options> {
    let options = base.options.lock().clone();
    let is_refused = to.is_ipv4() && options.get(base.kind, Opt::Ipv6Only) != 0;
    (!is_refused && allow_bypass(needs_kernel(&options))).then(|| for_stream(&options))
}

pub fn for_listener(options: &Options) -> sinter_tcp::Options {
    let seconds = options.other(SOL_TCP, TCP_DEFER_ACCEPT).unwrap_or(0).clamp(0, u16::MAX.into());
    sinter_tcp::Options { defer_accept_s: seconds as u16, ..for_stream(options) }
}

pub fn for_stream(options: &Options) -> sinter_tcp::Options {
    let positive = |option| options.given(option).filter(|&value| value > 0).map(|value| value as u32);
    let seconds = |option, default| positive(option).map_or(default, |value| value as u16);
    let usual = KeepAlive::default();
    sinter_tcp::Options {
        no_delay: options.is_on(Opt::NoDelay),
        cork: options.is_on(Opt::Cork),
        keep_alive: options.is_on(Opt::KeepAlive).then(|| KeepAlive {
            idle_s: seconds(Opt::KeepIdle, usual.idle_s),
            interval_s: seconds(Opt::KeepInterval, usual.interval_s),
            count: positive(Opt::KeepCount).map_or(usual.count, |count| count as u8),
        }),
        user_timeout_ms: positive(Opt::UserTimeout),
        syn_retries: positive(Opt::SynCount).map(|count| count as u8),
        send_buffer: positive(Opt::SendBuffer),
        unsent_limit: positive(Opt::UnsentLowWater),
        receive_buffer: positive(Opt::ReceiveBuffer),
        low_water: positive(Opt::LowWater).unwrap_or(1),
        max_segment: options.other(SOL_TCP, TCP_MAXSEG).and_then(|size| u16::try_from(size).ok()).filter(|&it| it > 0),
        ..for_packets(options)
    }
}
