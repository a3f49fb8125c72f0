//! Socket options.
//!
//! The usual ones are kept here. Any other is set on the host socket, which checks it and reads it back, and is
//! remembered so that the sockets that a listener accepts inherit it. [`support`] says which of those a TCP connection
//! can have without the kernel.

mod calls;
mod support;
mod table;

use alloc::sync::Arc;
use alloc::vec::Vec;

pub use calls::{inherit_timeouts, pass_on_timeouts};
use linux_raw_sys::net::{
    AF_INET, AF_INET6, IP_TTL, IPV6_TCLASS, IPV6_UNICAST_HOPS, SO_LINGER, SO_MAX_PACING_RATE, SO_PRIORITY, SO_RCVTIMEO,
    SO_TIMESTAMP_NEW, SO_TIMESTAMP_OLD, SO_TIMESTAMPNS_NEW, SO_TIMESTAMPNS_OLD, SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP,
    TCP_CONGESTION, TCP_DEFER_ACCEPT, TCP_FASTOPEN,
};
use serde::{Deserialize, Serialize};
use sinter_control::report::Transport;
use sinter_machine::sys::{file, socket};
use sinter_machine::{HostFd, Once};
pub use table::Opt;
use zerocopy::IntoBytes;

use super::Kind;
use crate::abi::{Result, Timeval};

const TIMESTAMPS: [u32; 4] = [SO_TIMESTAMP_OLD, SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_OLD, SO_TIMESTAMPNS_NEW];

/// An option that the host keeps: its level and name, and its value.
type Other = ((u32, u32), Vec<u8>);

/// The options that a guest has set on one socket.
#[derive(Clone, Default)]
pub struct Options {
    /// A bit for each [`Opt`] that has been set. Only those count in `numbers` and `flags`, which are as they read back.
    set: u32,
    numbers: [i32; Opt::NUMBERS],
    flags: u32,
    /// `SO_LINGER`: whether it is on, and its seconds.
    linger: [i32; 2],
    others: Option<Arc<Others>>,
}

/// The options that the host keeps. Most sockets have none.
#[derive(Clone, Default)]
struct Others {
    /// In the order in which they were set.
    values: Vec<Other>,
    /// Why the socket's connections cannot take each [`Transport`].
    obstacles: [Option<&'static str>; 3],
}

/// [`Options`] for another monitor, where the socket is the kernel's.
#[derive(Serialize, Deserialize)]
pub struct Exported(u32, [i32; Opt::NUMBERS], u32, [i32; 2], Vec<Other>);

impl From<Exported> for Options {
    fn from(Exported(set, numbers, flags, linger, values): Exported) -> Self {
        let others = (!values.is_empty()).then(|| Arc::new(Others { values, ..Others::default() }));
        Self { set, numbers, flags, linger, others }
    }
}

impl Options {
    pub(super) fn export(&self) -> Exported {
        let values = self.others.as_ref().map(|others| others.values.clone()).unwrap_or_default();
        Exported(self.set, self.numbers, self.flags, self.linger, values)
    }

    /// An option's value, if the guest has set it.
    #[inline]
    pub fn given(&self, option: Opt) -> Option<i32> {
        let bit = |bits: u32| (bits >> option as u32 & 1) as i32;
        (bit(self.set) != 0).then(|| self.numbers.get(option as usize).copied().unwrap_or(bit(self.flags)))
    }

    /// Whether the guest has turned an option on.
    #[inline]
    pub fn is_on(&self, option: Opt) -> bool {
        self.given(option).is_some_and(|value| value != 0)
    }

    /// An option's value for a socket of this kind.
    pub fn get(&self, kind: Kind, option: Opt) -> i32 {
        self.given(option).unwrap_or_else(|| defaults(kind).map_or(0, |defaults| defaults.values[option as usize]))
    }

    fn other_bytes(&self, level: u32, name: u32) -> Option<&[u8]> {
        self.others.as_ref()?.values.iter().find(|(key, _)| *key == (level, name)).map(|(_, value)| &value[..])
    }

    /// The value of an option that the host keeps, if the guest has set it to an `int`.
    pub fn other(&self, level: u32, name: u32) -> Option<i32> {
        self.other_bytes(level, name)?.first_chunk().copied().map(i32::from_ne_bytes)
    }

    /// Which of `SO_TIMESTAMP` and its kin is on. They are one setting, so the last that was set decides.
    pub fn timestamp(&self) -> Option<u32> {
        let is_timestamp = |((level, name), _): &&Other| *level == SOL_SOCKET && TIMESTAMPS.contains(name);
        let &((level, name), _) = self.others.as_ref()?.values.iter().rfind(is_timestamp)?;
        self.other(level, name).filter(|&is_on| is_on != 0).map(|_| name)
    }

    /// The congestion control that the guest has asked for.
    pub fn congestion(&self) -> Option<&[u8]> {
        self.other_bytes(SOL_TCP, TCP_CONGESTION).map(until_nul)
    }

    /// For how many seconds a close lingers. Zero makes it a reset.
    pub fn linger(&self) -> Option<u32> {
        (self.linger[0] != 0).then_some(self.linger[1] as u32)
    }

    /// `SO_MAX_PACING_RATE` in bytes a second, if there is a limit. It can be given in 32 or 64 bits.
    pub fn most_rate(&self) -> Option<u64> {
        let bytes = self.other_bytes(SOL_SOCKET, SO_MAX_PACING_RATE)?;
        let (rate, unlimited) = match bytes.first_chunk() {
            Some(wide) => (u64::from_ne_bytes(*wide), u64::MAX),
            None => (u32::from_ne_bytes(*bytes.first_chunk()?).into(), u32::MAX.into()),
        };
        (rate != 0 && rate != unlimited).then_some(rate)
    }

    /// The options that a firewall rule or a route can see in the socket's packets.
    pub fn packet_marks(&self) -> [Option<i32>; 5] {
        [
            self.given(Opt::TypeOfService),
            self.other(SOL_IP, IP_TTL),
            self.other(SOL_IPV6, IPV6_TCLASS),
            self.other(SOL_IPV6, IPV6_UNICAST_HOPS),
            self.other(SOL_SOCKET, SO_PRIORITY),
        ]
    }

    /// Why the socket's connections cannot take `transport`, if it has an option that only the kernel can honour.
    pub fn needs_kernel(&self, transport: Transport) -> Option<&'static str> {
        self.others.as_ref()?.obstacles[transport as usize]
    }

    /// A listener's options, without those that concern only a listener. Linux also resets the priority, which
    /// `IP_TOS` sets too.
    pub(super) fn for_accepted(&self) -> Self {
        let mut inherited = self.clone();
        if let Some(others) = &mut inherited.others {
            Arc::make_mut(others).values.retain(|(key, _)| !matches!(key, (SOL_TCP, TCP_DEFER_ACCEPT | TCP_FASTOPEN)));
        }
        if self.given(Opt::TypeOfService).or(self.other(SOL_SOCKET, SO_PRIORITY)).is_some() {
            inherited.remember((SOL_SOCKET, SO_PRIORITY), 0i32.as_bytes().to_vec());
        }
        inherited
    }

    /// The one option, and no other.
    pub(super) fn only(&self, option: Opt) -> Self {
        Self { set: self.set & 1 << option as u32, numbers: self.numbers, flags: self.flags, ..Self::default() }
    }

    /// Whether setting an option to `value` would do nothing at all.
    fn would_keep(&self, option: Opt, value: i32) -> bool {
        // The kernel changes some by itself, some restart a timer, and `TCP_NODELAY` pushes what a cork holds.
        let is_inert = match option {
            Opt::NoDelay => !self.is_on(Opt::Cork),
            _ => matches!(option, Opt::KeepAlive | Opt::ReuseAddress | Opt::ReusePort | Opt::Broadcast),
        };
        is_inert && self.given(option) == Some(value)
    }

    fn keep(&mut self, option: Opt, value: i32) {
        match self.numbers.get_mut(option as usize) {
            Some(number) => *number = value,
            None => self.flags = self.flags & !(1 << option as u32) | u32::from(value != 0) << option as u32,
        }
        self.set |= 1 << option as u32;
    }

    fn others_mut(&mut self) -> &mut Others {
        Arc::make_mut(self.others.get_or_insert_default())
    }

    fn remember(&mut self, key: (u32, u32), value: Vec<u8>) {
        let others = &mut self.others_mut().values;
        others.retain(|(other, _)| *other != key);
        others.push((key, value));
    }

    /// Sets them all on a new host socket.
    pub(super) fn apply_to(&self, host: &HostFd) -> Result<()> {
        for &option in Opt::ALL {
            if let Some(value) = self.given(option) {
                let (level, name) = option.key();
                socket::set_int(host, level, name, option.to_set(value))?;
            }
        }
        if self.linger() == Some(0) {
            socket::set_option(host, SOL_SOCKET, SO_LINGER, self.linger.as_bytes())?;
        }
        for ((level, name), value) in self.others.iter().flat_map(|others| &others.values) {
            // These are a listener's, and some make sense only there.
            let _ = socket::set_option(host, *level, *name, value);
        }
        Ok(())
    }
}

fn until_nul(text: &[u8]) -> &[u8] {
    text.split(|&byte| byte == 0).next().unwrap_or(text)
}

/// What a new host socket of one family reads back.
pub struct Defaults {
    values: [i32; Opt::ALL.len()],
    /// The least and the greatest size of the send buffer, and of the receive buffer.
    buffer_bounds: [[i32; 2]; 2],
    /// The greatest `SO_RCVLOWAT` while the receive buffer may grow.
    most_low_water: i32,
    /// Timeouts are whole ticks of the kernel's clock.
    tick_ns: u64,
    /// The device of sockets' inodes.
    pub device: u64,
}

/// The defaults for TCP of the kind's family, or else for Unix sockets. They are asked of the host once.
pub fn defaults(kind: Kind) -> Result<&'static Defaults> {
    static KNOWN: [Once<Defaults>; 3] = [const { Once::new() }; 3];
    let index = [AF_INET, AF_INET6].iter().position(|&domain| kind.is_tcp() && domain == kind.domain);
    let known = &KNOWN[index.unwrap_or(2)];
    known.get().map_or_else(|| probe(index.map_or(Kind::UNIX, |_| kind)).map(|fresh| known.get_or_init(|| fresh)), Ok)
}

/// What a new host socket reads back for an option, after it is given `value` if there is one.
fn ask_host(kind: Kind, option: Opt, value: Option<i32>) -> Result<i32> {
    let (host, (level, name)) = (socket::open(kind.domain, kind.style, kind.protocol)?, option.key());
    value.map_or(Ok(()), |value| socket::set_int(&host, level, name, value))?;
    socket::get_int(&host, level, name)
}

#[cold]
fn probe(kind: Kind) -> Result<Defaults> {
    let host = socket::open(kind.domain, kind.style, kind.protocol)?;
    let read = |option: Opt| socket::get_int(&host, option.key().0, option.key().1).unwrap_or(0);
    let values = core::array::from_fn(|index| Some(Opt::ALL[index]).filter(|it| it.is_kept_for(kind)).map_or(0, read));
    let after =
        |option: Opt, value| socket::set_int(&host, SOL_SOCKET, option.key().1, value).map_or(0, |()| read(option));
    let most_low_water = after(Opt::LowWater, i32::MAX);
    let buffer_bounds = [Opt::SendBuffer, Opt::ReceiveBuffer].map(|option| [after(option, 0), after(option, i32::MAX)]);
    let mut tick = Timeval { seconds: 0, microseconds: 1 };
    socket::set_option(&host, SOL_SOCKET, SO_RCVTIMEO, tick.as_bytes())?;
    socket::get_option(&host, SOL_SOCKET, SO_RCVTIMEO, tick.as_mut_bytes(), &mut 0)?;
    Ok(Defaults { values, buffer_bounds, most_low_water, tick_ns: tick.to_ns()?.max(1), device: file::stat(&host)?[0] })
}
