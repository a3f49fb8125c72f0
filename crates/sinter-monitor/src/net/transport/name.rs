//! Socket addresses of the families that the monitor knows.

use core::net::{IpAddr, SocketAddr, SocketAddrV6};

use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX};
use sinter_machine::sys::socket::Name;

/// The size of `sockaddr_un`.
const UNIX_BYTES: usize = 110;

fn field<const N: usize>(name: &Name, offset: usize) -> Option<[u8; N]> {
    name.as_bytes().get(offset..)?.first_chunk().copied()
}

/// The address in a valid name of the family `domain`. A mapped IPv4 address comes out as plain IPv4.
pub fn to_inet(name: &Name, domain: u32) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(field(name, 2)?);
    match name.family().filter(|&family| family == domain)? {
        AF_INET if name.as_bytes().len() >= 16 => Some((field::<4>(name, 4)?, port).into()),
        AF_INET6 => Some(match IpAddr::from(field::<16>(name, 8)?).to_canonical() {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, port, 0, field(name, 24).map_or(0, u32::from_ne_bytes)).into()
            }
            ip => (ip, port).into(),
        }),
        _ => None,
    }
}

/// An address as a socket of the family `domain` names it.
pub fn from_inet(address: SocketAddr, domain: u32) -> Name {
    let (family, port) = ((domain as u16).to_ne_bytes(), address.port().to_be_bytes());
    let (ip, scope) = match address {
        SocketAddr::V4(own) if domain == AF_INET => return Name::new(&[&family, &port, &own.ip().octets(), &[0; 8]]),
        SocketAddr::V4(own) => (own.ip().to_ipv6_mapped(), 0),
        SocketAddr::V6(own) => (*own.ip(), own.scope_id()),
    };
    Name::new(&[&family, &port, &[0; 4], &ip.octets(), &scope.to_ne_bytes()])
}

/// The family in which an address is at home.
pub fn domain_of(ip: IpAddr) -> u32 {
    if ip.is_ipv4() { AF_INET } else { AF_INET6 }
}

/// What follows the family in a valid Unix name.
pub fn to_unix(name: &Name) -> Option<&[u8]> {
    name.as_bytes().get(2..).filter(|rest| name.family() == Some(AF_UNIX) && rest.len() + 2 <= UNIX_BYTES)
}

/// A Unix name of these bytes. Without any, it is that of a socket that is not bound.
pub fn from_unix(bytes: &[u8]) -> Name {
    Name::new(&[&(AF_UNIX as u16).to_ne_bytes(), bytes])
}

/// The path in a Unix name that has one.
pub fn path_of(name: &Name) -> Option<&[u8]> {
    to_unix(name)?.split(|&byte| byte == 0).next().filter(|path| !path.is_empty())
}

/// The name that undoes a `connect`.
pub fn unspecified() -> Name {
    Name::new(&[&[0; 16]])
}
