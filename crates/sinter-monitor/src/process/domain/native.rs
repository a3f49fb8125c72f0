//! Leaving for plain Linux at an exec. The stand-in, which has the pid, executes the program.
//!
//! The process leaves as for another domain, and its parent keeps a proxy. The parent's stand-in is the program's real
//! parent, and reports what becomes of it.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::general::EPOLL_CTL_ADD;
use sinter_control::frame::PACKET_DESCRIPTORS;
use sinter_control::native::{Launch, Role, SignalSets};
use sinter_control::pod::{Departure, Native};
use sinter_control::standin::{MESSAGE_BYTES, Request, encode};
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::{file, packet};
use sinter_machine::{HostFd, Once};
use zerocopy::IntoBytes;

use super::{DOMAIN, Domain, IS_SPLIT, Relation, departure};
use crate::abi::errno::{E2BIG, EINVAL, ENOSPC};
use crate::abi::{Fd, Result};
use crate::file::OpenFile;
use crate::fs::{self, Executable};
use crate::host::notice;
use crate::identity::NO_ROOT;
use crate::loader::{self, Arguments, Program};
use crate::net;
use crate::poll::{Epoll, EpollEvent};
use crate::process::{Member, Task, all};
use crate::sched::host_call;
use crate::signal::{self, Signal};

/// What a stand-in is to execute.
pub(super) struct Handover<'a> {
    pub(super) program: &'a HostFd,
    /// Its path, its arguments and its environment, as a [`Launch`] has them.
    pub(super) texts: [&'a [u8]; 3],
    /// Its descriptors, and their numbers.
    pub(super) descriptors: Vec<HostFd>,
    pub(super) numbers: Vec<i32>,
    /// The threads that it replaces, oldest first.
    pub(super) members: Vec<Arc<Member>>,
    pub(super) role: Role,
}

/// The programs that the user has named.
static NAMED: Once<Vec<Vec<u8>>> = Once::new();

/// Says which programs run on plain Linux whatever they are.
pub fn name_native(programs: &[Vec<u8>]) {
    NAMED.get_or_init(|| programs.into());
}

/// This monitor as a domain, if its processes can leave for Linux. Otherwise their stand-ins must be sealed.
pub(super) fn open_domain() -> Option<&'static Domain> {
    DOMAIN.get().filter(|domain| !domain.is_sealed)
}

/// Whether the processes that are started here can leave for Linux.
pub fn has_way_out() -> bool {
    open_domain().is_some()
}

fn is_named(file: &Executable) -> bool {
    NAMED.get().filter(|named| !named.is_empty()).is_some_and(|named| {
        let path = host_call(|| fs::path_of(&file.file)).unwrap_or_default();
        named.iter().any(|name| [&path[..], fs::last_component(&path)].contains(&&name[..]))
    })
}

impl Task {
    pub(in crate::process) fn can_leave(&self) -> bool {
        has_way_out() && self.process.container().is_none()
    }

    /// Why the file that an exec names has to run on plain Linux, if it has to and can.
    pub fn must_leave_for(&self, file: &Executable) -> Option<Departure> {
        match () {
            () if !self.can_leave() => None,
            () if is_named(file) => Some(Departure::Named),
            () if file.check_readable().is_err() => Some(Departure::Unreadable),
            () => loader::is_narrow(file).then_some(Departure::Narrow),
        }
    }

    /// The same for the ELF file that it comes down to.
    pub fn must_leave_for_program(&self, program: &Program) -> Result<Option<Departure>> {
        if !self.can_leave() {
            return Ok(None);
        }
        let gains = self.caller.credentials.would_gain(program.file().grant(&self.directories.view())?);
        Ok(gains.then_some(Departure::Privileged).or(is_named(program.file()).then_some(Departure::Named)))
    }

    /// Has the stand-in execute `file`, and kills the task. Whatever fails here ends the process, as for [`Task::exec`].
    pub fn exec_on_linux(&mut self, file: Executable, arguments: Arguments, why: Departure) -> Result<()> {
        self.become_only_thread()?;
        self.leave_memory();
        let ((numbers, descriptors), blocked) = (self.inherited(), self.caller.signals.blocked());
        let (program, texts, members) = (&file.file, arguments.texts(), alloc::vec![self.member.clone()]);
        let handover = Handover { program, texts, numbers, descriptors, members, role: Role::Plain };
        self.hand_to_standin(handover, why, |signals| Ok(signals.at_exec(blocked)))
    }

    /// `finish` gets the process's signals, once they are no longer its own, and says with which the program starts.
    pub(super) fn hand_to_standin(
        &self,
        handover: Handover,
        why: Departure,
        finish: impl FnOnce(&signal::Exported) -> Result<SignalSets>,
    ) -> Result<()> {
        self.send_to_standin(handover, why, finish).inspect_err(|errno| {
            let (name, pid, cause) = (self.process.name(), self.process.pid, errno.take_reason().unwrap_or_default());
            notice(format!("{name} (pid {pid}) cannot go on to plain Linux: {errno:?} {cause}"));
            self.process.signals.end(Signal::SIGKILL.number());
        })
    }

    /// The descriptors that outlast an exec, as the kernel's.
    fn inherited(&self) -> (Vec<i32>, Vec<HostFd>) {
        let kept = self.files.list().into_iter().filter(|(fd, _)| self.files.closes_on_exec(*fd) == Ok(false));
        let tell = |Fd(number), what: Vec<u8>| {
            let (name, pid, what) = (self.process.name(), self.process.pid, what.escape_ascii());
            notice(format!("{name} (pid {pid}) goes on to plain Linux without its descriptor {number}, {what}"));
        };
        let export = |(fd, open)| {
            let host = super::export_event_file(self, &open)
                .unwrap_or_else(|| net::descriptor_for_linux(&self.caller, self, &open));
            let host = host.inspect_err(|_| tell(fd, open.file.link_text()));
            host.ok().map(|host| (fd.0, open, host))
        };
        let kept: Vec<_> = kept.filter_map(export).collect();
        kept.iter().for_each(|(_, open, host)| self.send_last_entries(open, host, &kept));
        kept.into_iter().map(|(number, _, host)| (number, host)).unzip()
    }

    /// Puts in the kernel's epoll instance those entries of `open` that are for the process's own signalfds, pidfds and
    /// instances. A process that stays could not remove them again, so none may hold `open`.
    fn send_last_entries(&self, open: &OpenFile, kernels: &HostFd, kept: &[(i32, OpenFile, HostFd)]) {
        let entries = open.downcast::<Epoll>().map(Epoll::requests).unwrap_or_default();
        let others = || all().into_iter().filter(|other| !Arc::ptr_eq(other, &self.process));
        let tables = || others().filter_map(|other| other.first_member()?.resources().files.upgrade());
        if entries.is_empty() || tables().flat_map(|table| table.list()).any(|(_, it)| Arc::ptr_eq(&it, open)) {
            return;
        }
        for (number, address, EpollEvent { bits, data }) in entries {
            // The exec closes any other file, which ends its entry.
            let Some((.., file)) = kept.iter().find(|(_, open, _)| Arc::as_ptr(open).addr() == address) else {
                continue;
            };
            let request = Request::Watch { operation: EPOLL_CTL_ADD, number, bits, data };
            // The instance may have two descriptors, and the entry is there by the second.
            let _ = self.process.standin.call(&self.caller.thread, request, &[kernels, file]);
        }
    }

    /// A file that holds the [`Launch`].
    fn describe_launch(&self, Handover { texts, numbers, role, .. }: &Handover, resumes: bool) -> Result<HostFd> {
        let (process, credentials, [path, arguments, environment]) = (&self.process, &self.caller.credentials, *texts);
        let mut capabilities = credentials.capabilities;
        // Only ambient capabilities outlast an exec, except for root.
        if resumes && (credentials.user.real != 0 || credentials.secure_bits & NO_ROOT != 0) {
            capabilities.inheritable |= capabilities.permitted;
            capabilities.ambient = capabilities.permitted;
        }
        let alarm = |which| process.alarm(which).map(|alarm| alarm.get()).map(|it| [it.interval, it.value]);
        let launch = Launch {
            path,
            arguments,
            environment,
            numbers: numbers.as_bytes(),
            uids: credentials.user.all(),
            gids: credentials.group.all(),
            groups: credentials.groups.as_bytes(),
            capabilities,
            secure_bits: credentials.secure_bits,
            umask: self.directories.view().umask,
            limits: process.limits.values(),
            alarms: [alarm(0)?, alarm(1)?, alarm(2)?],
            parent_death_signal: process.parent_death_signal.load(Relaxed),
            is_subreaper: process.is_subreaper.load(Relaxed),
            scatters: process.scatters.load(Relaxed),
            resumes,
            role: *role,
        };
        let (bytes, parcel) = (launch.encode().map_err(|_| E2BIG)?, file::create_in_memory(c"sinter-launch", 0)?);
        if host_call(|| io::write(&parcel, &bytes, At::default()))? == bytes.len() { Ok(parcel) } else { Err(ENOSPC) }
    }

    fn send_to_standin(
        &self,
        handover: Handover,
        why: Departure,
        finish: impl FnOnce(&signal::Exported) -> Result<SignalSets>,
    ) -> Result<()> {
        let (domain, process, view) = (open_domain().ok_or(EINVAL)?, &self.process, self.directories.view());
        let (cwd, parcel) =
            (departure::host_copy(&view.cwd)?, self.describe_launch(&handover, why == Departure::Call)?);
        let leading = [view.root.descriptor(), &cwd, handover.program];
        let descriptors: Vec<_> = leading.into_iter().chain(&handover.descriptors).collect();

        process.has_called_exec.store(true, Relaxed);
        process.tell_parent_of_exec();
        process.standin.call(&self.caller.thread, Request::Prepare, &[])?;
        IS_SPLIT.store(true, SeqCst);
        domain.others.note_native(Native { pid: process.pid, program: process.lineage.label.clone(), why });
        let (rest, sockets) = process.leave(self, &handover.members)?;
        // The stand-in's comes first, and then the parent's. Its children hear only a hang-up, and are orphans.
        sockets.get(1).filter(|_| rest.has_parent).into_iter().try_for_each(Relation::say_native)?;

        let (standin, mut buffer) = (sockets.first().ok_or(EINVAL)?, [0; MESSAGE_BYTES]);
        let request = Request::Execute(finish(&rest.signals)?);
        packet::send(standin, encode(&request, &mut buffer).map_err(|_| EINVAL)?, &[&parcel], false)?;
        // The socket has room for hundreds of packets.
        descriptors.chunks(PACKET_DESCRIPTORS).try_for_each(|part| packet::send(standin, &[0], part, false))
    }
}
