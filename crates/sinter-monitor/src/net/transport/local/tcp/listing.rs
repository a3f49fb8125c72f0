//! The list of local connections, for `/proc/net/tcp`.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use sinter_machine::Lock;

use super::{CLIENT, Connection, SERVER};
use crate::net::transport::status::{Listed, State};
use crate::sched;

/// A prime, so that addresses of any alignment spread evenly.
const SHARDS: usize = 61;

/// By address, and in shards, so that connections seldom wait for each other to open or close.
static CONNECTIONS: [Lock<BTreeMap<usize, Weak<Connection>>>; SHARDS] = [const { Lock::new(BTreeMap::new()) }; SHARDS];

pub(super) fn add(connection: &Arc<Connection>) {
    let address = Arc::as_ptr(connection).addr();
    CONNECTIONS[address % SHARDS].lock().insert(address, Arc::downgrade(connection));
}

impl Drop for Connection {
    fn drop(&mut self) {
        let address = core::ptr::from_mut(self).addr();
        CONNECTIONS[address % SHARDS].lock().remove(&address);
    }
}

/// The ends that Linux would list.
pub fn list() -> impl Iterator<Item = Listed> {
    let connections = CONNECTIONS.iter().flat_map(|shard| shard.lock().values().cloned().collect::<Vec<_>>());
    connections.filter_map(|connection| connection.upgrade()).flat_map(|connection| {
        let (now, ends) = (sched::soon(), connection.lock());
        let listed = [CLIENT, SERVER]
            .map(|own| Listed::new(connection.addresses_of(own), ends.status(own, now), ends.sides[own].identity));
        let count = if ends.is_established { 2 } else { 1 };
        listed.into_iter().take(count).filter(|end| end.status.state != State::Closed)
    })
}
