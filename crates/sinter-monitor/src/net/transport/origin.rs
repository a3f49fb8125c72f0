//! The process that a call comes from, and giving the host the path of a Unix socket on its behalf.
//!
//! The host would resolve `/proc/self` to the monitor, and so a path could lead into its descriptors. So a path is
//! resolved as the guest sees the tree, and the host is given a name for what was found.

use alloc::ffi::CString;

use sinter_machine::HostFd;
use sinter_machine::sys::path;
use sinter_machine::sys::socket::{self, Name};

use crate::abi::errno::{ECONNREFUSED, EINVAL, ENOENT};
use crate::abi::{Result, Stat};
use crate::file::OpenFile;
use crate::fs::{self, Lookup};
use crate::host::StandIn;
use crate::net::{Call, name};

/// What a call on a Unix socket needs of the process that makes it.
pub trait Origin {
    /// A path that starts at the working directory if it is relative.
    fn lookup(&self, path: CString) -> Result<Lookup<'_>>;

    /// The host process that has its pid.
    fn standin(&self) -> &StandIn;

    /// The kernel's file for an epoll instance, a signalfd or a pidfd that it passes out of its domain.
    fn export_event_file(&self, open: &OpenFile) -> Option<Result<HostFd>>;
}

impl Call<'_> {
    /// The path in a name, if it has one.
    pub(in crate::net) fn lookup(&self, name: &Name) -> Result<Option<Lookup<'_>>> {
        let Some(path) = name::path_of(name) else { return Ok(None) };
        self.origin.ok_or(ENOENT)?.lookup(CString::new(path).map_err(|_| EINVAL)?).map(Some)
    }

    /// Makes a host call as the caller, with a name by which the host finds the socket that `to` names.
    pub(in crate::net) fn toward<T>(
        &self,
        to: Option<&Name>,
        call: impl FnOnce(Option<&Name>) -> Result<T>,
    ) -> Result<T> {
        let Some(lookup) = to.map(|to| self.lookup(to)).transpose()?.flatten() else {
            return self.on_host(|| call(to));
        };
        let file = lookup.find(true)?;
        let file = file.downcast::<fs::HostFile>().ok_or(ECONNREFUSED)?.descriptor();
        lookup.call(|| {
            fs::by_descriptor(file, |(directory, name)| {
                path::enter(directory)?;
                call(Some(&name::from_unix(name.to_bytes())))
            })
        })
    }

    /// Binds a host socket as the caller.
    pub(in crate::net) fn bind(&self, host: &HostFd, name: &Name) -> Result<()> {
        let Some(lookup) = self.lookup(name)? else { return self.on_host(|| socket::bind(host, name)) };
        let (parent, last) = lookup.parent()?;
        let (parent, start) = (fs::host_directory(&parent)?, fs::host_directory(lookup.start())?);
        let above = &lookup.path.as_bytes()[..lookup.path.count_bytes() - last.count_bytes()];
        let (above, wanted) = (CString::new([above, b"."].concat()).map_err(|_| EINVAL)?, fs::stat(parent)?);
        lookup.call(|| {
            // Processes outside the pod see the name as it is given, so the guest's is kept wherever it means the same.
            let found = path::stat((start, &above), 0).map(|words| -> Stat { zerocopy::transmute!(words) });
            let is_same = found.is_ok_and(|found| (found.device, found.inode) == (wanted.device, wanted.inode));
            path::enter(if is_same { start } else { parent })?;
            socket::bind(host, &if is_same { *name } else { name::from_unix(last.to_bytes()) })
        })
    }
}
