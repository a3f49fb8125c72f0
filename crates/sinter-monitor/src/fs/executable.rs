//! Opening a file to execute it.

use linux_raw_sys::general::{O_RDONLY, S_IFLNK, S_IFREG, X_OK};
use sinter_machine::HostFd;
use sinter_machine::sys::path::How;

use super::{HostFile, Lookup, reopen, type_of};
use crate::abi::Result;
use crate::abi::errno::{EACCES, ELOOP};
use crate::identity;

/// A regular file that its opener may execute.
pub struct Executable {
    /// The file, open for reading.
    pub file: HostFd,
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
