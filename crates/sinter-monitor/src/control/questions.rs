//! Questions that one domain has for the others. The pod's first monitor passes them on, and collects the answers.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;

use sinter_control::pod::{Answer, Question};
use sinter_machine::Lock;

use crate::abi::Errno;
use crate::process::{PidNamespace, domain, runner_of};
use crate::procfs;
use crate::sched::{self, Thread};

/// The most of an answer that counts: as many pids as a monitor has tasks, and the longest command line.
const MOST_PIDS: usize = 1 << 16;
const TEXT_BYTES: usize = 6 << 20;

/// This monitor's own answer.
pub(super) fn answer(thread: &Arc<Thread>, question: &Question) -> Answer {
    match *question {
        Question::Processes => {
            let processes = PidNamespace::of_pod().processes_and_proxies();
            let living = processes.iter().filter(|process| !process.has_ended());
            Answer { pids: living.map(|process| process.pid).collect(), file: None }
        }
        Question::Thread { thread, aim } => {
            Answer { pids: domain::find_thread(thread, aim).into_iter().collect(), file: None }
        }
        Question::Runner { device, inode } => {
            Answer { pids: runner_of((device, inode)).into_iter().collect(), file: None }
        }
        Question::File { pid, ref path, may_inspect, .. } => {
            let found = procfs::read_for_other_domain(thread, pid, path, may_inspect && domain::may_be_watched());
            Answer { file: found.map(|file| file.map_err(Errno::number)), ..Answer::default() }
        }
    }
}

/// Adds one domain's answer to those of others.
pub(super) fn merge(mut whole: Answer, Answer { pids, file }: Answer) -> Answer {
    whole.pids.extend(pids.into_iter().take(MOST_PIDS));
    let file = file.filter(|file| !file.as_ref().is_ok_and(|file| file.text.len() > TEXT_BYTES));
    Answer { file: whole.file.or(file), ..whole }
}

/// The questions that were put to one monitor, and whose answers are awaited.
#[derive(Default)]
pub(super) struct Awaited(Lock<State>);

#[derive(Default)]
struct State {
    last_serial: u64,
    /// Who waits for each, and the answer once it has come.
    open: BTreeMap<u64, (Arc<Thread>, Option<Answer>)>,
    /// Whether it has missed a deadline and said nothing since, or has ended. It is not asked then.
    is_silent: bool,
}

impl Awaited {
    /// The serial number for a new question, unless the monitor is silent. It must be [collected](Self::collect).
    pub(super) fn open(&self, thread: &Arc<Thread>) -> Option<u64> {
        let mut state = Some(self.0.lock()).filter(|state| !state.is_silent)?;
        state.last_serial += 1;
        let serial = state.last_serial;
        state.open.insert(serial, (thread.clone(), None));
        Some(serial)
    }

    /// Takes what the monitor has said.
    pub(super) fn deliver(&self, serial: u64, answer: Answer) {
        let mut state = self.0.lock();
        state.is_silent = false;
        if let Some((thread, slot)) = state.open.get_mut(&serial) {
            *slot = Some(answer);
            thread.wake();
        }
    }

    /// The monitor has ended.
    pub(super) fn close(&self) {
        let mut state = self.0.lock();
        state.is_silent = true;
        state.open.values().for_each(|(thread, _)| thread.wake());
    }

    /// Waits for an answer, whatever signals come. One that has not come by the deadline is empty.
    pub(super) fn collect(&self, thread: &Thread, serial: u64, deadline: u64) -> Answer {
        loop {
            let mut state = self.0.lock();
            let has_come = state.open.get(&serial).is_some_and(|(_, answer)| answer.is_some());
            state.is_silent |= !has_come && sched::now() >= deadline;
            if has_come || state.is_silent || thread.is_killed() {
                return state.open.remove(&serial).and_then(|(_, answer)| answer).unwrap_or_default();
            }
            drop(state);
            sched::park(thread, Some(deadline));
        }
    }
}
