//! The options that the monitor keeps itself, so that setting them makes no host socket.

use linux_raw_sys::net::{
    AF_INET6, IP_TOS, IPV6_V6ONLY, SO_BROADCAST, SO_KEEPALIVE, SO_OOBINLINE, SO_PASSCRED, SO_RCVBUF, SO_RCVLOWAT,
    SO_REUSEADDR, SO_REUSEPORT, SO_SNDBUF, SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP, TCP_CORK, TCP_KEEPCNT, TCP_KEEPIDLE,
    TCP_KEEPINTVL, TCP_NODELAY, TCP_NOTSENT_LOWAT, TCP_QUICKACK, TCP_SYNCNT, TCP_USER_TIMEOUT,
};

use crate::abi::Result;
use crate::abi::errno::EINVAL;
use crate::net::Kind;

/// What Linux makes of the value that an option is given.
#[derive(Clone, Copy)]
enum Rule {
    Flag,
    Between(i32, i32),
    /// A size, which reads back doubled and within the machine's bounds.
    Buffer,
    LowWater,
    /// A byte whose congestion bits are TCP's own.
    Service,
}

/// Which sockets have the option kept for them. For others it is the host's business.
#[derive(Clone, Copy)]
enum Scope {
    Both,
    Tcp,
    Tcp6,
    Unix,
}

macro_rules! options {
    ($($variant:ident = $level:ident $name:ident, $scope:ident, $rule:expr;)*) => {
        /// An option that is an `int`, and that the monitor keeps.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Opt {
            $(#[doc = concat!("`", stringify!($name), "`.")] $variant,)*
        }

        impl Opt {
            pub(super) const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its level and name.
            pub(super) fn key(self) -> (u32, u32) {
                match self { $(Self::$variant => ($level, $name),)* }
            }

            fn traits(self) -> (Scope, Rule) {
                use Rule::{Between, Buffer, Flag, LowWater, Service};
                match self { $(Self::$variant => (Scope::$scope, $rule),)* }
            }

            /// The option of this level and name, if it is kept for sockets of this kind.
            pub(super) fn find(kind: Kind, level: u32, name: u32) -> Option<Self> {
                match (level, name) {
                    $(($level, $name) => Some(Self::$variant).filter(|option| option.is_kept_for(kind)),)*
                    _ => None,
                }
            }
        }
    };
}

options! {
    SendBuffer = SOL_SOCKET SO_SNDBUF, Both, Buffer;
    ReceiveBuffer = SOL_SOCKET SO_RCVBUF, Both, Buffer;
    LowWater = SOL_SOCKET SO_RCVLOWAT, Both, LowWater;
    KeepIdle = SOL_TCP TCP_KEEPIDLE, Tcp, Between(1, 32767);
    KeepInterval = SOL_TCP TCP_KEEPINTVL, Tcp, Between(1, 32767);
    KeepCount = SOL_TCP TCP_KEEPCNT, Tcp, Between(1, 127);
    SynCount = SOL_TCP TCP_SYNCNT, Tcp, Between(1, 127);
    UserTimeout = SOL_TCP TCP_USER_TIMEOUT, Tcp, Between(0, i32::MAX);
    UnsentLowWater = SOL_TCP TCP_NOTSENT_LOWAT, Tcp, Between(i32::MIN, i32::MAX);
    TypeOfService = SOL_IP IP_TOS, Tcp, Service;
    ReuseAddress = SOL_SOCKET SO_REUSEADDR, Both, Flag;
    ReusePort = SOL_SOCKET SO_REUSEPORT, Tcp, Flag;
    Broadcast = SOL_SOCKET SO_BROADCAST, Both, Flag;
    KeepAlive = SOL_SOCKET SO_KEEPALIVE, Both, Flag;
    UrgentInline = SOL_SOCKET SO_OOBINLINE, Both, Flag;
    PassCredentials = SOL_SOCKET SO_PASSCRED, Unix, Flag;
    NoDelay = SOL_TCP TCP_NODELAY, Tcp, Flag;
    Cork = SOL_TCP TCP_CORK, Tcp, Flag;
    QuickAck = SOL_TCP TCP_QUICKACK, Tcp, Flag;
    Ipv6Only = SOL_IPV6 IPV6_V6ONLY, Tcp6, Flag;
}

impl Opt {
    /// How many options are numbers. They come first, and the rest are flags.
    pub(super) const NUMBERS: usize = Self::ReuseAddress as usize;

    pub(super) fn is_kept_for(self, kind: Kind) -> bool {
        match self.traits().0 {
            Scope::Both => kind.is_tcp() || kind.is_unix(),
            Scope::Tcp => kind.is_tcp(),
            Scope::Tcp6 => kind.is_tcp() && kind.domain == AF_INET6,
            Scope::Unix => kind.is_unix(),
        }
    }

    /// Whether its default is a setting of the network namespace, which can change.
    pub(super) fn follows_namespace(self) -> bool {
        use Opt::{Ipv6Only, KeepCount, KeepIdle, KeepInterval, ReceiveBuffer, SendBuffer, SynCount};
        matches!(self, SendBuffer | ReceiveBuffer | KeepIdle | KeepInterval | KeepCount | SynCount | Ipv6Only)
    }

    /// What the option reads back as after it is given `value`. `bounds` are those of a buffer's size.
    pub(super) fn normalise(self, value: i32, bounds: [i32; 2]) -> Result<i32> {
        Ok(match self.traits().1 {
            Rule::Flag => i32::from(value != 0),
            Rule::Between(least, most) if (least..=most).contains(&value) => value,
            Rule::Between(..) => return Err(EINVAL.because("the option's value is out of range")),
            Rule::Buffer => ((value as u32).min(bounds[1] as u32 / 2) as i32 * 2).max(bounds[0]),
            Rule::LowWater if value < 0 => i32::MAX,
            Rule::LowWater => value.max(1),
            Rule::Service => value & 0xfc,
        })
    }

    /// What to give the option so that it reads back as `value`.
    pub(super) fn to_set(self, value: i32) -> i32 {
        if matches!(self.traits().1, Rule::Buffer) { value / 2 } else { value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_follow_the_numbers() {
        for (index, option) in Opt::ALL.iter().enumerate() {
            assert_eq!(matches!(option.traits().1, Rule::Flag), index >= Opt::NUMBERS, "{option:?}");
        }
    }

    #[test]
    fn a_buffer_is_doubled_within_its_bounds() {
        let sizes = [0, 5000, i32::MAX, -1].map(|size| Opt::SendBuffer.normalise(size, [4608, 400_000]));
        assert_eq!(sizes, [Ok(4608), Ok(10_000), Ok(400_000), Ok(400_000)]);
    }
}
