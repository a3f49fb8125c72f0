//! The pod's bound Unix sockets. A path is known by the inode that the host made for it.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_DAC_OVERRIDE, S_IWUSR, W_OK};
use linux_raw_sys::net::AF_UNIX;
use sinter_machine::HostFd;
use sinter_machine::sys::path;
use sinter_machine::sys::socket::{self, Name};
use sinter_machine::{Lock, Once};

use crate::abi::Result;
use crate::abi::errno::{ECONNREFUSED, EINVAL};
use crate::file::OpenFile;
use crate::fs;
use crate::net::protocol::OnHost;
use crate::net::transport::credentials::Party;
use crate::net::transport::local::unix::endpoint::Endpoint;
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

/// The table is in parts, because every datagram that is sent to a name looks into it.
const PARTS: usize = 64;

impl Key {
    fn part(&self) -> &'static Lock<BTreeMap<Key, Arc<Endpoint>>> {
        static BOUND: [Lock<BTreeMap<Key, Arc<Endpoint>>>; PARTS] = [const { Lock::new(BTreeMap::new()) }; PARTS];
        let hash = match self {
            Self::Inode { inode, .. } => *inode as usize,
            Self::Abstract { name, .. } => name.iter().map(|&byte| usize::from(byte)).sum(),
        };
        &BOUND[hash % PARTS]
    }
}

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
    key.part().lock().get(&key).filter(|endpoint| endpoint.style == style).cloned()
}

/// A socket's name, and its file if that is a path.
pub struct Way {
    name: Name,
    file: Option<OpenFile>,
}

impl Way {
    /// Gives `call` a name that leads the calling worker to the socket.
    pub fn follow<T>(&self, call: impl FnOnce(&Name) -> Result<T>) -> Result<T> {
        let Some(file) = &self.file else { return call(&self.name) };
        fs::by_descriptor(file.file.host_fd().ok_or(ECONNREFUSED)?, |(directory, own)| {
            path::enter(directory).and_then(|()| call(&name::from_unix(own.to_bytes())))
        })
    }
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
            key.part().lock().insert(self.0.get_or_init(|| key).clone(), own.clone());
        }
        Ok(())
    }

    /// A host socket that `party` has connected to this one's.
    pub fn connect_as(&self, party: &Party, own: &Endpoint, call: &Call) -> Result<HostFd> {
        let way = self.way_to(own, call)?;
        party.on_host(|| {
            let client = socket::open(AF_UNIX, own.style, 0)?;
            way.follow(|name| socket::connect(&client, name)).map(|()| client)
        })
    }

    /// How the host finds the socket. It fails if the name leads elsewhere by now.
    pub fn way_to(&self, own: &Endpoint, call: &Call) -> Result<Way> {
        let name = own.to_name();
        if self.0.get() != Some(&key_of(call, own.style, &name, false)?) {
            return Err(ECONNREFUSED);
        }
        let file = call.lookup(&name)?.map(|lookup| lookup.find(true)).transpose()?;
        Ok(Way { name, file })
    }

    /// Takes the socket out of the table.
    pub fn withdraw(&self, own: &Arc<Endpoint>) {
        let Some(key) = self.0.get() else { return };
        let mut bound = key.part().lock();
        if bound.get(key).is_some_and(|endpoint| Arc::ptr_eq(endpoint, own)) {
            bound.remove(key);
        }
    }
}
