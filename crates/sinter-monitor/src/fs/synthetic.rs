//! Files that the monitor makes up, and that paths can lead to.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;

use linux_raw_sys::general::{
    CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, DT_DIR, O_PATH, S_IFDIR, SEEK_CUR, SEEK_SET, W_OK, X_OK,
};
use sinter_machine::Lock;
use zerocopy::IntoBytes;

use super::type_of;
use crate::abi::errno::{EACCES, EINVAL, EISDIR, ENOTDIR};
use crate::abi::{PAGE_SIZE, Result, Sink, Source, Stat};
use crate::file::{Description, File, Io, OpenFile};
use crate::identity::{Caller, Credentials};

/// A name in a directory, and its `DT_*` type.
pub type Entry = (Vec<u8>, u32);

/// Where a symbolic link leads.
pub enum Link {
    /// Along this path.
    Text(Vec<u8>),
    /// Straight to this file.
    File(OpenFile),
}

/// A made-up directory, link or regular file. Only the methods that suit its type are called.
pub trait Node: Any + Send + Sync {
    /// Its metadata.
    fn stat(&self) -> Stat;
    /// Its absolute path.
    fn path(&self) -> Vec<u8>;
    /// Checks that it may be opened, with `R_OK`, `W_OK` or both.
    fn check_open(&self, caller: &Caller, access: u32) -> Result<()>;
    /// A directory's entry, which may be `..`.
    fn entry(&self, _caller: &Caller, _name: &[u8]) -> Result<OpenFile> {
        Err(ENOTDIR)
    }
    /// A directory's entries, without `.` and `..`.
    fn list(&self, _caller: &Caller) -> Result<Vec<Entry>> {
        Err(ENOTDIR)
    }
    /// Where a link leads.
    fn link(&self, _caller: &Caller) -> Result<Link> {
        Err(EINVAL)
    }
    /// What a regular file holds now.
    fn contents(&self, caller: &Caller) -> Result<Vec<u8>>;
    /// Takes what is written to a regular file.
    fn store(&self, _caller: &Caller, _bytes: &[u8]) -> Result<()> {
        Err(EINVAL)
    }
}

/// A node as an open file. What it holds is made when it is read from the start, and kept for the reads that follow.
pub struct Synthetic {
    node: Arc<dyn Node>,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    /// In bytes, or in a directory's entries.
    position: u64,
    contents: Option<Arc<[u8]>>,
    entries: Option<Arc<[Entry]>>,
}

/// Checks `mode`, made of `R_OK`, `W_OK` and `X_OK`, against a file's permission bits.
pub fn check_mode(stat: &Stat, credentials: &Credentials, mode: u32) -> Result<()> {
    let in_group = credentials.group.filesystem == stat.gid || credentials.groups.contains(&stat.gid);
    let shift = if credentials.user.filesystem == stat.uid { 6 } else { 3 * u32::from(in_group) };
    let may_override = credentials.has(CAP_DAC_OVERRIDE) || (mode & W_OK == 0 && credentials.has(CAP_DAC_READ_SEARCH));
    let can_be_overridden = mode & X_OK == 0 || type_of(stat) == S_IFDIR || stat.mode & 0o111 != 0;
    if mode & !(stat.mode >> shift) == 0 || (may_override && can_be_overridden) { Ok(()) } else { Err(EACCES) }
}

/// A `linux_dirent64` if `wide`, or else a `linux_dirent`.
fn record(inode: u64, next: u64, name: &[u8], kind: u32, wide: bool) -> Vec<u8> {
    let length = (20 + name.len()).next_multiple_of(8);
    let mut bytes = [[inode, next].as_bytes(), (length as u16).as_bytes()].concat();
    bytes.extend(wide.then_some(kind as u8).iter().chain(name));
    bytes.resize(length, 0);
    if !wide {
        bytes[length - 1] = kind as u8;
    }
    bytes
}

impl Synthetic {
    /// A node as the result of a lookup.
    pub fn found(node: impl Node + 'static) -> OpenFile {
        Description::open(Self { node: Arc::new(node), state: Lock::default() }, O_PATH)
    }

    /// The node, if it is an `N`.
    pub fn downcast<N: Node>(&self) -> Option<&N> {
        (&*self.node as &dyn Any).downcast_ref()
    }

    pub(super) fn node(&self) -> &dyn Node {
        &*self.node
    }

    pub(super) fn duplicate(&self) -> Self {
        Self { node: self.node.clone(), state: Lock::default() }
    }

    /// The node as a file that was opened with `flags` and stands at `position`. Nobody's right to it is checked.
    pub fn opened_at(&self, flags: u32, position: u64) -> OpenFile {
        Description::open(
            Self { node: self.node.clone(), state: Lock::new(State { position, ..State::default() }) },
            flags,
        )
    }

    /// Its path from `/proc`, and its position.
    pub fn place(&self) -> (Vec<u8>, u64) {
        let (position, path) = (self.state.lock().position, self.node.path());
        (path.strip_prefix(b"/proc/").or(path.strip_prefix(b"/")).unwrap_or(&path).into(), position)
    }

    fn is_directory(&self) -> bool {
        type_of(&self.node.stat()) == S_IFDIR
    }

    /// An entry, or `None` for `.`.
    pub(super) fn entry(&self, caller: &Caller, name: &[u8]) -> Result<Option<OpenFile>> {
        if !self.is_directory() {
            return Err(ENOTDIR);
        }
        (name != b".").then(|| self.node.entry(caller, name)).transpose()
    }

    /// `getdents64` if `wide`, or else `getdents`.
    pub fn list(&self, caller: &Caller, sink: &mut Sink, wide: bool) -> Result<usize> {
        if !self.is_directory() {
            return Err(ENOTDIR);
        }
        let (mut position, kept) = {
            let state = self.state.lock();
            (state.position, state.entries.clone().filter(|_| state.position != 0))
        };
        let dots = [".", ".."].map(|name| (name.as_bytes().to_vec(), DT_DIR));
        let entries = kept.map_or_else(|| Ok(dots.into_iter().chain(self.node.list(caller)?).collect()), Ok)?;
        let (inode, mut done) = (self.node.stat().inode, 0);
        for (name, kind) in entries.iter().skip(position as usize) {
            let record = record(inode.wrapping_add(position), position + 1, name, *kind, wide);
            match record.len() > sink.remaining() {
                true if done == 0 => return Err(EINVAL.because("the buffer is too small for an entry")),
                true => break,
                false => done += sink.put(&record)?,
            }
            position += 1;
        }
        *self.state.lock() = State { position, contents: None, entries: Some(entries) };
        Ok(done)
    }
}

impl File for Synthetic {
    fn read(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        if self.is_directory() {
            return Err(EISDIR);
        }
        let (position, kept) = {
            let state = self.state.lock();
            (io.offset.unwrap_or(state.position), state.contents.clone())
        };
        let contents =
            kept.filter(|_| position != 0).map_or_else(|| self.node.contents(io.caller).map(Arc::from), Ok)?;
        let count = sink.put(contents.get(position as usize..).unwrap_or_default())?;
        let mut state = self.state.lock();
        state.contents = Some(contents);
        if io.offset.is_none() {
            state.position = position + count as u64;
        }
        Ok(count)
    }

    fn write(&self, io: Io, source: &mut Source) -> Result<usize> {
        let (length, mut bytes) = (source.remaining(), Vec::new());
        source.append_to(&mut bytes, PAGE_SIZE)?;
        self.node.store(io.caller, &bytes).map(|()| length)
    }

    fn is_positioned(&self) -> bool {
        true
    }

    fn seek(&self, offset: i64, whence: u32) -> Result<u64> {
        let mut state = self.state.lock();
        let position = match whence {
            SEEK_SET => Some(offset),
            SEEK_CUR => offset.checked_add(state.position as i64),
            _ => None,
        };
        state.position = position.and_then(|position| u64::try_from(position).ok()).ok_or(EINVAL)?;
        Ok(state.position)
    }

    fn stat(&self) -> Result<Stat> {
        Ok(self.node.stat())
    }

    fn link_text(&self) -> Vec<u8> {
        self.node.path()
    }
}

/// An `O_PATH` descriptor for a file of the monitor's that has no name, such as a pipe. It keeps that file open.
pub(super) struct PathOnly(pub(super) OpenFile);

impl PathOnly {
    /// The file that `file` stands for.
    pub(super) fn strip(file: OpenFile) -> OpenFile {
        file.downcast::<Self>().map(|inner| inner.0.clone()).unwrap_or(file)
    }
}

impl File for PathOnly {
    fn stat(&self) -> Result<Stat> {
        self.0.file.stat()
    }

    fn link_text(&self) -> Vec<u8> {
        self.0.file.link_text()
    }
}
