//! The directory of a process in another domain. The host has only its stand-in's, so its own monitor is asked.

use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{DT_UNKNOWN, O_NOFOLLOW, O_PATH, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG, W_OK};
use sinter_control::pod::{ProcFile, Question};
use sinter_machine::sys::path::{self, How};

use super::amended::Amended;
use super::number;
use super::subject::Subject;
use super::tree::{Access, Item, Place, item_named};
use crate::abi::errno::{EACCES, EINVAL, EIO, ENOENT, ESRCH};
use crate::abi::{Pid, Result, Stat};
use crate::file::OpenFile;
use crate::fs::{self, Entry, HostFile, Link, Node, Synthetic};
use crate::identity::Caller;
use crate::process::{PidNamespace, domain};
use crate::sched::{self, Thread};

/// As in `task/TID/fd/N`.
const MOST_COMPONENTS: usize = 4;

/// A place under the directory of a process that may be in another domain.
#[derive(Clone)]
struct Remote {
    /// The directory of its stand-in.
    top: OpenFile,
    pid: Pid,
    path: Vec<u8>,
    mode: u32,
}

/// What stands for `host`, which is the host's entry `name` of `directory` in a proc file system, unless that is right.
pub(super) fn entry(caller: &Caller, directory: &OpenFile, host: &OpenFile, name: &[u8]) -> Option<OpenFile> {
    let (item, access) = item_named(name)?;
    let pid = number(fs::last_component(&directory.file.link_text()))?;
    let place = Remote { top: directory.clone(), pid, path: name.into(), mode: 0 };
    match item {
        // The kernel refuses the stand-in's as it would the process's.
        _ if access == Access::Private && !place.may_inspect(caller) => None,
        Item::Text(_) => Some(Amended::over(host.clone(), move |caller, hosts| match place.ask(caller) {
            Some(file) if place.path == b"status" => Ok(with_ids_of(&hosts, &file?.text)),
            Some(file) => Ok(file?.text),
            None => Ok(hosts),
        })),
        Item::Tasks | Item::Descriptors | Item::Infos | Item::Link(_) => {
            let mode = host.file.stat().ok()?.mode;
            place.ask(caller).map(|_| Synthetic::found(Remote { mode, ..place }))
        }
        _ => None,
    }
}

/// A process cannot lie about its ids, so those lines are the kernel's.
fn with_ids_of(hosts: &[u8], text: &[u8]) -> Vec<u8> {
    let lines = |text| <[u8]>::split_inclusive(text, |&byte| byte == b'\n');
    let is_id = |line: &&[u8]| line.starts_with(b"Uid:") || line.starts_with(b"Gid:");
    let place = lines(text).position(|line| is_id(&line)).unwrap_or(0);
    let (before, after) = (lines(text).take(place), lines(text).skip(place).filter(|line| !is_id(line)));
    before.chain(lines(hosts).filter(is_id)).chain(after).flatten().copied().collect()
}

impl Remote {
    /// The stand-in has the rights of the process, so the kernel can tell.
    fn may_inspect(&self, caller: &Caller) -> bool {
        fs::as_caller(caller, None, || path::read_link((fs::host_directory(&self.top)?, c"exe"))).is_ok()
    }

    /// `None` if no other domain has the process.
    fn ask(&self, caller: &Caller) -> Option<Result<ProcFile>> {
        let (pid, path, may_inspect) = (self.pid, self.path.clone(), self.may_inspect(caller));
        let user = sched::host_call(|| fs::user_of(pid)).ok()?;
        let file = domain::ask(&caller.thread, Question::File { pid, user, path, may_inspect }).file?;
        // Another number could make the caller's syscall start again, or look like a result.
        let known = |number| [EACCES, ENOENT, ESRCH].into_iter().find(|errno| errno.number() == number);
        Some(file.map_err(|number| known(number).unwrap_or(EIO)))
    }

    fn text(&self, caller: &Caller) -> Result<Vec<u8>> {
        self.ask(caller).unwrap_or(Err(ENOENT)).map(|file| file.text)
    }

    fn of_standin(&self, caller: &Caller, name: &[u8]) -> Result<OpenFile> {
        let name = CString::new(name).map_err(|_| EINVAL)?;
        let how = How { flags: (O_PATH | O_NOFOLLOW).into(), ..How::default() };
        let file = fs::as_caller(caller, None, || path::open((fs::host_directory(&self.top)?, &name), how))?;
        Ok(fs::describe(HostFile::new(file), O_PATH))
    }
}

impl Node for Remote {
    fn stat(&self) -> Stat {
        let top = self.top.file.stat().unwrap_or_default();
        let hash = self.path.iter().fold(0, |hash: u32, &byte| hash.wrapping_mul(16_777_619) ^ u32::from(byte));
        Stat { inode: (self.pid as u64) << 32 | u64::from(hash), mode: self.mode, links: 1, size: 0, ..top }
    }

    fn path(&self) -> Vec<u8> {
        [&self.top.file.link_text(), &b"/"[..], &self.path].concat()
    }

    fn check_open(&self, _: &Caller, access: u32) -> Result<()> {
        if access & W_OK == 0 { Ok(()) } else { Err(EACCES) }
    }

    fn entry(&self, caller: &Caller, name: &[u8]) -> Result<OpenFile> {
        let path = match (name, self.path.iter().rposition(|&byte| byte == b'/')) {
            (b"..", None) => return Ok(self.top.clone()),
            (b"..", Some(slash)) => self.path[..slash].into(),
            _ if matches!(item_named(name), Some((Item::StandIn, _))) => return self.of_standin(caller, name),
            _ => [&self.path, &b"/"[..], name].concat(),
        };
        let place = Self { path, ..self.clone() };
        let mode = place.ask(caller).unwrap_or(Err(ENOENT))?.mode;
        let is_sound = matches!(mode & S_IFMT, S_IFDIR | S_IFLNK | S_IFREG);
        is_sound.then(|| Synthetic::found(Self { mode: mode & (S_IFMT | 0o777), ..place })).ok_or(EIO)
    }

    fn list(&self, caller: &Caller) -> Result<Vec<Entry>> {
        let text = self.text(caller)?;
        let names =
            text.split(|&byte| byte == b'/').filter(|name| number(name).is_some() || item_named(name).is_some());
        Ok(names.map(|name| (name.into(), DT_UNKNOWN)).collect())
    }

    fn link(&self, caller: &Caller) -> Result<Link> {
        self.text(caller).map(Link::Text)
    }

    fn contents(&self, caller: &Caller) -> Result<Vec<u8>> {
        self.text(caller)
    }
}

/// What is at `path` in the directory of a process. `None` if that is not in this domain.
pub fn read_for_other_domain(
    thread: &Arc<Thread>,
    pid: Pid,
    path: &[u8],
    may_inspect: bool,
) -> Option<Result<ProcFile>> {
    let process = PidNamespace::of_pod().process(pid).ok().filter(|process| process.pid == pid)?;
    let stranger = super::stranger(thread, &*process.first_member()?);
    let subject = Subject { proc: fs::own_proc().ok()?, process, thread: None, is_vouched_for: may_inspect };
    Some(read(Place::top(subject), path, &stranger))
}

fn read(top: OpenFile, path: &[u8], stranger: &Caller) -> Result<ProcFile> {
    fn node(file: &OpenFile) -> Result<&Place> {
        file.downcast::<Synthetic>().and_then(Synthetic::downcast::<Place>).ok_or(ENOENT)
    }
    let mut names = path.splitn(MOST_COMPONENTS, |&byte| byte == b'/');
    let file = names.try_fold(top, |here, name| match node(&here)? {
        directory if directory.stat().mode & S_IFMT == S_IFDIR && name != b".." => directory.entry(stranger, name),
        _ => Err(ENOENT),
    })?;
    let (node, mode) = (node(&file)?, file.file.stat()?.mode);
    let text = match mode & S_IFMT {
        S_IFDIR => node.list(stranger)?.into_iter().flat_map(|(name, _)| name.into_iter().chain(*b"/")).collect(),
        S_IFLNK => match node.link(stranger)? {
            Link::Text(text) => text,
            Link::File(file) => file.file.link_text(),
        },
        _ => node.check_open(stranger, 0).and_then(|()| node.contents(stranger))?,
    };
    Ok(ProcFile { mode, text })
}
