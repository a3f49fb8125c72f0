//! A Unix connection that has come from another domain. The kernel's has no names, and was made by a monitor.

use alloc::vec::Vec;

use linux_raw_sys::net::SOL_SOCKET;
use serde::{Deserialize, Serialize};
use sinter_machine::sys::socket::Name;

use crate::abi::Result;
use crate::net::transport::credentials::Party;
use crate::net::{Base, Call, Protocol, name};

/// The protocol of such a socket.
#[derive(Clone, Serialize, Deserialize)]
pub struct Alias {
    /// What follows the family in its own name, and in its peer's.
    names: [Vec<u8>; 2],
    /// The options that tell of its peer, with their values.
    peer: Vec<(u32, Vec<u8>)>,
}

impl Alias {
    pub(super) fn new(names: [&[u8]; 2], peer: &Party) -> Self {
        let peer = Party::OPTIONS.into_iter().filter_map(|name| Some((name, peer.report(name)?))).collect();
        Self { names: names.map(Vec::from), peer }
    }
}

impl Protocol for Alias {
    fn own_name(&self, _: &Base, _: &Call) -> Result<Name> {
        Ok(name::from_unix(&self.names[0]))
    }

    fn peer_name(&self, _: &Base, _: &Call) -> Result<Name> {
        Ok(name::from_unix(&self.names[1]))
    }

    fn report(&self, _: &Base, level: u32, name: u32) -> Option<Vec<u8>> {
        self.peer.iter().find(|(own, _)| (SOL_SOCKET, *own) == (level, name)).map(|(_, value)| value.clone())
    }

    fn unix_alias(&self) -> Option<Alias> {
        Some(self.clone())
    }
}
