//! Resolving a path one component at a time, as path_resolution(7) says, with the guests' `/proc` in the host's place.

use alloc::ffi::CString;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    O_ACCMODE, O_CREAT, O_DIRECTORY, O_EXCL, O_NOFOLLOW, O_PATH, O_RDONLY, O_WRONLY, R_OK, RESOLVE_BENEATH,
    RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV, S_IFDIR, S_IFLNK, W_OK,
};
use sinter_machine::sys::path::{self, How};

use super::lookup::{SCOPED, c_string, may_name_process};
use super::synthetic::{Link, PathOnly, Synthetic};
use super::{HostFile, Lookup, describe, is_monitor, reopen, type_of, without_terminal};
use crate::abi::Result;
use crate::abi::errno::{EACCES, EEXIST, EISDIR, ELOOP, ENOENT, ENOTDIR, ENXIO, EXDEV};
use crate::file::PipeEnd;
use crate::file::{Description, OpenFile};

/// Linux's `MAXSYMLINKS`.
const MAX_LINKS: usize = 40;
/// How many of the directories passed are kept for `..`, each with a host descriptor.
const MAX_DEPTH: usize = 256;

/// Where a walk ends.
enum End {
    /// At a file.
    File(OpenFile),
    /// At an entry of a host directory, which need not exist.
    Entry(OpenFile, CString),
}

struct Walk<'a> {
    lookup: &'a Lookup<'a>,
    how: How,
    here: OpenFile,
    /// The directories that led here, since the last jump.
    above: Vec<OpenFile>,
    /// The components that are left, last first. A closing slash is an empty one.
    left: Vec<Vec<u8>>,
    links: usize,
}

impl Walk<'_> {
    fn resolves(&self, flag: u32) -> bool {
        self.how.resolve & u64::from(flag) != 0
    }

    fn has(&self, flags: u32) -> bool {
        self.how.flags as u32 & flags == flags
    }

    fn push(&mut self, path: &[u8]) {
        if path.ends_with(b"/") && self.left.is_empty() {
            self.left.push(Vec::new());
        }
        self.left.extend(path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(<[u8]>::to_vec));
    }

    fn jump(&mut self, to: OpenFile) -> Result<()> {
        if self.resolves(RESOLVE_NO_XDEV) && to.file.stat()?.device != self.here.file.stat()?.device {
            return Err(EXDEV);
        }
        self.here = to;
        self.above.clear();
        Ok(())
    }

    fn open_entry(&self, directory: &HostFile, name: &[u8], flags: u32, resolve: u32) -> Result<OpenFile> {
        let resolve = u64::from(resolve) | self.how.resolve & u64::from(RESOLVE_NO_XDEV);
        let (name, how) = (c_string(name)?, How { flags: (O_PATH | flags).into(), mode: 0, resolve });
        let found = self.lookup.call(|| path::open((directory.descriptor(), &name), how))?;
        Ok(describe(HostFile::new(found), O_PATH))
    }

    /// An entry of the present directory. A link is not followed.
    fn entry(&self, name: &[u8]) -> Result<OpenFile> {
        let Some(directory) = self.here.downcast::<HostFile>() else {
            let synthetic = self.here.downcast::<Synthetic>().ok_or(ENOTDIR)?;
            return synthetic.entry(self.lookup.caller, name).map(|entry| entry.unwrap_or_else(|| self.here.clone()));
        };
        if !directory.is_in_proc()? {
            return self.open_entry(directory, name, O_NOFOLLOW, 0);
        }
        if directory.is_proc_top()?
            && let Some(entry) = self.lookup.overlay.entry(&self.here, name)
        {
            return Ok(entry);
        }
        let entry = self.open_entry(directory, name, O_NOFOLLOW, 0)?;
        let is_task = name.iter().all(u8::is_ascii_digit) && type_of(&entry.file.stat()?) == S_IFDIR;
        match entry.file.host_fd() {
            Some(task) if is_task && (self.lookup.overlay.hides(name) || self.lookup.call(|| is_monitor(task))?) => {
                Err(ENOENT)
            }
            _ => Ok(self.lookup.overlay.amend(&self.here, entry, name)),
        }
    }

    fn go_up(&mut self) -> Result<()> {
        let in_proc = self.here.downcast::<HostFile>().map_or(Ok(false), HostFile::is_in_proc)?;
        self.entry(b".")?;
        self.here = match self.above.pop() {
            // What is above a host directory inside a guest's is the guest's, and not its stand-in's.
            Some(above) if in_proc || self.how.resolve & SCOPED != 0 => above,
            None if self.resolves(RESOLVE_BENEATH) => return Err(EXDEV),
            None if self.how.resolve & SCOPED != 0 => return Ok(()),
            _ => self.entry(b"..")?,
        };
        if in_proc { self.reenter() } else { Ok(()) }
    }

    /// If the present directory is a process's on the host, enters it again by name: it may be a stand-in's.
    fn reenter(&mut self) -> Result<()> {
        if self.here.downcast::<HostFile>().map_or(Ok(false), HostFile::is_in_proc)? {
            let path = self.lookup.path_of(&self.here)?;
            if let Some(name) = path.rsplit(|&byte| byte == b'/').next().filter(|name| may_name_process(name)) {
                self.here = self.entry(b"..")?;
                self.here = self.entry(name)?;
            }
        }
        Ok(())
    }

    fn go_down(&mut self, entry: OpenFile) -> Result<()> {
        if self.above.len() == MAX_DEPTH {
            if self.how.resolve & SCOPED != 0 {
                return Err(ELOOP.because("the path is too deep for a scoped lookup"));
            }
            self.above.clear();
        }
        self.above.push(core::mem::replace(&mut self.here, entry));
        Ok(())
    }

    fn read_link(&self, link: &OpenFile, name: &[u8]) -> Result<Link> {
        if let Some(synthetic) = link.downcast::<Synthetic>() {
            return synthetic.node().link(self.lookup.caller);
        }
        let (Some(directory), Some(link)) = (self.here.downcast::<HostFile>(), link.file.host_fd()) else {
            return Err(ELOOP);
        };
        if directory.is_in_proc()? && !directory.is_proc_top()? {
            return self.open_entry(directory, name, 0, 0).map(Link::File);
        }
        // The host checks `fs.protected_symlinks` before it refuses to follow.
        let resolve = if path::can_restrict_lookups() { RESOLVE_NO_SYMLINKS } else { 0 };
        if self.left.is_empty() && self.open_entry(directory, name, 0, resolve).err() == Some(EACCES) {
            return Err(EACCES);
        }
        self.lookup.call(|| path::read_link((link, c""))).map(Link::Text)
    }

    fn follow(&mut self, link: &OpenFile, name: &[u8]) -> Result<()> {
        self.links += 1;
        if self.links > MAX_LINKS || self.resolves(RESOLVE_NO_SYMLINKS) {
            return Err(ELOOP);
        }
        match self.read_link(link, name)? {
            Link::File(_) if self.resolves(RESOLVE_NO_MAGICLINKS) => Err(ELOOP),
            Link::File(_) if self.how.resolve & SCOPED != 0 => Err(EXDEV),
            Link::File(file) => self.jump(PathOnly::strip(file)),
            Link::Text(text) => {
                self.push(&text);
                match text.first() {
                    Some(b'/') if self.resolves(RESOLVE_BENEATH) => Err(EXDEV),
                    Some(b'/') if self.how.resolve & SCOPED != 0 => self.jump(self.lookup.start().clone()),
                    Some(b'/') => self.jump(self.lookup.view.root.file().clone()),
                    _ => Ok(()),
                }
            }
        }
    }

    /// With `O_CREAT` it ends at an entry where it can, so that the host makes its own checks for creating that.
    fn run(mut self) -> Result<End> {
        while let Some(name) = self.left.pop() {
            let is_last = self.left.is_empty();
            match &name[..] {
                _ if self.has(O_CREAT) && matches!(&self.left[..], [slash] if slash.is_empty()) => return Err(EISDIR),
                b"" if type_of(&self.here.file.stat()?) != S_IFDIR => return Err(ENOTDIR),
                b"" => continue,
                b"." => {
                    self.entry(b".")?;
                    continue;
                }
                b".." => {
                    self.go_up()?;
                    continue;
                }
                _ => {}
            }
            let ends_by_name = is_last && self.has(O_CREAT) && self.here.downcast::<HostFile>().is_some();
            let entry = match self.entry(&name) {
                Err(ENOENT) if ends_by_name => return Ok(End::Entry(self.here, c_string(&name)?)),
                entry => entry?,
            };
            let follows = !is_last || !(self.has(O_NOFOLLOW) || self.has(O_CREAT | O_EXCL));
            if follows && type_of(&entry.file.stat()?) == S_IFLNK {
                self.follow(&entry, &name)?;
            } else if ends_by_name && entry.downcast::<HostFile>().is_some() {
                return Ok(End::Entry(self.here, c_string(&name)?));
            } else {
                self.go_down(entry)?;
            }
        }
        Ok(End::File(self.here))
    }
}

impl Lookup<'_> {
    fn walk(&self, how: How) -> Result<End> {
        if how.resolve & u64::from(RESOLVE_BENEATH) != 0 && self.path.as_bytes().starts_with(b"/") {
            return Err(EXDEV);
        }
        let here = self.start().clone();
        let mut walk = Walk { lookup: self, how, here, above: Vec::new(), left: Vec::new(), links: 0 };
        walk.push(self.path.as_bytes());
        walk.run()
    }

    pub(super) fn find_by_walk(&self, how: How) -> Result<OpenFile> {
        match self.walk(how)? {
            End::File(file) => Ok(file),
            End::Entry(..) => Err(ENOENT),
        }
    }

    pub(super) fn open_by_walk(&self, how: How) -> Result<OpenFile> {
        let flags = how.flags as u32;
        match self.walk(how)? {
            End::File(_) if flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL => Err(EEXIST),
            End::File(file) => self.reopen(&file, how),
            End::Entry(directory, name) => {
                let how = How { flags: without_terminal(flags).into(), resolve: RESOLVE_NO_SYMLINKS.into(), ..how };
                let directory = super::host_directory(&directory)?;
                self.call(|| path::open((directory, &name), how)).map(|file| describe(HostFile::new(file), flags))
            }
        }
    }

    /// Opens a file that has been found.
    pub fn reopen(&self, file: &OpenFile, how: How) -> Result<OpenFile> {
        let flags = how.flags as u32;
        if let Some(host) = file.downcast::<HostFile>() {
            return self.call(|| reopen(host.descriptor(), how)).map(|file| describe(HostFile::new(file), flags));
        }
        let (kind, synthetic) = (type_of(&file.file.stat()?), file.downcast::<Synthetic>());
        let access = match flags & O_ACCMODE {
            O_RDONLY => R_OK,
            O_WRONLY => W_OK,
            _ => R_OK | W_OK,
        };
        match (kind, synthetic) {
            _ if flags & O_DIRECTORY != 0 && kind != S_IFDIR => Err(ENOTDIR),
            (_, Some(synthetic)) if flags & O_PATH != 0 => Ok(describe(synthetic.duplicate(), flags)),
            _ if flags & O_PATH != 0 => Ok(Description::open(PathOnly(file.clone()), O_PATH)),
            (S_IFLNK, _) => Err(ELOOP),
            (S_IFDIR, _) if access != R_OK || flags & O_CREAT != 0 => Err(EISDIR),
            (_, Some(synthetic)) => {
                synthetic.node().check_open(self.caller, access).map(|()| describe(synthetic.duplicate(), flags))
            }
            (_, None) => {
                let pipe = file.downcast::<PipeEnd>().ok_or(ENXIO)?;
                self.check_access(file, access).map(|()| pipe.reopen(super::status_flags(flags)))
            }
        }
    }
}
