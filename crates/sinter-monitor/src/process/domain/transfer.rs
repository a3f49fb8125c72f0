//! Taking a descriptor table to another monitor.
//!
//! A pipe, an eventfd, a timerfd or a connection of this monitor's becomes the kernel's first, for all who hold it. So does
//! an epoll instance, unless the table alone holds it.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{O_ACCMODE, O_NOFOLLOW, O_PATH, S_IFREG, SEEK_SET};
use serde::{Deserialize, Serialize};
use sinter_machine::HostFd;
use sinter_machine::sys::io;
use sinter_machine::sys::path::{self, How};

use super::Hooks;
use crate::abi::errno::{EACCES, EBUSY, EINVAL, EMFILE, ENOENT, ESRCH};
use crate::abi::{Fd, Pid, Result, Stat};
use crate::file::{self, Descriptors, OpenFile, Ownership, Packed};
use crate::fs::{self, Node, Synthetic};
use crate::host::Watched;
use crate::identity::{self, Caller};
use crate::net::{self, Socket};
use crate::poll::{Epoll, EpollEvent, Listed};
use crate::process::{OutsiderFile, PidFile, SignalFd, Task};
use crate::sched;
use crate::signal::SigSet;

/// A table, without the host descriptors that go beside it.
#[derive(Serialize, Deserialize)]
pub struct Description {
    /// Each open file once, with its flags and its owner.
    files: Vec<(File, u32, Option<Ownership>)>,
    /// Each number, with the index of its file and whether exec closes it.
    slots: Vec<(i32, usize, bool)>,
}

/// An epoll entry's number, the index of its file, its bits and its data.
type Entry = (i32, usize, u32, u64);

#[derive(Serialize, Deserialize)]
enum File {
    /// These four each take the next host descriptor.
    Host,
    Socket(Box<net::Exported>),
    /// A pidfd, and whether the pid is still that of a process which the old monitor knows.
    Process(Pid, bool),
    Signals(SigSet),
    /// Its own entries, and those in the kernel's instance if it has one. That and a tether are then the next two descriptors.
    Epoll(Vec<Entry>, Option<Vec<Entry>>),
    /// A [`Packed`] file, with the indices of those that it holds. It takes the next host descriptor.
    Packed(Vec<u8>, Vec<usize>),
    /// A file that the monitor makes up: its path under `/proc`, its position, and whether the next host descriptor is the
    /// host's file at that path.
    Proc(Vec<u8>, u64, bool),
}

/// A file's place in `opens`, to which it is added if it is new.
fn index_of(indices: &mut BTreeMap<usize, usize>, opens: &mut Vec<OpenFile>, open: OpenFile) -> usize {
    let index = *indices.entry(Arc::as_ptr(&open).addr()).or_insert(opens.len());
    opens.extend((index == opens.len()).then_some(open));
    index
}

/// Describes the table of a process whose tasks stand still. It goes on working here, whatever the outcome.
pub fn describe(task: &Task) -> Result<(Description, Vec<HostFd>)> {
    let table = &task.files;
    let (mut opens, mut indices, mut slots) = (Vec::new(), BTreeMap::new(), Vec::new());
    for (fd, open) in table.list() {
        slots.push((fd.0, index_of(&mut indices, &mut opens, open), table.closes_on_exec(fd)?));
    }
    let mut packed = BTreeMap::new();
    for index in 0..opens.len() {
        let Packed { bytes, files } = match opens[index].file.pack() {
            // A child need not wait for the requests on its parent's ring, and can only close it.
            Some(Err(EBUSY)) if !task.process.has_used_ring.load(Relaxed) => continue,
            Some(outcome) => outcome?,
            None => continue,
        };
        let held = files.into_iter().map(|open| index_of(&mut indices, &mut opens, open)).collect();
        packed.insert(Arc::as_ptr(&opens[index]).addr(), File::Packed(bytes, held));
    }
    let mut descriptors = Vec::new();
    let describe = |open: &OpenFile| {
        let file = if let Some(packed) = packed.remove(&Arc::as_ptr(open).addr()) {
            descriptors.push(super::departure::host_copy(open)?);
            packed
        } else if let Some(epoll) = open.downcast::<Epoll>() {
            let entry = |(fd, address, EpollEvent { bits, data })| Some((fd, *indices.get(&address)?, bits, data));
            let entries = |listed: Vec<Listed>| listed.into_iter().filter_map(entry).collect();
            // The table's references, and the one in `opens`.
            let own = slots.iter().filter(|slot| Arc::ptr_eq(&opens[slot.1], open)).count() + 1;
            let is_shared = epoll.is_shared() || Arc::strong_count(open) > own;
            let shared = is_shared.then(|| epoll.share_with_domain((&task.caller, task))).transpose()?;
            let shared = shared.map(|(hosts, listed)| {
                descriptors.extend(hosts);
                entries(listed)
            });
            File::Epoll(entries(epoll.requests()), shared)
        } else if let Some((path, position)) = open.downcast::<Synthetic>().map(Synthetic::place) {
            let host = open_in_proc(&path, open.flags(), position)?;
            let has_host = host.map(|host| descriptors.push(host)).is_some();
            File::Proc(path, position, has_host)
        } else if let Some(host) = super::export_event_file(task, open) {
            descriptors.push(host?);
            match (open.downcast::<SignalFd>(), open.downcast(), open.downcast::<OutsiderFile>()) {
                (Some(signals), ..) => File::Signals(signals.mask()),
                (_, Some(PidFile(process)), _) => File::Process(process.pid, process.unless_reaped().is_ok()),
                (.., outsider) => File::Process(outsider.ok_or(EINVAL)?.pid, false),
            }
        } else if let Ok(socket) = Socket::of(open) {
            File::Socket(socket.export(&task.caller, task, open, &mut descriptors)?.into())
        } else {
            descriptors.push(net::host_descriptor(&task.caller, task, open)?);
            File::Host
        };
        Ok((file, open.flags(), open.notifier.get().map(|notifier| notifier.ownership())))
    };
    let files = opens.iter().map(describe).collect::<Result<_>>()?;
    Ok((Description { files, slots }, descriptors))
}

/// The host's file at a path under `/proc`, if it has one. The guest has shown its right when it opened its own.
pub fn open_in_proc(path: &[u8], flags: u32, position: u64) -> Result<Option<HostFd>> {
    let path = CString::new(path).map_err(|_| EINVAL)?;
    let how = How { flags: (flags & (O_ACCMODE | O_PATH) | O_NOFOLLOW).into(), ..How::default() };
    match sched::host_call(|| identity::assume_pod().and_then(|()| path::open((fs::host_proc()?, &path), how))) {
        Err(ENOENT | ESRCH | EACCES) => Ok(None),
        Ok(file) if position != 0 => io::seek(&file, position as i64, SEEK_SET).map(|_| Some(file)),
        opened => opened.map(Some),
    }
}

/// A file in `/proc` of a process or a thread that has gone.
struct Gone(Vec<u8>);

impl Node for Gone {
    fn stat(&self) -> Stat {
        Stat { mode: S_IFREG | 0o444, links: 1, block_size: 1024, ..Stat::default() }
    }

    fn path(&self) -> Vec<u8> {
        [b"/proc/", &self.0[..]].concat()
    }

    fn check_open(&self, _: &Caller, _: u32) -> Result<()> {
        Err(ESRCH)
    }

    fn contents(&self, _: &Caller) -> Result<Vec<u8>> {
        Err(ESRCH)
    }
}

/// What is left to do once the process has a task here.
#[derive(Default)]
pub struct Unfinished {
    opens: Vec<OpenFile>,
    slots: Vec<(i32, usize, bool)>,
    /// Files that may stand for something which this monitor serves, by their indices.
    doubtful: Vec<(usize, File)>,
    /// The epoll entries for those, each with the index of its instance and whether it is in the kernel's.
    entries: Vec<(usize, Entry, bool)>,
    owners: Vec<(usize, Ownership)>,
}

impl Unfinished {
    /// Does that. No guest code may have run.
    pub fn finish(mut self, task: &Task, hooks: Hooks) -> Result<()> {
        for (index, file) in core::mem::take(&mut self.doubtful) {
            let flags = self.at(index)?.flags();
            let own = match file {
                File::Proc(path, position, _) => {
                    let found = (hooks.find)(task, CString::new(path).map_err(|_| EINVAL)?).ok();
                    found.and_then(|found| Some(found.downcast::<Synthetic>()?.opened_at(flags, position)))
                }
                File::Process(pid, _) => {
                    let process = task.process.pid_namespace.process_or_proxy(pid).ok();
                    process.map(|process| file::Description::open(PidFile(process), flags))
                }
                File::Packed(bytes, held) => {
                    let files = held.into_iter().map(|index| self.at(index).cloned()).collect::<Result<_>>()?;
                    Some((hooks.unpack)(Packed { bytes, files }, super::departure::host_copy(self.at(index)?)?, flags)?)
                }
                _ => None,
            };
            let Some(own) = own else { continue };
            for &(fd, _, closes) in self.slots.iter().filter(|slot| slot.1 == index) {
                task.files.replace(&task.caller, Fd(fd), own.clone(), closes)?;
            }
            self.opens[index] = own;
        }
        self.entries.iter().try_for_each(|&entry| self.enter(entry))?;
        let mut owners = core::mem::take(&mut self.owners).into_iter();
        owners.try_for_each(|(index, owner)| self.at(index).map(|open| (hooks.restore_owner)(task, open, owner)))
    }

    fn at(&self, index: usize) -> Result<&OpenFile> {
        self.opens.get(index).ok_or(EINVAL)
    }

    fn enter(&self, (epoll, (fd, index, bits, data), is_shared): (usize, Entry, bool)) -> Result<()> {
        let (epoll, open) = (self.at(epoll)?.downcast::<Epoll>().ok_or(EINVAL)?, self.at(index)?);
        if is_shared {
            epoll.note_shared(Fd(fd), open, EpollEvent { bits, data });
            return Ok(());
        }
        epoll.add(Fd(fd), open, EpollEvent { bits, data })
    }
}

/// Makes the table that was described.
pub fn restore(
    Description { files, slots }: Description,
    descriptors: Vec<HostFd>,
) -> Result<(Descriptors, Unfinished)> {
    let (mut rest, mut descriptors, mut entries) = (Unfinished::default(), descriptors.into_iter(), Vec::new());
    let mut next = || descriptors.next().ok_or(EMFILE);
    for (index, (file, flags, owner)) in files.into_iter().enumerate() {
        let open = match file {
            File::Host => fs::adopt(next()?)?,
            File::Packed(..) => {
                rest.doubtful.push((index, file));
                fs::adopt(next()?)?
            }
            File::Socket(exported) => net::import(*exported, &mut next, flags)?,
            File::Process(pid, is_known) => {
                rest.doubtful.extend(is_known.then_some((index, file)));
                file::Description::open(OutsiderFile { pid, host: Watched::new(next()?) }, flags)
            }
            File::Epoll(own, shared) => {
                let joined = shared.as_ref().map(|_| Epoll::joined(fs::adopt(next()?)?, Some(next()?))).transpose()?;
                entries.extend(own.into_iter().map(|entry| (index, entry, false)));
                entries.extend(shared.into_iter().flatten().map(|entry| (index, entry, true)));
                file::Description::open(joined.unwrap_or_default(), flags)
            }
            File::Proc(ref path, _, has_host) => {
                let open = if has_host { fs::adopt(next()?)? } else { Synthetic::found(Gone(path.clone())) };
                rest.doubtful.push((index, file));
                open
            }
            File::Signals(mask) => file::Description::open(SignalFd::joined(next()?.into(), mask), flags),
        };
        open.set_flags(flags);
        rest.opens.push(open);
        rest.owners.extend(owner.map(|owner| (index, owner)));
    }
    let (later, now): (_, Vec<_>) =
        entries.into_iter().partition(|entry| rest.doubtful.iter().any(|(index, _)| *index == entry.1.1));
    now.into_iter().try_for_each(|entry| rest.enter(entry))?;
    rest.opens.iter().filter_map(|open| open.downcast()).for_each(SignalFd::have_watchers_look);
    let numbered = slots.iter().map(|&(fd, index, _)| Ok((Fd(fd), rest.at(index)?.clone())));
    let table = Descriptors::inherit(numbered.collect::<Result<Vec<_>>>()?);
    slots.iter().try_for_each(|&(fd, _, closes)| table.set_close_on_exec(Fd(fd), closes))?;
    Ok((table, Unfinished { slots, entries: later, ..rest }))
}
