//! Signals between processes, and from and to the world outside.

use alloc::collections::BTreeSet;

use linux_raw_sys::general::{CAP_KILL, RLIMIT_SIGPENDING, SI_TKILL, SI_USER};
use sinter_control::native::ATTACH_CODE;
use sinter_control::pod::Question;
use sinter_control::standin::{Report, Request, SignalInfo};

use super::exit::INIT;
use super::{Change, Member, Process, Task};
use crate::abi::errno::{EPERM, ESRCH};
use crate::abi::{Pid, Result};
use crate::host::standin::Listener;
use crate::signal::{Effect, SigInfo, SigSet, Signal};

impl Process {
    /// Sends a signal to one of its threads, or to whichever will take it. Nobody's right to is checked.
    pub fn send(&self, thread: Option<&Member>, info: SigInfo) -> Result<()> {
        self.send_within(thread, info, self.limits.soft(RLIMIT_SIGPENDING))
    }

    /// Like [`Process::send`], with another limit on pending signals.
    pub(super) fn send_within(&self, thread: Option<&Member>, info: SigInfo, limit: u64) -> Result<()> {
        self.post(thread, info, limit).map(drop)
    }

    fn post(&self, thread: Option<&Member>, info: SigInfo, limit: u64) -> Result<Effect> {
        let target = thread.map(|member| &*member.signals);
        let effect = self.signals.send(target, info, limit)?;
        if effect == Effect::Continued {
            self.report(Change::Continued);
            self.standin.tell(Request::Ping);
        }
        Ok(effect)
    }

    /// Sends a signal on behalf of somebody who cannot be told that the queue is full.
    pub fn notify(&self, info: SigInfo) {
        let _ = self.send(None, info);
    }
}

impl Listener for Process {
    fn report(&self, report: Report) {
        match report {
            Report::Signal(info) if info.code == SI_TKILL => self.hear_of_tgkill(info),
            Report::Signal(SignalInfo { code: ATTACH_CODE, value, .. }) => self.hear_of_tracer(value),
            Report::Signal(SignalInfo { signal, code, pid, uid, value }) => {
                // This may be the signal for the death of a parent outside. Its handler should see the new one.
                if self.is_root {
                    super::Epoch::end();
                }
                // A guest that signals a group has told its members in the pod already.
                let is_echo = code == SI_USER as i32 && self.pid_namespace.process(pid).is_ok();
                if let (false, Ok(signal)) = (is_echo, Signal::new(signal)) {
                    self.notify(SigInfo::sent(signal, code, pid, uid, value));
                }
            }
            Report::Child { pid, stopped: true } => {
                match self.pid_namespace.process_or_proxy(pid) {
                    Ok(child) if child.is_away() => child.have_relative_look(),
                    Ok(child) => child.hear_of_stop(self),
                    // A space that is stopped could hold up the whole pod.
                    Err(_) => self.standin.wake_child(pid),
                }
            }
            Report::Native { pid, status, usage } => {
                let child = self.pid_namespace.process_or_proxy(pid).ok().filter(|child| child.is_away());
                child.inspect(|child| child.hear_from_host(status, usage));
            }
            Report::Written => self.hear_of_write(),
            _ => {}
        }
    }

    fn lost(&self) {
        self.notify(SigInfo::kernel(Signal::SIGKILL));
    }
}

impl Task {
    /// Raises a signal in the task itself, as a failed call does.
    pub fn raise(&self, signal: Signal) {
        let info = SigInfo::user(signal, self.caller.pid, self.caller.credentials.user.real);
        // Only real-time signals are ever refused.
        let _ = self.process.send(Some(&self.member), info);
    }

    /// Sends a signal to a process of the pod, or one of its threads, if the task may. `None` only checks.
    pub fn signal(&self, process: &Process, thread: Option<&Member>, info: Option<SigInfo>) -> Result<()> {
        let by_standin = || {
            let queued =
                info.filter(|info| info.code < 0 && info.code != SI_TKILL).map(|info| (info.code, info.fields[1]));
            self.signal_outside(process.pid, info.map(|info| info.signal()), queued)
        };
        if process.is_away() && process.pid != self.caller.pid {
            return by_standin();
        }
        let own = &self.caller.credentials;
        let theirs =
            thread.map(Member::credentials).or_else(|| process.first_member().map(|first| first.credentials()));
        let allowed = process.pid == self.caller.pid
            || own.has(CAP_KILL)
            || theirs.is_none_or(|theirs| {
                [own.user.real, own.user.effective]
                    .iter()
                    .any(|uid| [theirs.user.real, theirs.user.saved].contains(uid))
            })
            || info.is_some_and(|info| info.signal() == Signal::SIGCONT) && process.session() == self.process.session();
        if !allowed {
            return Err(EPERM.because("the process is another user's"));
        }
        // Only an outer pid namespace can kill or stop the first process.
        let is_futile = |info: &SigInfo| process.pid == INIT && SigSet::UNBLOCKABLE.contains(info.signal());
        let Some(info) = info.filter(|info| !is_futile(info)) else { return Ok(()) };
        let effect = process.post(thread, info, process.limits.soft(RLIMIT_SIGPENDING))?;
        if effect == Effect::Moved { by_standin() } else { Ok(()) }
    }

    /// Has the stand-in signal a process or a group outside the pod.
    pub fn signal_outside(&self, target: Pid, signal: Option<Signal>, queued: Option<(i32, u64)>) -> Result<()> {
        // A child in another domain keeps its pid until it is reaped, whatever has become of its stand-in.
        if self
            .process
            .pid_namespace
            .process_or_proxy(target)
            .is_ok_and(|child| child.is_away() && child.has_lost_pid())
        {
            return Ok(());
        }
        let is_space = !self.process.pid_namespace.is_nested
            && (crate::space::all().iter().any(|space| space.pid() == target.saturating_abs())
                || sinter_machine::sys::process::group_of(0) == Ok(target.saturating_abs())
                || sinter_machine::worker::is_host_thread(target));
        if is_space {
            return Err(ESRCH.because("the id is one of the monitor's own"));
        }
        if self.process.pid_namespace.has_just_lost(target) {
            return Err(ESRCH);
        }
        let request = Request::Kill { target, signal: signal.map_or(0, Signal::number), queued };
        self.process.standin.call(&self.caller.thread, request, &[]).map(drop)
    }

    /// `kill`.
    pub fn kill(&self, pid: Pid, signal: Option<Signal>) -> Result<()> {
        let pid_namespace = &self.process.pid_namespace;
        let info = signal.map(|signal| SigInfo::user(signal, self.caller.pid, self.caller.credentials.user.real));
        let group = match pid {
            1.. => {
                return match pid_namespace.process(pid) {
                    Ok(process) => self.signal(&process, None, info),
                    Err(_) => self.signal_outside(pid, signal, None),
                };
            }
            0 => Some(self.process.group()),
            -1 => None,
            _ => Some(pid.checked_neg().ok_or(ESRCH)?),
        };
        let mut members =
            group.map_or_else(|| pid_namespace.processes_and_proxies(), |group| pid_namespace.group(group));
        members.retain(|member| group.is_some() || (member.pid != 1 && member.pid != self.caller.pid));
        // Only a group that a root brought along, or that the pod has no part in, can have members outside.
        // Those in other domains count as such.
        let reaches_outside = group.is_some_and(|group| {
            members.is_empty()
                || super::domain::is_split()
                || pid_namespace.process(group).ok().is_none_or(|leader| leader.is_root)
        });
        let outside = group.filter(|_| reaches_outside).map(|group| self.signal_outside(-group, signal, None));
        let mut elsewhere = BTreeSet::new();
        if group.is_none() && !pid_namespace.is_nested {
            elsewhere.extend(super::domain::ask(&self.caller.thread, Question::Processes).pids);
            elsewhere.retain(|&pid| pid > INIT && pid_namespace.process_or_proxy(pid).is_err());
        }
        let elsewhere = elsewhere.into_iter().map(|pid| self.signal_outside(pid, signal, None));
        let outcomes = members.iter().map(|member| self.signal(member, None, info));
        outside.into_iter().chain(elsewhere).chain(outcomes).reduce(Result::or).unwrap_or(Err(ESRCH))
    }
}
