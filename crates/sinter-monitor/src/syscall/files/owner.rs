//! Signal-driven I/O: a file's owner, and the `SIGIO` that it gets while the file has `O_ASYNC`.

use alloc::sync::{Arc, Weak};
use core::any::Any;

use linux_raw_sys::general::{
    F_GETOWN, F_GETOWN_EX, F_GETSIG, F_OWNER_PGRP, F_OWNER_PID, F_OWNER_TID, F_SETOWN, F_SETOWN_EX, F_SETSIG, FASYNC,
    POLL_ERR, POLL_HUP, POLL_IN, POLL_OUT, POLL_PRI, S_IFCHR, S_IFIFO, S_IFSOCK,
};
use linux_raw_sys::ioctl::{FIOGETOWN, FIOSETOWN, SIOCGPGRP, SIOCSPGRP};
use sinter_machine::Lock;

use crate::abi::errno::{EAGAIN, EINPROGRESS, EINVAL, ESRCH};
use crate::abi::{Address, Events, Fd, Pid, Result};
use crate::file::{Notifier, OpenFile, Ownership};
use crate::fs::{self, HostFile};
use crate::net::Socket;
use crate::process::{Member, PidNamespace, Process, Task};
use crate::signal::{SigInfo, Signal};
use crate::wait::Observer;

#[derive(Clone, Default)]
struct Setting {
    /// One of `F_OWNER_*`, and an id of that kind or 0.
    target: (u32, Pid),
    pid_namespace: Weak<PidNamespace>,
    /// The real and effective user of whoever set the target.
    users: [u32; 2],
    /// What `F_SETSIG` chose.
    signal: Option<Signal>,
    /// The descriptor by which `O_ASYNC` was set.
    fd: i32,
    /// Whether a socket's urgent data is being watched for.
    watches_urgency: bool,
    /// Whether room to write is told: always if the file is not read, and otherwise once after a write has found none.
    wants_room: bool,
    is_readable: bool,
}

#[derive(Default)]
struct Owner(Lock<Setting>);

impl Setting {
    /// Calls `send` for each process that the owner stands for and may be signalled, with the thread if it is one.
    fn each_target(&self, send: impl Fn(&Process, Option<&Member>)) {
        let may_signal = |first: Arc<Member>| {
            let theirs = first.credentials().user;
            self.users[1] == 0 || self.users.iter().any(|uid| [theirs.real, theirs.saved].contains(uid))
        };
        let send = |process: &Process, thread: Option<&Member>| {
            if process.first_member().is_some_and(may_signal) {
                send(process, thread);
            }
        };
        match (self.pid_namespace.upgrade(), self.target) {
            (None, _) | (_, (_, 0)) => {}
            (Some(pid_namespace), (F_OWNER_TID, tid)) => {
                _ = pid_namespace.member(tid).map(|member| send(&member.process, Some(&member)))
            }
            (Some(pid_namespace), (F_OWNER_PID, pid)) => {
                _ = pid_namespace.process(pid).map(|process| send(&process, None))
            }
            (Some(pid_namespace), (_, group)) => {
                pid_namespace.group(group).iter().for_each(|process| send(process, None))
            }
        }
    }

    fn send(&self, process: &Process, thread: Option<&Member>, events: Events) {
        let (code, band) = match events {
            _ if events.contains(Events::IN) => (POLL_IN, Events::READABLE),
            _ if events.contains(Events::PRI) => (POLL_PRI, Events::PRI | Events::RDBAND),
            _ if events.contains(Events::OUT) => (POLL_OUT, Events::WRITABLE | Events::WRBAND),
            _ if events.contains(Events::HUP) => (POLL_HUP, Events::ALWAYS),
            _ => (POLL_ERR, Events::ERR),
        };
        let detailed = |signal| SigInfo::new(signal, code as i32, [band.bits().into(), self.fd as u64, 0, 0]);
        if self.signal.is_none_or(|signal| process.send(thread, detailed(signal)).is_err()) {
            // Only real-time signals are ever refused.
            let _ = process.send(thread, SigInfo::kernel(Signal::SIGIO));
        }
    }
}

impl Observer for Owner {
    fn notify(&self, events: Events) -> bool {
        let mut present = self.0.lock();
        let setting = present.clone();
        present.wants_room &= !(setting.is_readable && events.contains(Events::OUT));
        drop(present);
        let events = if setting.wants_room { events } else { events - Events::WRITABLE - Events::WRBAND };
        if !events.is_empty() {
            setting.each_target(|process, thread| setting.send(process, thread, events));
        }
        false
    }
}

/// Sends a socket's owner `SIGURG`, which needs no `O_ASYNC`.
struct Urgency(Arc<dyn Notifier>);

impl Observer for Urgency {
    fn notify(&self, events: Events) -> bool {
        let owner = (&*self.0 as &dyn Any).downcast_ref::<Owner>();
        if let Some(Owner(setting)) = owner.filter(|_| events.contains(Events::PRI) && events != Events::all()) {
            let setting = setting.lock().clone();
            setting.each_target(|process, thread| _ = process.send(thread, SigInfo::kernel(Signal::SIGURG)));
        }
        false
    }
}

impl Notifier for Owner {
    fn ownership(&self) -> Ownership {
        let Setting { target, users, signal, fd, .. } = *self.0.lock();
        Ownership { target, users, signal, fd }
    }
}

/// Gives a file the owner that it had in the domain from which the task has come.
pub fn restore_owner(task: &Task, file: &OpenFile, Ownership { target, users, signal, fd }: Ownership) {
    with_setting(file, |setting| setting.signal = signal);
    aim(task, file, target, users);
    if file.flags() & FASYNC != 0 {
        set_asynchronous(Fd(fd), file, true);
    }
}

fn notifier(file: &OpenFile) -> &Arc<dyn Notifier> {
    file.notifier.get_or_init(|| Arc::new(Owner(Lock::new(Setting { target: (F_OWNER_PID, 0), ..Setting::default() }))))
}

fn with_setting<T: Default>(file: &OpenFile, visit: impl FnOnce(&mut Setting) -> T) -> T {
    (&**notifier(file) as &dyn Any).downcast_ref().map(|Owner(setting)| visit(&mut setting.lock())).unwrap_or_default()
}

/// Whether `O_ASYNC` means anything for a file.
pub(super) fn can_signal(file: &OpenFile) -> bool {
    let has_suitable_type =
        || file.file.stat().is_ok_and(|stat| matches!(fs::type_of(&stat), S_IFIFO | S_IFSOCK | S_IFCHR));
    file.downcast().map_or_else(|| file.file.wait_queue().is_some() && has_suitable_type(), HostFile::is_stream)
}

/// Starts or stops the signals.
pub(super) fn set_asynchronous(fd: Fd, file: &OpenFile, is_on: bool) {
    let Some(queue) = file.file.wait_queue() else { return };
    if !is_on {
        return queue.forget(&**notifier(file));
    }
    let is_readable = file.is_readable();
    with_setting(file, |it| (it.fd, it.is_readable, it.wants_room) = (fd.0, is_readable, !is_readable));
    let interest = if is_readable { Events::IN | Events::PRI } else { Events::OUT };
    queue.observe(notifier(file).clone(), interest, false);
    file.file.readiness(interest);
}

/// Notes how a write of `length` bytes or a `connect` has ended. If it has to be continued, the owner is told when.
#[inline]
pub fn note_write(file: &OpenFile, outcome: Result<usize>, length: usize) {
    #[cold]
    fn await_room(file: &OpenFile) {
        let Some(queue) = file.file.wait_queue().filter(|_| file.is_readable()) else { return };
        with_setting(file, |setting| setting.wants_room = true);
        queue.observe(notifier(file).clone(), Events::IN | Events::PRI | Events::OUT, false);
        if file.file.readiness(Events::OUT).contains(Events::OUT) {
            notifier(file).notify(Events::OUT);
        }
    }
    if file.flags() & FASYNC != 0 && outcome.map_or_else(|it| it == EAGAIN || it == EINPROGRESS, |count| count < length)
    {
        await_room(file);
    }
}

fn set_target(task: &Task, file: &OpenFile, kind: u32, id: Pid) -> Result<usize> {
    let (pid_namespace, user) = (&task.process.pid_namespace, task.caller.credentials.user);
    match kind {
        F_OWNER_TID | F_OWNER_PID | F_OWNER_PGRP if id == 0 || pid_namespace.process(id).is_ok() => {}
        F_OWNER_PGRP if !pid_namespace.group(id).is_empty() => {}
        F_OWNER_TID | F_OWNER_PID | F_OWNER_PGRP => return Err(ESRCH.because("a file's owner must be in the pod")),
        _ => return Err(EINVAL),
    }
    aim(task, file, (kind, id), [user.real, user.effective]);
    Ok(0)
}

fn aim(task: &Task, file: &OpenFile, target: (u32, Pid), users: [u32; 2]) {
    let pid_namespace = Arc::downgrade(&task.process.pid_namespace);
    with_setting(file, |setting| {
        (setting.target, setting.pid_namespace, setting.users) = (target, pid_namespace, users)
    });
    if let Ok(socket) = Socket::of(file)
        && !with_setting(file, |setting| core::mem::replace(&mut setting.watches_urgency, true))
    {
        socket.base.queue.observe(Arc::new(Urgency(notifier(file).clone())), Events::PRI, false);
        file.file.readiness(Events::PRI);
    }
}

/// Takes a pid, or a negated group.
fn set_owner(task: &Task, file: &OpenFile, who: Pid) -> Result<usize> {
    set_target(task, file, if who < 0 { F_OWNER_PGRP } else { F_OWNER_PID }, who.checked_abs().ok_or(EINVAL)?)
}

fn owner(file: &OpenFile) -> Pid {
    match with_setting(file, |setting| setting.target) {
        (F_OWNER_PGRP, group) => -group,
        (_, id) => id,
    }
}

/// The `fcntl` commands about a file's owner.
pub(super) fn fcntl(task: &Task, file: &OpenFile, command: u32, argument: usize) -> Result<usize> {
    match command {
        F_SETOWN => set_owner(task, file, argument as Pid),
        F_GETOWN => Ok(owner(file) as usize),
        F_SETOWN_EX => {
            Address(argument).read().and_then(|[kind, id]: [u32; 2]| set_target(task, file, kind, id as Pid))
        }
        F_GETOWN_EX => {
            let (kind, id) = with_setting(file, |setting| setting.target);
            Address(argument).write(&[kind, id as u32]).map(|()| 0)
        }
        F_SETSIG => Signal::optional(argument as i32)
            .map(|signal| with_setting(file, |setting| setting.signal = signal))
            .map(|()| 0),
        F_GETSIG => Ok(with_setting(file, |setting| setting.signal).map_or(0, Signal::number) as usize),
        _ => Err(EINVAL.because("unknown command")),
    }
}

/// The socket ioctls about a file's owner.
pub(super) fn ioctl(task: &Task, file: &OpenFile, request: u32, argument: Address) -> Option<Result<usize>> {
    let is_socket = || file.file.stat().is_ok_and(|stat| fs::type_of(&stat) == S_IFSOCK);
    match request {
        FIOSETOWN | SIOCSPGRP if is_socket() => Some(argument.read().and_then(|who| set_owner(task, file, who))),
        FIOGETOWN | SIOCGPGRP if is_socket() => Some(argument.write(&owner(file)).map(|()| 0)),
        _ => None,
    }
}
