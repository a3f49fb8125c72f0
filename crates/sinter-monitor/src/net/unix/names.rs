//! The pod's bound Unix sockets. A path is known by the inode that the host made for it.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_DAC_OVERRIDE, S_IWUSR, W_OK};
use sinter_machine::sys::socket::{self, Name};
use sinter_machine::{Lock, Once};

use super::endpoint::Endpoint;
use crate::abi::Result;
use crate::abi::errno::EINVAL;
use crate::net::protocol::OnHost;
use crate::net::{Base, Call, Protocol, name};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Inode {
        device: u64,
        inode: u64,
    },
    /// Each type of socket has abstract names of its own.
    Abstract {
        style: u32,
        name: Vec<u8>,
    },
}

static BOUND: Lock<BTreeMap<Key, Arc<Endpoint>>> = Lock::new(BTreeMap::new());

/// What `name` leads to. With `to_write`, the caller must be allowed to write to it.
fn key_of(call: &Call, style: u32, name: &Name, to_write: bool) -> Result<Key> {
    let Some(lookup) = call.lookup(name)? else {
        return name::to_unix(name).map(|name| Key::Abstract { style, name: name.to_vec() }).ok_or(EINVAL);
    };
    let (stat, own) = (lookup.stat(true)?, &call.caller.credentials);
    let is_allowed = own.has(CAP_DAC_OVERRIDE) || stat.uid == own.user.filesystem && stat.mode & S_IWUSR != 0;
    if to_write && !is_allowed {
        lookup.check_access(&lookup.find(true)?, W_OK)?;
    }
    Ok(Key::Inode { device: stat.device, inode: stat.inode })
}

/// The pod's socket of this type that `name` leads to. For any other outcome the host has the right error.
pub fn find(call: &Call, style: u32, name: &Name) -> Option<Arc<Endpoint>> {
    let key = key_of(call, style, name, true).ok()?;
    BOUND.lock().get(&key).filter(|endpoint| endpoint.style == style).cloned()
}

/// A socket's entry in the table, which leaves with it.
#[derive(Default)]
pub struct Binding(Once<Key>);

impl Binding {
    /// Binds the host socket, and lets the pod's sockets find `own` by that name.
    pub fn bind(&self, own: &Arc<Endpoint>, base: &Base, call: &Call, name: &Name) -> Result<()> {
        if own.name.get().is_some() && self.0.get().is_none() {
            return Err(EINVAL.because("an accepted socket has its listener's name"));
        }
        OnHost.bind(base, call, name)?;
        let bound = socket::own_name(base.host(call.caller)?.descriptor())?;
        let path = name::path_of(name).map(|path| [path, &[0]].concat());
        own.name.get_or_init(|| path.as_deref().or(bound.as_bytes().get(2..)).unwrap_or_default().into());
        // If the file has been removed already, nobody can find the socket on Linux either.
        if let Ok(key) = key_of(call, own.style, if name::path_of(name).is_some() { name } else { &bound }, false) {
            BOUND.lock().insert(self.0.get_or_init(|| key).clone(), own.clone());
        }
        Ok(())
    }

    /// Takes the socket out of the table.
    pub fn withdraw(&self, own: &Arc<Endpoint>) {
        let Some(key) = self.0.get() else { return };
        let mut bound = BOUND.lock();
        if bound.get(key).is_some_and(|endpoint| Arc::ptr_eq(endpoint, own)) {
            bound.remove(key);
        }
    }
}
