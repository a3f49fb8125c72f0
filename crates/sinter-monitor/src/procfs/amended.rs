//! A file of the host's whose text the monitor changes.

use alloc::vec::Vec;

use linux_raw_sys::general::{S_IFREG, W_OK};

use crate::abi::errno::{EACCES, EINVAL};
use crate::abi::{Result, Stat};
use crate::file::OpenFile;
use crate::fs::{self, Node, Synthetic};
use crate::identity::Caller;

pub(super) struct Amended<F> {
    host: OpenFile,
    /// Makes the text from the host's.
    amend: F,
}

impl<F: Fn(&Caller, Vec<u8>) -> Result<Vec<u8>> + Send + Sync + 'static> Amended<F> {
    /// What stands for `host`: itself, unless it is a regular file.
    pub(super) fn over(host: OpenFile, amend: F) -> OpenFile {
        let is_regular = host.file.stat().is_ok_and(|stat| fs::type_of(&stat) == S_IFREG);
        if is_regular { Synthetic::found(Self { host, amend }) } else { host }
    }
}

impl<F: Fn(&Caller, Vec<u8>) -> Result<Vec<u8>> + Send + Sync + 'static> Node for Amended<F> {
    fn stat(&self) -> Stat {
        self.host.file.stat().unwrap_or_default()
    }

    fn path(&self) -> Vec<u8> {
        self.host.file.link_text()
    }

    fn check_open(&self, _: &Caller, access: u32) -> Result<()> {
        if access & W_OK == 0 { Ok(()) } else { Err(EACCES) }
    }

    fn contents(&self, caller: &Caller) -> Result<Vec<u8>> {
        let host = self.host.file.host_fd().ok_or(EINVAL)?;
        fs::as_caller(caller, None, || fs::by_descriptor(host, fs::read_all))
            .and_then(|text| (self.amend)(caller, text))
    }
}
