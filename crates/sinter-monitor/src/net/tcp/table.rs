//! The pod's listeners. Nothing is dropped, and no other lock is taken, under this one.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;

use sinter_machine::Lock;

use super::Listener;

struct Table {
    /// By port.
    listeners: BTreeMap<u16, Vec<Arc<Listener>>>,
    /// Counts choices among the listeners that share an address.
    turn: usize,
}

static TABLE: Lock<Table> = Lock::new(Table { listeners: BTreeMap::new(), turn: 0 });

pub(super) fn add_listener(listener: Arc<Listener>) {
    TABLE.lock().listeners.entry(listener.address().port()).or_default().push(listener);
}

pub(super) fn remove_listener(listener: &Listener) {
    let (port, mut table) = (listener.address().port(), TABLE.lock());
    let Some(group) = table.listeners.get_mut(&port) else { return };
    group.retain(|other| !core::ptr::eq(&**other, listener));
    if group.is_empty() {
        table.listeners.remove(&port);
    }
}

pub(super) fn listeners() -> Vec<Arc<Listener>> {
    TABLE.lock().listeners.values().flatten().cloned().collect()
}

pub(super) fn listeners_on(port: u16) -> Vec<Arc<Listener>> {
    TABLE.lock().listeners.get(&port).cloned().unwrap_or_default()
}

/// The listener that fits `to` best. Those that fit alike, as with `SO_REUSEPORT`, take turns.
pub(super) fn find_listener(to: SocketAddr) -> Option<Arc<Listener>> {
    let table = &mut *TABLE.lock();
    let group = table.listeners.get(&to.port())?;
    let best = group.iter().filter_map(|listener| listener.fit(to.ip())).max()?;
    let mut fitting = group.iter().filter(|listener| listener.fit(to.ip()) == Some(best));
    let count = fitting.clone().count();
    if count > 1 {
        table.turn = table.turn.wrapping_add(1);
    }
    // Scrambled, so that clients that connect to several groups in turn still reach every member of each.
    fitting.nth((table.turn.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % count).cloned()
}
