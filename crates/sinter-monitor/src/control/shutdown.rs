//! Ending the pod.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use sinter_control::pod::{Command, Event, leftovers_notice};
use sinter_control::report::Status;
use sinter_machine::spawn;

use super::{Pod, domains, member, start_thread, status, watch};
use crate::abi::Events;
use crate::host::{fatal, notice};
use crate::net::bypass;
use crate::net::bypass::proxy::frontend;
use crate::process::{self, PidNamespace, Process};
use crate::sched::{self, Thread};
use crate::signal::{SigInfo, Signal};
use crate::space;
use crate::wait::Until;

/// How long killed processes get to release what they hold, and how often they are killed anew, as some may fork.
const KILL_ROUNDS: usize = 50;
const KILL_ROUND_NS: u64 = 100_000_000;

#[derive(Default)]
pub(super) struct State {
    has_begun: AtomicBool,
    /// The processes that are left are to be ended, and not waited for.
    is_forced: AtomicBool,
}

/// Starts the shutdown, or forces one that waits. Commands are served meanwhile.
pub(super) fn begin(pod: &Arc<Pod>, force: bool) {
    pod.shutdown.is_forced.fetch_or(force, SeqCst);
    PidNamespace::departures().wake_all();
    if pod.shutdown.has_begun.swap(true, SeqCst) {
        return;
    }
    let pod = pod.clone();
    if let Err(errno) = start_thread(move |thread| run(&pod, thread)) {
        fatal(format!("cannot shut the pod down in order: {errno:?}"));
    }
}

fn run(pod: &Pod, thread: &Arc<Thread>) {
    let all_end = |until, or_else: &dyn Fn() -> bool| {
        PidNamespace::departures()
            .wait(thread, Events::IN, until, || {
                ((living().is_empty() && domains::are_gone()) || or_else()).then_some(())
            })
            .is_ok()
    };
    all_end(Until::Done, &|| pod.shutdown.is_forced.load(SeqCst));
    let left = living();
    let grace_ns = u64::try_from(pod.options.grace.as_nanos()).unwrap_or(u64::MAX);
    if !left.is_empty() || !domains::are_gone() {
        // One that is on its way out, as after a signal from its parent, is no news.
        let count = left.iter().filter(|process| process.signals.exit_status().is_none()).count();
        let mut elsewhere = Status::default();
        domains::survey(thread, &mut elsewhere, true, false);
        let count = count + elsewhere.processes.len();
        if count > 0 && pod.is_first {
            notice(leftovers_notice(count, pod.options.grace));
        }
        // A stopped process must run to take the signal.
        [Signal::SIGTERM, Signal::SIGCONT].into_iter().for_each(|signal| send(&left, signal));
        drop(left);
        domains::terminate();
        let mut until = Until::timeout(Some(grace_ns));
        for _ in 0..KILL_ROUNDS {
            if all_end(until, &|| false) {
                break;
            }
            send(&living(), Signal::SIGKILL);
            until = Until::Deadline(sched::now() + KILL_ROUND_NS);
        }
    }
    if let Some(bypass) = bypass::get() {
        bypass.drain(thread, grace_ns);
    }
    frontend::get().inspect(|frontend| frontend.flush());
    watch::finish(thread);
    member::send_records(&pod.link);
    pod.link.send(&Event::Finished(Box::new(status::counters())));
    let _ = pod.link.drain(thread, Until::Done);
    end_every_space()
}

fn living() -> Vec<Arc<Process>> {
    let mut processes = process::all();
    processes.retain(|process| !process.has_ended());
    processes
}

fn send(processes: &[Arc<Process>], signal: Signal) {
    processes.iter().for_each(|process| process.notify(SigInfo::kernel(signal)));
}

/// Signals the processes that have no parent in the pod.
pub(super) fn signal_orphans(signal: i32) {
    let mut orphans = living();
    orphans.retain(|process| !process.has_parent_in_pod());
    domains::tell_all(&Command::SignalOrphans(signal));
    if let Ok(signal) = Signal::new(signal) {
        send(&orphans, signal);
    }
}

/// Ends the pod at once.
pub(super) fn end_every_space() -> ! {
    if space::has_standby() {
        sinter_machine::sys::process::kill_own_group();
    }
    spawn::exit_space(0)
}
