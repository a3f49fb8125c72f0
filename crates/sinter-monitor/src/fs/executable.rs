//! Opening a file to execute it.

use alloc::vec::Vec;

use linux_raw_sys::general::{
    MS_NOSUID, O_RDONLY, S_IFLNK, S_IFREG, S_ISGID, S_ISUID, S_IWGRP, S_IWOTH, S_IXGRP, X_OK,
};
use sinter_machine::HostFd;
use sinter_machine::sys::file;
use sinter_machine::sys::path::{How, Name};
use sinter_machine::sys::xattr;

use super::{HostFile, Lookup, View, by_descriptor, reopen, type_of};
use crate::abi::Result;
use crate::abi::errno::{EACCES, EAGAIN, ELOOP, ENODATA, EOPNOTSUPP, EOVERFLOW};
use crate::identity::{self, FileCapabilities, Grant};
use crate::sched::host_call;

/// A regular file that its opener may execute.
pub struct Executable {
    /// The file, open for reading if that is allowed.
    pub file: HostFd,
    is_readable: bool,
}

impl Executable {
    /// An error unless the monitor can load it.
    pub fn check_readable(&self) -> Result<()> {
        if self.is_readable { Ok(()) } else { Err(EACCES.because("Sinter must read a file to run it")) }
    }

    /// Whether the host has it open for writing. Linux tells that only by refusing a lease, and so only to its owner and to
    /// root. A network file system refuses leases for reasons of its own.
    pub fn has_writer(&self) -> bool {
        let lease = || host_call(|| identity::assume_pod().and_then(|()| file::try_read_lease(&self.file)));
        self.is_readable && lease() == Err(EAGAIN) && super::code::is_local(&self.file)
    }

    /// What the file's set-id bits and capabilities grant to a process with this view of the tree.
    pub fn grant(&self, view: &View) -> Result<Grant> {
        let stat = super::stat(&self.file)?;
        let has = |bits| stat.mode & bits == bits;
        let (user, group) = (has(S_ISUID).then_some(stat.uid), has(S_ISGID | S_IXGRP).then_some(stat.gid));
        let grant = Grant { user, group, capabilities: self.capabilities()? };
        // Nothing keeps a file from being written while it runs, so one that others may write grants nothing.
        let counts = (user.is_some() || group.is_some() || grant.capabilities.is_some())
            && stat.mode & (S_IWGRP | S_IWOTH) == 0
            && super::mount_flags(&self.file)? & MS_NOSUID == 0
            && view.root.holds(&self.file);
        Ok(if counts { grant } else { Grant::default() })
    }

    /// The name that the file has, or last had, in its directory.
    pub fn own_name(&self) -> Result<Vec<u8>> {
        let path = host_call(|| super::path_of(&self.file))?;
        let removed = path.strip_suffix(b" (deleted)");
        Ok(match removed {
            // The name of a memfd may have slashes.
            Some(path) if path.starts_with(b"/memfd:") => &path[1..],
            _ => super::last_component(removed.unwrap_or(&path)),
        }
        .to_vec())
    }

    fn capabilities(&self) -> Result<Option<FileCapabilities>> {
        let mut room = [0; FileCapabilities::BYTES];
        let read = |name: Name| xattr::get(xattr::Target::Named(name), c"security.capability", &mut room);
        match host_call(|| identity::assume_pod().and_then(|()| by_descriptor(&self.file, read))) {
            Err(ENODATA | EOPNOTSUPP | EOVERFLOW) => Ok(None),
            length => FileCapabilities::parse(&room[..length?]),
        }
    }
}

impl Lookup<'_> {
    /// Opens the path with the checks that `execve` makes.
    pub fn open_executable(&self, follow: bool) -> Result<Executable> {
        let found = self.find(follow)?;
        let host = match (type_of(&found.file.stat()?), found.downcast::<HostFile>()) {
            (S_IFREG, Some(host)) => host.descriptor(),
            (S_IFLNK, _) => return Err(ELOOP),
            _ => return Err(EACCES.because("it is not a regular file")),
        };
        // The host refuses this on a `noexec` mount too.
        self.check_access(&found, X_OK).map_err(|errno| errno.because("it is not executable"))?;
        let read = || reopen(host, How { flags: O_RDONLY.into(), ..How::default() });
        self.call(|| match read().or_else(|_| identity::assume_pod().and_then(|()| read())) {
            Err(EACCES) => Ok(Executable { file: file::duplicate(host)?, is_readable: false }),
            file => Ok(Executable { file: file?, is_readable: true }),
        })
    }
}
