//! The directories and links of a guest's part of `/proc`.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{CLOCK_REALTIME_COARSE, DT_DIR, DT_LNK, DT_REG, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG, W_OK};
use sinter_machine::clock;

use super::subject::Subject;
use super::{maps, number, settings, status, texts};
use crate::abi::errno::{EACCES, EINVAL, ENOENT, ESRCH};
use crate::abi::{Fd, Result, Stat, Timespec};
use crate::file::OpenFile;
use crate::fs::{Entry, HostFile, Link, Node, Synthetic, check_mode};
use crate::identity::Caller;
use crate::process::Process;
use crate::sched;

/// What is at one place under a subject's directory.
#[derive(Clone, Copy)]
pub(super) enum Item {
    /// The directory itself.
    Top,
    /// `/proc/self`, or `/proc/thread-self`.
    Own,
    Tasks,
    Descriptors,
    Descriptor(Fd),
    Infos,
    Info(Fd),
    Link(fn(&Subject) -> Result<OpenFile>),
    Text(fn(&Subject, &Caller) -> Result<Vec<u8>>),
    /// A file that can be read and written.
    Setting(fn(&Subject, &Caller) -> Result<Vec<u8>>, fn(&Subject, &Caller, &[u8]) -> Result<()>),
    /// The stand-in's entry, which is right for the guest too.
    StandIn,
    /// A copy of the stand-in's file. Writing to that would do nothing for the guest.
    Copy,
    /// A file that shows a whole space, neighbours and all, and so is never opened.
    Closed,
}

/// Whether an entry is open to all, or only to those who may inspect the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Public,
    Private,
}

use Access::{Private, Public};

static ENTRIES: &[(&str, u32, Access, Item)] = &[
    ("attr", S_IFDIR, Public, Item::StandIn),
    ("auxv", S_IFREG | 0o400, Private, Item::Text(texts::auxiliary_vector)),
    ("cgroup", S_IFREG, Public, Item::StandIn),
    ("children", S_IFREG | 0o444, Public, Item::Text(texts::children)),
    ("clear_refs", S_IFREG | 0o200, Public, Item::Setting(settings::nothing, settings::clear_references)),
    ("cmdline", S_IFREG | 0o444, Public, Item::Text(texts::command_line)),
    ("comm", S_IFREG | 0o644, Public, Item::Setting(settings::name, settings::set_name)),
    ("coredump_filter", S_IFREG | 0o644, Public, Item::Setting(settings::core_filter, settings::set_core_filter)),
    ("cpuset", S_IFREG, Public, Item::StandIn),
    ("cwd", S_IFLNK | 0o777, Private, Item::Link(|subject| Ok(subject.view()?.cwd.clone()))),
    ("environ", S_IFREG | 0o400, Private, Item::Text(texts::environment)),
    ("exe", S_IFLNK | 0o777, Private, Item::Link(executable)),
    ("fd", S_IFDIR | 0o500, Private, Item::Descriptors),
    ("fdinfo", S_IFDIR | 0o555, Private, Item::Infos),
    ("gid_map", S_IFREG, Public, Item::StandIn),
    ("io", S_IFREG | 0o400, Private, Item::Text(texts::io)),
    ("limits", S_IFREG | 0o444, Public, Item::Text(texts::limits)),
    ("loginuid", S_IFREG | 0o644, Public, Item::Setting(settings::login_id, settings::set_login_id)),
    ("maps", S_IFREG | 0o444, Private, Item::Text(maps::maps)),
    ("mem", S_IFREG | 0o600, Private, Item::Closed),
    ("mountinfo", S_IFREG, Public, Item::StandIn),
    ("mounts", S_IFREG, Public, Item::StandIn),
    ("mountstats", S_IFREG, Public, Item::StandIn),
    ("net", S_IFDIR, Public, Item::StandIn),
    ("ns", S_IFDIR, Public, Item::StandIn),
    ("oom_adj", S_IFREG | 0o644, Public, Item::Setting(settings::old_oom_adjustment, settings::set_old_oom_adjustment)),
    ("oom_score", S_IFREG | 0o444, Public, Item::Text(settings::oom_score)),
    ("oom_score_adj", S_IFREG | 0o644, Public, Item::Setting(settings::oom_adjustment, settings::set_oom_adjustment)),
    ("pagemap", S_IFREG | 0o400, Private, Item::Closed),
    ("personality", S_IFREG | 0o400, Private, Item::Text(texts::personality)),
    ("projid_map", S_IFREG, Public, Item::StandIn),
    ("root", S_IFLNK | 0o777, Private, Item::Link(|subject| Ok(subject.view()?.root.file().clone()))),
    ("sessionid", S_IFREG, Public, Item::StandIn),
    ("setgroups", S_IFREG | 0o444, Public, Item::Copy),
    ("smaps", S_IFREG | 0o444, Private, Item::Text(maps::smaps)),
    ("smaps_rollup", S_IFREG | 0o444, Private, Item::Text(maps::rollup)),
    ("stat", S_IFREG | 0o444, Public, Item::Text(status::stat)),
    ("statm", S_IFREG | 0o444, Public, Item::Text(status::statm)),
    ("status", S_IFREG | 0o444, Public, Item::Text(status::status)),
    ("task", S_IFDIR | 0o555, Public, Item::Tasks),
    ("timerslack_ns", S_IFREG | 0o666, Public, Item::Setting(settings::timer_slack, settings::set_timer_slack)),
    ("uid_map", S_IFREG, Public, Item::StandIn),
];

fn executable(subject: &Subject) -> Result<OpenFile> {
    subject.member().and_then(|_| subject.process.image.lock().file.clone()).ok_or(ENOENT)
}

/// What is at `name` in the directory of a process.
pub(super) fn item_named(name: &[u8]) -> Option<(Item, Access)> {
    ENTRIES.iter().find(|(own, ..)| own.as_bytes() == name).map(|&(_, _, access, item)| (item, access))
}

/// An item, and where it is.
pub(super) struct Place {
    subject: Subject,
    item: Item,
    /// The path from the subject's directory.
    name: String,
    mode: u32,
    access: Access,
}

impl Place {
    /// A subject's directory.
    pub(super) fn top(subject: Subject) -> OpenFile {
        Synthetic::found(Self { subject, item: Item::Top, name: String::new(), mode: S_IFDIR | 0o555, access: Public })
    }

    /// The link to a subject's directory.
    pub(super) fn own(subject: Subject) -> OpenFile {
        Synthetic::found(Self { subject, item: Item::Own, name: String::new(), mode: S_IFLNK | 0o777, access: Public })
    }

    /// The process whose own directory this is.
    pub(super) fn process(&self) -> Option<&Arc<Process>> {
        (matches!(self.item, Item::Top) && self.subject.thread.is_none()).then_some(&self.subject.process)
    }

    /// The path of the subject's directory from `/proc`.
    fn directory(&self) -> String {
        let pid = self.subject.process.pid;
        self.subject.thread.as_ref().map_or_else(|| pid.to_string(), |(tid, _)| format!("{pid}/task/{tid}"))
    }

    fn entries(subject: &Subject) -> impl Iterator<Item = &'static (&'static str, u32, Access, Item)> {
        let absent = if subject.thread.is_some() { "task" } else { "children" };
        ENTRIES.iter().filter(move |(name, ..)| *name != absent)
    }

    fn named(subject: &Subject, caller: &Caller, wanted: &[u8]) -> Result<OpenFile> {
        match Self::entries(subject).find(|(name, ..)| name.as_bytes() == wanted).ok_or(ENOENT)? {
            (_, _, _, Item::StandIn) => subject.standin_entry(caller, wanted),
            &(name, mode, access, item) => {
                Ok(Synthetic::found(Self { subject: subject.clone(), item, name: name.into(), mode, access }))
            }
        }
    }

    fn descriptor(&self, name: &[u8]) -> Result<OpenFile> {
        let fd = Fd(number(name).ok_or(ENOENT)?);
        let file = self.subject.files()?.get_any(fd).map_err(|_| ENOENT)?;
        let rights = (0o500 * u32::from(file.is_readable())) | (0o300 * u32::from(file.is_writable()));
        let (item, mode) = match self.item {
            Item::Descriptors => (Item::Descriptor(fd), S_IFLNK | rights),
            _ => (Item::Info(fd), S_IFREG | 0o444),
        };
        let (subject, name) = (self.subject.clone(), format!("{}/{}", self.name, fd.0));
        Ok(Synthetic::found(Self { subject, item, name, mode, access: Private }))
    }

    fn thread(&self, name: &[u8]) -> Result<OpenFile> {
        let process = &self.subject.process;
        let tid = number(name).ok_or(ENOENT)?;
        let member = match process.pid_namespace.member(tid) {
            Ok(member) if Arc::ptr_eq(&member.process, process) => Arc::downgrade(&member),
            _ if tid == process.pid => Weak::new(),
            _ => return Err(ENOENT),
        };
        Ok(Self::top(Subject { thread: Some((tid, member)), ..self.subject.clone() }))
    }

    fn admit(&self, caller: &Caller) -> Result<()> {
        match self.access {
            _ if !self.subject.exists() => Err(ESRCH),
            Public => Ok(()),
            Private => self.subject.check_inspection(caller),
        }
    }
}

impl Node for Place {
    fn stat(&self) -> Stat {
        let process = &self.subject.process;
        // As in Linux's `task_dump_owner`, the settings of a process that is not dumpable are root's.
        let is_guarded = matches!(self.item, Item::Setting(..)) && !process.dumpable.load(Relaxed);
        let owner = self.subject.member().filter(|_| !is_guarded).map(|member| member.credentials());
        let (uid, gid) = owner.map_or((0, 0), |owner| (owner.user.effective, owner.group.effective));
        let age = sched::now().saturating_sub(process.started_at);
        let time = Timespec::from_ns(clock::read(CLOCK_REALTIME_COARSE as i32).unwrap_or(0).saturating_sub(age));
        let hash = self.name.bytes().fold(self.mode, |hash, byte| hash.wrapping_mul(16_777_619) ^ u32::from(byte));
        let is_thread = u64::from(self.subject.thread.is_some());
        Stat {
            device: self.subject.proc.downcast::<HostFile>().and_then(|proc| proc.inode().ok()).unwrap_or_default().0,
            inode: (is_thread << 28 | self.subject.id() as u64) << 32 | u64::from(hash),
            links: match self.item {
                Item::Tasks => 2 + process.thread_ids().len() as u64,
                _ => 1 + u64::from(self.mode & S_IFMT == S_IFDIR),
            },
            size: match self.item {
                Item::Descriptors => self.subject.files().map_or(0, |files| files.list().len() as i64),
                Item::Descriptor(_) => 64,
                _ => 0,
            },
            mode: self.mode,
            uid,
            gid,
            block_size: 1024,
            accessed: time,
            modified: time,
            changed: time,
            ..Stat::default()
        }
    }

    fn path(&self) -> Vec<u8> {
        format!("/proc/{}/{}", self.directory(), self.name).trim_end_matches('/').into()
    }

    fn check_open(&self, caller: &Caller, access: u32) -> Result<()> {
        match self.item {
            Item::Closed => Err(EACCES.because("the file would show the neighbours' memory")),
            // A thread may rename its siblings even if their files have become root's.
            Item::Setting(..) if self.name == "comm" && self.subject.thread.is_some() => Ok(()),
            Item::Setting(..) => check_mode(&self.stat(), &caller.credentials, access),
            _ if access & W_OK != 0 => Err(EACCES),
            _ => self.admit(caller),
        }
    }

    fn entry(&self, caller: &Caller, name: &[u8]) -> Result<OpenFile> {
        self.admit(caller).map_err(|errno| if errno == ESRCH { ENOENT } else { errno })?;
        let subject = &self.subject;
        match (self.item, name) {
            (Item::Top, b"..") if subject.thread.is_none() => Ok(subject.proc.clone()),
            (Item::Top, b"..") => Self::named(&Subject { thread: None, ..subject.clone() }, caller, b"task"),
            (_, b"..") => Ok(Self::top(subject.clone())),
            (Item::Top, _) => Self::named(subject, caller, name),
            (Item::Tasks, _) => self.thread(name),
            _ => self.descriptor(name),
        }
    }

    fn list(&self, caller: &Caller) -> Result<Vec<Entry>> {
        self.admit(caller).map_err(|errno| if errno == ESRCH { ENOENT } else { errno })?;
        let numbered = |number: i32, kind| (number.to_string().into_bytes(), kind);
        let descriptors = |kind| {
            let files = self.subject.files().map(|files| files.list()).unwrap_or_default();
            files.iter().map(|(fd, _)| numbered(fd.0, kind)).collect()
        };
        Ok(match self.item {
            Item::Tasks => self.subject.process.thread_ids().into_iter().map(|tid| numbered(tid, DT_DIR)).collect(),
            Item::Descriptors => descriptors(DT_LNK),
            Item::Infos => descriptors(DT_REG),
            _ => Self::entries(&self.subject).map(|&(name, mode, ..)| (name.into(), mode >> 12)).collect(),
        })
    }

    fn link(&self, caller: &Caller) -> Result<Link> {
        self.admit(caller)?;
        match self.item {
            Item::Link(find) => find(&self.subject).map(Link::File),
            Item::Descriptor(fd) => self.subject.files()?.get_any(fd).map(Link::File).map_err(|_| ENOENT),
            _ => Ok(Link::Text(self.directory().into_bytes())),
        }
    }

    fn contents(&self, caller: &Caller) -> Result<Vec<u8>> {
        if !self.subject.exists() {
            return Err(ESRCH);
        }
        // The process may have run another program since the file was opened.
        self.admit(caller)?;
        match self.item {
            Item::Text(make) | Item::Setting(make, _) => make(&self.subject, caller),
            Item::Info(fd) => texts::descriptor_info(&self.subject, fd),
            _ => self.subject.standin_text(caller, &self.name),
        }
    }

    fn store(&self, caller: &Caller, bytes: &[u8]) -> Result<()> {
        match self.item {
            _ if !self.subject.exists() => Err(ESRCH),
            Item::Setting(_, set) => set(&self.subject, caller, bytes),
            _ => Err(EINVAL),
        }
    }
}
