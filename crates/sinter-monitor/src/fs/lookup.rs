//! A path of a guest's, and the quick ways to resolve it.
//!
//! The host would take `/proc/self` for the monitor, so it resolves a path only where the path cannot get there:
//!
//! - on one mount that is not a proc file system (`RESOLVE_NO_XDEV`);
//! - without symbolic links, if no component could name a process (`RESOLVE_NO_SYMLINKS`);
//! - without magic links, if what it finds turns out not to be in a proc file system.
//!
//! What is left is [walked](super::walk) one component at a time. So is every path where the host has no `openat2`.

use alloc::borrow::ToOwned;
use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::general::{
    AT_EACCESS, AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW, O_DIRECTORY, O_NOFOLLOW, O_PATH, RESOLVE_BENEATH, RESOLVE_IN_ROOT,
    RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV, S_IFLNK,
};
use sinter_machine::HostFd;
use sinter_machine::sys::path::{self, How, Name};

use super::synthetic::{Link, Synthetic};
use super::{HostFile, View, may_be_in_proc, split_device, type_of};
use crate::abi::errno::{EACCES, EINVAL, ELOOP, ENOENT, ENOTDIR, EXDEV};
use crate::abi::{Result, Stat};
use crate::file::OpenFile;
use crate::identity::{Caller, Credentials};

/// The flags that keep a lookup below its first directory.
pub(super) const SCOPED: u64 = (RESOLVE_BENEATH | RESOLVE_IN_ROOT) as u64;

/// What the monitor puts in the place of a proc file system's entries.
pub trait Overlay {
    /// The entry `name` of `proc`, which is the top of a proc file system, unless the host's is right.
    fn entry(&self, proc: &OpenFile, name: &[u8]) -> Option<OpenFile>;

    /// Whether the host's entry `name` at the top of a proc file system must not be seen.
    fn hides(&self, name: &[u8]) -> bool;

    /// What stands for `file`, which is the host's entry `name` of a `directory` further down in a proc file system.
    fn amend(&self, directory: &OpenFile, file: OpenFile, name: &[u8]) -> OpenFile;
}

/// A path to resolve.
#[derive(Clone)]
pub struct Lookup<'a> {
    /// For whom.
    pub caller: &'a Caller,
    /// With which credentials: usually the caller's.
    pub credentials: &'a Credentials,
    /// The guests' part of `/proc`.
    pub overlay: &'a dyn Overlay,
    /// The caller's view of the tree.
    pub view: Arc<View>,
    /// Where the path starts, if that is neither the root nor the working directory.
    pub directory: Option<OpenFile>,
    /// The path. An empty one names its start.
    pub path: CString,
}

/// Whether a component could name a process's directory in a proc file system.
pub(super) fn may_name_process(name: &[u8]) -> bool {
    matches!(name, b"self" | b"thread-self") || (!name.is_empty() && name.iter().all(u8::is_ascii_digit))
}

pub(super) fn c_string(bytes: &[u8]) -> Result<CString> {
    CString::new(bytes).map_err(|_| EINVAL)
}

impl Lookup<'_> {
    /// Makes a host call with the lookup's root, umask and credentials.
    #[inline]
    pub fn call<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.view.call(self.credentials, call)
    }

    fn is_absolute(&self) -> bool {
        self.path.as_bytes().starts_with(b"/")
    }

    /// The file where the path starts.
    pub fn start(&self) -> &OpenFile {
        self.directory
            .as_ref()
            .unwrap_or_else(|| if self.is_absolute() { self.view.root.file() } else { &self.view.cwd })
    }

    /// The start, if the host may be given it.
    fn host_start(&self) -> Result<Option<&HostFd>> {
        match self.start().downcast::<HostFile>() {
            Some(start) if !start.is_in_proc()? => Ok(Some(start.descriptor())),
            _ => Ok(None),
        }
    }

    fn components(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.path.as_bytes().split(|&byte| byte == b'/')
    }

    fn is_plain(&self) -> bool {
        !self.components().any(may_name_process)
    }

    /// `None` if the path has to be walked.
    fn open_on_host(&self, how: How) -> Result<Option<HostFile>> {
        let Some(start) = self.host_start()?.filter(|_| path::can_restrict_lookups()) else { return Ok(None) };
        let open = |resolve: u32| {
            let how = How { resolve: how.resolve | u64::from(resolve), ..how };
            self.call(|| path::open((start, &self.path), how)).map(HostFile::new)
        };
        if !(self.is_absolute() && self.view.root.may_cross_mount(self.path.as_bytes())) {
            match open(RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS) {
                Err(EXDEV) if self.is_absolute() => self.view.root.note_crossing(self.path.as_bytes()),
                Err(EXDEV) => {}
                result => return result.map(Some),
            }
        }
        if self.is_plain() {
            match open(RESOLVE_NO_SYMLINKS) {
                Err(ELOOP) => {}
                result => return result.map(Some),
            }
        }
        match open(RESOLVE_NO_MAGICLINKS) {
            Ok(file) => Ok((!file.is_in_proc()?).then_some(file)),
            Err(ENOENT | ELOOP | EACCES | ENOTDIR) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// `openat2`. The flags must be valid.
    pub fn open(&self, how: How) -> Result<OpenFile> {
        let on_host = How { flags: super::without_terminal(how.flags as u32).into(), ..how };
        match self.open_on_host(on_host)? {
            Some(file) => Ok(super::describe(file, how.flags as u32)),
            None => self.open_by_walk(how),
        }
    }

    /// The file that the path names. It may be an open file of any kind, reached by a descriptor or a magic link.
    pub fn find(&self, follow: bool) -> Result<OpenFile> {
        self.find_with(if follow { 0 } else { O_NOFOLLOW })
    }

    fn find_with(&self, flags: u32) -> Result<OpenFile> {
        if self.path.is_empty() {
            return Ok(self.start().clone());
        }
        let how = How { flags: (flags | O_PATH).into(), ..How::default() };
        match self.open_on_host(how)? {
            Some(file) => Ok(super::describe(file, how.flags as u32)),
            None => self.find_by_walk(how),
        }
    }

    /// The directory that the path names, for `chdir`. The caller must be allowed to search it.
    pub fn find_directory(&self) -> Result<OpenFile> {
        let inside = Lookup { directory: Some(self.find(true)?), path: c".".to_owned(), ..self.clone() };
        inside.open(How { flags: (O_PATH | O_DIRECTORY).into(), ..How::default() })
    }

    /// The directory of the path's last component, and that component with any slashes after it.
    pub fn parent(&self) -> Result<(OpenFile, &CStr)> {
        let bytes = self.path.as_bytes();
        let end = bytes.iter().rposition(|&byte| byte != b'/').unwrap_or(0);
        let Some(slash) = bytes[..end].iter().rposition(|&byte| byte == b'/') else {
            return Ok((self.start().clone(), &self.path));
        };
        let above = Lookup { path: c_string(&bytes[..=slash])?, ..self.clone() };
        Ok((above.find(true)?, &self.path.as_c_str()[slash + 1..]))
    }

    /// Makes a host call that adds or removes the path's last component, and does not follow it.
    pub fn in_parent<T>(&self, call: impl FnOnce(Name) -> Result<T>) -> Result<T> {
        let (parent, name) = self.parent()?;
        let parent = host_directory(&parent)?;
        self.call(|| call((parent, name)))
    }

    /// Asks the host about the path without following its last link, if no other link can be on the way. Such calls take
    /// no `RESOLVE_*` flags, so a link in mid-path could lead them through the monitor's `/proc/self`.
    pub fn ask_host<T>(&self, call: impl FnOnce(Name) -> Result<T>) -> Result<Option<T>> {
        let passes_no_name = self.components().rev().skip(1).all(|name| matches!(name, b"" | b"." | b".."));
        if self.path.is_empty() || !passes_no_name || !self.is_plain() {
            return Ok(None);
        }
        self.host_start()?.map(|start| self.call(|| call((start, &self.path)))).transpose()
    }

    /// `stat`, or `lstat`.
    pub fn stat(&self, follow: bool) -> Result<Stat> {
        if let Some(words) = self.ask_host(|name| path::stat(name, AT_SYMLINK_NOFOLLOW))? {
            let stat: Stat = zerocopy::transmute!(words);
            if !(may_be_in_proc(split_device(stat.device).0, stat.block_size) || follow && type_of(&stat) == S_IFLNK) {
                return Ok(stat);
            }
        }
        self.find(follow)?.file.stat()
    }

    /// `readlink`.
    pub fn read_link(&self) -> Result<Vec<u8>> {
        // Most names are no links, and then this is the only call.
        self.ask_host(path::read_link)?;
        let link = self.find(false)?;
        let not_a_link = if self.path.is_empty() { ENOENT } else { EINVAL };
        match (link.downcast::<Synthetic>(), link.file.host_fd()) {
            (Some(synthetic), _) if type_of(&link.file.stat()?) == S_IFLNK => {
                match synthetic.node().link(self.caller)? {
                    Link::Text(text) => Ok(text),
                    Link::File(file) => self.path_of(&file),
                }
            }
            (None, Some(link)) => self
                .call(|| path::read_link((link, c"")))
                .map_err(|errno| if errno == ENOENT { not_a_link } else { errno }),
            _ => Err(not_a_link),
        }
    }

    /// What a file's link in `/proc/PID/fd` reads, from the lookup's root.
    pub fn path_of(&self, file: &OpenFile) -> Result<Vec<u8>> {
        match file.downcast::<HostFile>() {
            Some(host) => self.call(|| super::path_of(host.descriptor())),
            None => Ok(file.file.link_text()),
        }
    }

    /// Checks that the lookup's credentials allow `mode`, made of `R_OK`, `W_OK` and `X_OK`, on a file.
    pub fn check_access(&self, file: &OpenFile, mode: u32) -> Result<()> {
        match file.file.host_fd() {
            Some(host) => self.call(|| path::access((host, c""), mode, AT_EMPTY_PATH | AT_EACCESS)),
            None => super::synthetic::check_mode(&file.file.stat()?, self.credentials, mode),
        }
    }
}

/// The host's descriptor for a directory in which an entry is to be made or removed.
pub fn host_directory(directory: &OpenFile) -> Result<&HostFd> {
    directory.file.host_fd().ok_or(if directory.downcast::<Synthetic>().is_some() { EACCES } else { ENOTDIR })
}
