//! Opening a file to execute it.

use linux_raw_sys::general::{MS_NOSUID, O_RDONLY, S_IFLNK, S_IFREG, S_ISGID, S_ISUID, S_IXGRP, X_OK};
use sinter_machine::HostFd;
use sinter_machine::sys::file;
use sinter_machine::sys::path::{self, How, Name};

use super::{HostFile, Lookup, by_descriptor, reopen, type_of};
use crate::abi::Result;
use crate::abi::errno::{EACCES, ELOOP, ENODATA, EOPNOTSUPP, EOVERFLOW};
use crate::identity::{self, FileCapabilities, Grant};
use crate::sched::host_call;

/// A regular file that its opener may execute.
pub struct Executable {
    /// The file, open for reading.
    pub file: HostFd,
}

impl Executable {
    /// What the file's set-id bits and capabilities grant.
    pub fn grant(&self) -> Result<Grant> {
        const MOUNT_FLAGS: usize = 10;
        if host_call(|| file::file_system(&self.file))?[MOUNT_FLAGS] & u64::from(MS_NOSUID) != 0 {
            return Ok(Grant::default());
        }
        let (stat, mut room) = (super::stat(&self.file)?, [0; FileCapabilities::BYTES]);
        let read =
            |name: Name| identity::assume_pod().and_then(|()| path::attribute(name, c"security.capability", &mut room));
        let capabilities = match host_call(|| by_descriptor(&self.file, read)) {
            Err(ENODATA | EOPNOTSUPP | EOVERFLOW) => None,
            length => FileCapabilities::parse(&room[..length?])?,
        };
        let has = |bits| stat.mode & bits == bits;
        Ok(Grant {
            user: has(S_ISUID).then_some(stat.uid),
            group: has(S_ISGID | S_IXGRP).then_some(stat.gid),
            capabilities,
        })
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
        self.call(|| {
            let file = read().or_else(|_| identity::assume_pod().and_then(|()| read()));
            Ok(Executable { file: file.map_err(|errno| errno.because("Sinter must read a file to run it"))? })
        })
    }
}
