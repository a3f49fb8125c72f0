//! Signals for one thread of a process in another domain.
//!
//! A stand-in has one thread, and only the kernel can vouch for a sender. So the sender first tells the thread's domain what
//! it aims at. Its stand-in then sends [`CARRIER`] to the other, and each of those that arrives delivers one aim.

use linux_raw_sys::general::SI_TKILL;
use sinter_control::pod::{Aim, Question};
use sinter_control::standin::{Request, SignalInfo};

use crate::abi::errno::{EAGAIN, ESRCH};
use crate::abi::{Pid, Result};
use crate::process::{PidNamespace, Process, Task};
use crate::signal::{SigInfo, Signal};

/// A real-time signal, so that two are never merged, and one that C libraries let no program send.
const CARRIER: i32 = 32;
/// How many aims of one user a process keeps.
const MOST_AIMS: usize = 64;

impl Task {
    /// Signals a thread of another domain. `None` only checks.
    pub fn signal_thread_elsewhere(&self, process: Option<Pid>, thread: Pid, info: Option<SigInfo>) -> Result<()> {
        let (caller, standin) = (&self.caller, &self.process.standin);
        let ask = |aim| super::ask(&caller.thread, Question::Thread { thread, aim }).pids.first().copied();
        let found = (!self.process.pid_namespace.is_nested).then(|| ask(None)).flatten();
        let pid = found.filter(|&found| process.is_none_or(|pid| pid == found)).ok_or(ESRCH)?;
        let send = |signal| {
            standin.call(&caller.thread, Request::KillThread { process: Some(pid), thread: pid, signal }, &[]).map(drop)
        };
        // These act on the whole process, whose monitor may be in no state to pass them on.
        let is_for_all = |info: &SigInfo| [Signal::SIGKILL, Signal::SIGSTOP, Signal::SIGCONT].contains(&info.signal());
        let Some(info) = info.filter(|info| !is_for_all(info)) else {
            return send(info.map_or(0, |info| info.signal().number()));
        };
        send(0)?;
        let (signal, code, value) = (info.signal().number(), info.code, info.fields[1]);
        let aim = Aim { sender: caller.pid, user: caller.credentials.user.real, signal, code, value };
        ask(Some(aim)).ok_or_else(|| if ask(None).is_some() { EAGAIN } else { ESRCH })?;
        send(CARRIER)
    }
}

/// The process of one of this domain's threads, once it has taken note of the aim.
pub fn find_thread(thread: Pid, aim: Option<Aim>) -> Option<Pid> {
    let process = PidNamespace::of_pod().named(thread).ok()?.process().clone();
    let mut aims = process.aims.lock();
    if let Some(aim) = aim {
        let has_room = aims.iter().filter(|(_, other)| other.user == aim.user).count() < MOST_AIMS;
        let is_honest = aim.code < 0;
        (has_room && is_honest).then(|| aims.push((thread, aim)))?;
    }
    Some(process.pid)
}

impl Process {
    /// Delivers a signal that the stand-in got by `tgkill`: to the thread that it was aimed at, or else to the first.
    pub(in crate::process) fn hear_of_tgkill(&self, SignalInfo { signal, pid, uid, .. }: SignalInfo) {
        let is_carried = |(_, aim): &mut (Pid, Aim)| (signal, pid, uid) == (CARRIER, aim.sender, aim.user);
        let aimed = self.aims.lock().extract_if(.., is_carried).next();
        // The process has moved since the aim was taken.
        if aimed.is_none() && signal == CARRIER && super::is_split() {
            return;
        }
        let (thread, signal, code, value) =
            aimed.map_or((self.pid, signal, SI_TKILL, 0), |(thread, aim)| (thread, aim.signal, aim.code, aim.value));
        let member = self.pid_namespace.member(thread).ok().filter(|member| member.process.pid == self.pid);
        if let (Some(member), Ok(signal)) = (member, Signal::new(signal)) {
            // The sender can no longer be told that the queue is full.
            let _ = self.send(Some(&member), SigInfo::sent(signal, code, pid, uid, value));
        }
    }
}
