//! A program to start, with all that it inherits from this process.

use std::ffi::{CStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::thread::CapabilitySet;
use sinter_control::pod::Command;
use sinter_control::spawn::{Capabilities, Credentials, Descriptors, Ids, Spawn};

use crate::sys::{packet, raw, signals};
use crate::{Connection, Context, Result, StandIn, lookup};

/// A program to start in a pod, with this process as its stand-in.
#[derive(Debug)]
pub struct Program {
    /// The message for the monitor. [`Self::start`] fills in the ids and the descriptors' numbers.
    pub spawn: Spawn,
    /// The descriptors that the program gets, each with its number there, ascending.
    pub descriptors: Vec<(RawFd, OwnedFd)>,
}

impl Program {
    /// What `execvp` of `command` would start now.
    ///
    /// This takes over every descriptor that is not close-on-exec, and so must come before anything else opens or
    /// owns one. Standard error stays open for Sinter's own messages.
    pub fn inherit(command: Vec<OsString>) -> Result<Self> {
        let name = command.first().cloned().unwrap_or_default();
        let file = lookup::find(&name, std::env::var_os("PATH").as_deref(), Path::new(""))?;
        let bare_script = lookup::is_bare_script(&file);
        let mut file = file.into_os_string().into_vec();
        let mut argv: Vec<_> = command.into_iter().map(OsString::into_vec).collect();
        if bare_script {
            let script = std::mem::replace(&mut file, b"/bin/sh".to_vec());
            argv.splice(..1, [file.clone(), script]);
        }
        let umask = rustix::process::umask(Mode::empty());
        rustix::process::umask(umask);
        let spawn = Spawn {
            file,
            argv,
            env: environment(),
            umask: umask.bits(),
            credentials: credentials().context("cannot read this process's credentials")?,
            limits: std::array::from_fn(limit),
            blocked_signals: signals::mask(libc::SIG_BLOCK, 0),
            ignored_signals: (1..=64).filter(|signal| signals::is_ignored(*signal)).map(signals::bit).sum(),
            cpu_percent: None,
            bars_privileges: rustix::thread::no_new_privs().context("cannot read no_new_privs")?,
            fuse: true,
            ..Spawn::default()
        };
        raise_descriptor_limit();
        Ok(Self { spawn, descriptors: take_descriptors()? })
    }

    /// Asks the monitor to start the program, in this process's root and working directory, and closes this
    /// process's copies of its descriptors.
    pub fn start(self, connection: &Connection) -> Result<StandIn> {
        self.start_in(None, connection)
    }

    /// The same, given the `cgroup.procs` that the program's own space is to join.
    pub(crate) fn start_in(mut self, cgroup: Option<BorrowedFd<'_>>, connection: &Connection) -> Result<StandIn> {
        let open = |path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let root = open("/").context("cannot open the root directory")?;
        // "." takes the right to search the directory, which a program need not have.
        let cwd = open(".").or_else(|_| open("/proc/self/cwd")).context("cannot open the working directory")?;
        let (ours, theirs) = packet::pair().context("cannot make the stand-in's socket")?;
        let name = self.spawn.file.clone();
        (self.spawn.ids, self.spawn.has_cgroup) = (ids(), cgroup.is_some());
        self.spawn.inherited = self.descriptors.iter().map(|(number, _)| *number).collect();
        let inherited = self.descriptors.iter().map(|(_, descriptor)| descriptor.as_fd()).collect();
        let descriptors =
            Descriptors { standin: theirs.as_fd(), root: root.as_fd(), cwd: cwd.as_fd(), cgroup, inherited };
        connection.send(&Command::Spawn(Box::new(self.spawn)), &descriptors.into_list())?;
        Ok(StandIn::new(ours, name))
    }
}

/// The environment as it is, with the duplicates and the entries without `=` that `std` would drop.
fn environment() -> Vec<Vec<u8>> {
    let mut entries = Vec::new();
    // SAFETY: `environ` is null or a null-ended array of C strings, and no other thread is there to change it.
    unsafe {
        let mut entry = libc::environ;
        while !entry.is_null() && !(*entry).is_null() {
            entries.push(CStr::from_ptr(*entry).to_bytes().to_vec());
            entry = entry.add(1);
        }
    }
    entries
}

/// A parent, group or session outside this pid namespace is 0, which `rustix` does not expect.
fn ids() -> Ids {
    // SAFETY: none of these calls takes a pointer.
    unsafe { Ids { pid: libc::getpid(), parent: libc::getppid(), group: libc::getpgrp(), session: libc::getsid(0) } }
}

fn credentials() -> rustix::io::Result<Credentials> {
    let read = |call| {
        let mut ids = [0u32; 3];
        let [real, effective, saved] = ids.each_mut().map(|id| &raw mut *id as usize);
        // SAFETY: `getresuid` and `getresgid` write one id through each pointer.
        unsafe { raw::syscall(call, [real, effective, saved, 0]) }.map(|_| ids)
    };
    let sets = rustix::thread::capabilities(None)?;
    let is_ambient = |bit: &u64| rustix::thread::capability_is_in_ambient_set(CapabilitySet::from_bits_retain(*bit));
    let candidates =
        (0..64).map(|number| 1 << number).filter(|bit| (sets.permitted & sets.inheritable).bits() & bit != 0);
    Ok(Credentials {
        uids: read(libc::SYS_getresuid)?,
        gids: read(libc::SYS_getresgid)?,
        groups: rustix::process::getgroups()?.iter().map(|group| group.as_raw()).collect(),
        capabilities: Capabilities {
            effective: sets.effective.bits(),
            permitted: sets.permitted.bits(),
            inheritable: sets.inheritable.bits(),
            bounding: None,
            ambient: candidates.filter(|bit| is_ambient(bit) == Ok(true)).sum(),
        },
    })
}

fn limit(resource: usize) -> (u64, u64) {
    let mut limit = [libc::RLIM_INFINITY; 2];
    // SAFETY: `getrlimit` writes two words. It fails only for a resource that this kernel does not limit.
    let _ = unsafe { raw::syscall(libc::SYS_getrlimit, [resource, limit.as_mut_ptr() as usize, 0, 0]) };
    limit.into()
}

/// Lets this process, and a monitor that it launches, hold descriptors beyond the program's own soft limit.
pub(crate) fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // Any process may raise its soft limit as far as its hard one.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn take_descriptors() -> Result<Vec<(RawFd, OwnedFd)>> {
    // SAFETY: `F_GETFD` takes no pointer, and any number is a fair question.
    let is_inherited = |number: &RawFd| unsafe { libc::fcntl(*number, libc::F_GETFD) } == 0;
    let numbers: Vec<_> = possible_descriptors().into_iter().filter(is_inherited).collect();
    let take = |number| {
        if number == libc::STDERR_FILENO {
            return rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stderr(), 3).map(|copy| (number, copy));
        }
        // SAFETY: the descriptor is open, and came from the parent: all that this process opens is close-on-exec.
        Ok((number, unsafe { OwnedFd::from_raw_fd(number) }))
    };
    let taken = numbers.iter().copied().map(take).collect::<Result<_, _>>().context("cannot copy standard error")?;
    if !numbers.contains(&libc::STDERR_FILENO) {
        // Messages must not land in whatever is opened next, so the number goes to something that takes no writes.
        let inert = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).context("cannot open /")?;
        let _ = rustix::io::fcntl_dupfd_cloexec(&inert, libc::STDERR_FILENO).map(IntoRawFd::into_raw_fd);
        let _ = inert.into_raw_fd();
    }
    Ok(taken)
}

/// Numbers that may be open, ascending. Without `/proc` that is all of them.
fn possible_descriptors() -> Vec<RawFd> {
    let Ok(entries) = std::fs::read_dir("/proc/self/fd") else {
        return (0..limit(libc::RLIMIT_NOFILE as usize).0.min(1 << 20) as RawFd).collect();
    };
    let mut numbers: Vec<_> = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}
