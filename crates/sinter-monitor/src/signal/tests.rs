//! Sending and taking signals, held to signal(7), sigaction(2) and sigaltstack(2).

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{MINSIGSTKSZ, SA_RESETHAND, SEGV_MAPERR, SS_AUTODISARM, SS_DISABLE, SS_ONSTACK};

use super::frame::AltStack;
use super::{Action, Disposition, Effect, Next, ProcessSignals, SigInfo, SigSet, Signal, ThreadSignals};
use crate::abi::errno::{EINVAL, ENOMEM, EPERM};
use crate::sched::Thread;

const HANDLED: Action = Action { handler: 0x1000, flags: 0, restorer: 0, mask: SigSet::EMPTY };

/// A process with a thread for each mask.
fn process<const N: usize>(masks: [SigSet; N]) -> (Arc<ProcessSignals>, [Arc<ThreadSignals>; N]) {
    let process = ProcessSignals::new(SigSet::EMPTY);
    let threads = masks.map(|mask| ThreadSignals::join(process.clone(), Thread::new(), mask, None).unwrap());
    (process, threads)
}

fn send(process: &ProcessSignals, target: Option<&ThreadSignals>, signal: Signal) -> Effect {
    process.send(target, SigInfo::user(signal, 1, 0), u64::MAX).unwrap()
}

fn kill(process: &ProcessSignals, signals: &[Signal]) {
    signals.iter().for_each(|&signal| _ = send(process, None, signal));
}

/// The signals whose handlers the thread runs before it resumes.
fn handled(thread: &ThreadSignals) -> Vec<Signal> {
    core::iter::from_fn(|| if let Next::Handle(info, _) = thread.next() { Some(info.signal()) } else { None }).collect()
}

#[test]
fn default_actions_are_those_of_the_manual() {
    let with = |wanted| {
        let signals = (!SigSet::EMPTY).iter().filter(|&signal| Action::default().disposition(signal) == wanted);
        signals.map(Signal::number).collect::<Vec<_>>()
    };
    assert_eq!(with(Disposition::Ignore), [17, 18, 23, 28]);
    assert_eq!(with(Disposition::Stop), [19, 20, 21, 22]);
    assert_eq!(with(Disposition::Terminate).len(), 56);
    assert_eq!([0, 64, 65].map(|number| Signal::new(number).is_ok()), [false, true, false]);
}

#[test]
fn a_blocked_signal_waits_and_then_ends_the_process() {
    let (process, [thread]) = process([!SigSet::EMPTY]);
    kill(&process, &[Signal::SIGTERM]);
    assert_eq!((thread.pending(), thread.thread.is_interrupted()), (Signal::SIGTERM.into(), false));
    thread.set_blocked(SigSet::EMPTY);
    assert!(thread.thread.is_interrupted() && matches!(thread.next(), Next::Exit));
    assert_eq!(process.exit_status(), Some(15));
}

#[test]
fn sigkill_cannot_be_blocked_and_ends_every_thread() {
    let (process, threads) = process([!SigSet::EMPTY; 2]);
    assert_eq!(!threads[0].blocked(), SigSet::of(&[Signal::SIGKILL, Signal::SIGSTOP]));
    let _ = send(&process, Some(&threads[1]), Signal::SIGKILL);
    assert!(threads.iter().all(|thread| matches!(thread.next(), Next::Exit)));
    assert_eq!(process.exit_status(), Some(9));
}

#[test]
fn only_real_time_signals_are_handled_as_often_as_they_were_sent() {
    let (process, [thread]) = process([SigSet::EMPTY]);
    let [low, high] = [40, 41].map(|number| Signal::new(number).unwrap());
    for signal in [Signal::SIGUSR1, low, high] {
        process.set_action(signal, HANDLED);
    }
    kill(&process, &[high, low, Signal::SIGUSR1, low, Signal::SIGUSR1]);
    assert_eq!(handled(&thread), [Signal::SIGUSR1, low, low, high]);
    assert!(!thread.thread.is_interrupted());
}

#[test]
fn a_signal_for_the_process_goes_to_a_thread_that_does_not_block_it() {
    let (process, [deaf, first, second]) = process([Signal::SIGUSR1.into(), SigSet::EMPTY, SigSet::EMPTY]);
    process.set_action(Signal::SIGUSR1, HANDLED);
    kill(&process, &[Signal::SIGUSR1]);
    let (chosen, other) = if first.thread.is_interrupted() { (first, second) } else { (second, first) };
    assert!(chosen.thread.is_interrupted() && !deaf.thread.is_interrupted());
    chosen.set_blocked(Signal::SIGUSR1.into());
    assert!(other.thread.is_interrupted(), "it is passed on");
    assert_eq!([handled(&deaf), handled(&chosen), handled(&other)].map(|signals| signals.len()), [0, 0, 1]);
}

#[test]
fn a_signal_for_a_thread_goes_to_no_other() {
    let (process, [target, other]) = process([Signal::SIGTERM.into(), SigSet::EMPTY]);
    let _ = send(&process, Some(&target), Signal::SIGTERM);
    assert_eq!((other.pending(), process.exit_status()), (SigSet::EMPTY, None));
    assert_eq!(target.take(Signal::SIGTERM.into()).map(|info| info.signal()), Some(Signal::SIGTERM));
}

#[test]
fn an_ignored_signal_is_pending_only_while_it_is_blocked() {
    let (process, [thread]) = process([SigSet::of(&[Signal::SIGCHLD, Signal::SIGUSR1])]);
    kill(&process, &[Signal::SIGWINCH, Signal::SIGCHLD, Signal::SIGUSR1]);
    assert_eq!(thread.pending(), thread.blocked());
    process.set_action(Signal::SIGUSR1, Action::IGNORED);
    process.set_action(Signal::SIGCHLD, Action::default());
    assert_eq!(thread.pending(), SigSet::EMPTY, "setting an action that ignores it discards it");
}

#[test]
fn sigcont_and_the_stop_signals_discard_each_other() {
    let (process, [thread]) = process([!SigSet::EMPTY]);
    kill(&process, &[Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGCONT]);
    assert_eq!(thread.pending(), Signal::SIGCONT.into());
    kill(&process, &[Signal::SIGTTOU]);
    assert_eq!(thread.pending(), Signal::SIGTTOU.into());
}

#[test]
fn a_stopped_process_takes_no_signal_until_it_is_continued() {
    let (process, [thread]) = process([Signal::SIGCONT.into()]);
    kill(&process, &[Signal::SIGSTOP]);
    assert!(matches!(thread.next(), Next::Stop(Signal::SIGSTOP)) && process.stop());
    kill(&process, &[Signal::SIGTERM]);
    assert!(matches!(thread.next(), Next::Pause));
    assert_eq!(send(&process, None, Signal::SIGCONT), Effect::Continued, "even though it is blocked");
    assert!(matches!(thread.next(), Next::Exit));
}

#[test]
fn sigcont_overtakes_a_stop_that_has_begun() {
    let (process, [thread]) = process([SigSet::EMPTY]);
    kill(&process, &[Signal::SIGTSTP]);
    assert!(matches!(thread.next(), Next::Stop(Signal::SIGTSTP)));
    assert_eq!(send(&process, None, Signal::SIGCONT), Effect::None);
    assert!(!process.stop() && matches!(thread.next(), Next::Resume));
}

#[test]
fn sa_resethand_handles_one_signal() {
    let (process, [thread]) = process([SigSet::EMPTY]);
    process.set_action(Signal::SIGINT, Action { flags: SA_RESETHAND.into(), ..HANDLED });
    kill(&process, &[Signal::SIGINT]);
    assert_eq!(handled(&thread), [Signal::SIGINT]);
    kill(&process, &[Signal::SIGINT]);
    assert_eq!(process.exit_status(), Some(2));
}

#[test]
fn fork_keeps_actions_and_exec_keeps_only_what_is_ignored() {
    let (process, [_thread]) = process([!SigSet::EMPTY]);
    process.set_action(Signal::SIGHUP, Action::IGNORED);
    process.set_action(Signal::SIGINT, HANDLED);
    kill(&process, &[Signal::SIGINT]);
    let child = process.inherit();
    assert_eq!(child.ignored_and_caught(), (Signal::SIGHUP.into(), Signal::SIGINT.into()));
    assert_eq!(child.pending(), SigSet::EMPTY);
    process.forget_handlers();
    assert_eq!(process.ignored_and_caught(), (Signal::SIGHUP.into(), SigSet::EMPTY));
    assert_eq!(process.pending(), Signal::SIGINT.into());
}

#[test]
fn the_first_process_of_a_namespace_gets_only_what_it_handles_but_dies_of_a_blocked_fault() {
    let (process, [thread]) = process([Signal::SIGSEGV.into()]);
    process.shield();
    process.set_action(Signal::SIGUSR1, HANDLED);
    process.set_action(Signal::SIGSEGV, HANDLED);
    kill(&process, &[Signal::SIGTERM, Signal::SIGTSTP, Signal::SIGUSR1]);
    assert_eq!((handled(&thread), process.exit_status()), ([Signal::SIGUSR1].into(), None));
    assert!(thread.force(SigInfo::fault(Signal::SIGSEGV, SEGV_MAPERR as i32, 0)));
    assert!(matches!(thread.next(), Next::Exit));
    assert_eq!(process.exit_status(), Some(11));
}

#[test]
fn an_alternate_stack_cannot_change_while_it_is_in_use_unless_it_disarms() {
    const BASE: u64 = 0x10000;
    let stack = |flags: u32, size: u32| -> AltStack { zerocopy::transmute!([BASE, flags.into(), size.into()]) };
    let flags_at = |own: AltStack, pointer| {
        let [_, flags, _]: [u64; 3] = zerocopy::transmute!(own.report(pointer));
        flags as u32
    };
    let (mut own, inside, outside) = (AltStack::default(), BASE as usize + 8, 8);
    assert_eq!(flags_at(own, outside), SS_DISABLE);
    assert_eq!(own.change(stack(0, MINSIGSTKSZ - 1), outside), Err(ENOMEM));
    assert_eq!(own.change(stack(8, MINSIGSTKSZ), outside), Err(EINVAL));
    assert_eq!(own.change(stack(0, MINSIGSTKSZ), outside), Ok(()));
    assert_eq!([outside, inside].map(|pointer| flags_at(own, pointer)), [0, SS_ONSTACK]);
    assert_eq!(own.change(stack(SS_DISABLE, 0), inside), Err(EPERM));
    assert_eq!(own.change(stack(SS_AUTODISARM, MINSIGSTKSZ), outside), Ok(()));
    assert_eq!(own.change(stack(SS_DISABLE, 0), inside), Ok(()));
}
