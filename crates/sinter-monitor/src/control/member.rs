//! A monitor that is not the pod's first. Its pod socket leads to that one, and it ends when its last process has.
//!
//! The first monitor may be no better than a neighbour of the same user, so it can start nothing here.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;

use sinter_control::pod::{Answer, Command, Event, Native, ProcFile, Question, Separation, Taps};
use sinter_control::watch::{Captured, Traced};
use sinter_machine::{HostFd, Lock, spawn};

use super::domains::PATIENCE_NS;
use super::questions::{self, Awaited};
use super::{Pod, shutdown, start_thread, status, watch};
use crate::abi::errno::EPIPE;
use crate::abi::{Events, Pid, Result};
use crate::host::fatal;
use crate::host::link::Link;
use crate::net::bypass::proxy::frontend;
use crate::observe::{Subscription, TRACE, capture};
use crate::process::PidNamespace;
use crate::process::domain::{self, Arrival, Others};
use crate::sched::Thread;
use crate::wait::{Mutex, Until};
use crate::worker;

type Wanted<T> = Option<Subscription<T>>;

/// The records that the first monitor wants.
static FORWARDED: Lock<(Wanted<Traced>, Wanted<Captured>)> = Lock::new((None, None));

/// The pod's first monitor, through which this one reaches the others.
struct First {
    link: Arc<Link>,
    awaited: Arc<Awaited>,
    /// It takes one question at a time.
    asking: Mutex<()>,
}

impl Others for First {
    fn register(&self, socket: HostFd, host_pid: Pid, why: Separation, users: Option<Vec<u32>>) -> Result<()> {
        self.link.send_with(&Event::Domain { host_pid, why, users }, alloc::vec![socket]);
        Ok(())
    }

    fn note_native(&self, native: Native) {
        self.link.send(&Event::Native(native));
    }

    fn ask(&self, thread: &Arc<Thread>, question: Question) -> Answer {
        let _asking = self.asking.lock();
        let Some(serial) = self.awaited.open(thread) else { return Answer::default() };
        self.link.send(&Event::Ask(serial, question));
        self.awaited.collect(thread, serial, crate::sched::now() + 2 * PATIENCE_NS)
    }
}

/// The `main` of a monitor that was forked for the process which will come over `handover`.
pub(super) fn main(link: Arc<Link>, handover: HostFd) -> ! {
    let awaited = Arc::<Awaited>::default();
    let first = First { link: link.clone(), awaited: awaited.clone(), asking: Mutex::default() };
    let arrival = Arrival::confine(handover, Box::new(first)).unwrap_or_else(|errno| give_up(&link, errno));
    let Ok((Command::Join { options, number, taps }, wire)) = link.receive_at_boot() else { give_up(&link, EPIPE) };
    let pod = Pod::new(options.clone(), link, false);
    worker::boot(&options, move || {
        spawn::fail_together();
        forward(taps);
        if let Some(thread) = crate::sched::with_current(|thread| thread.cloned()) {
            let attached = if wire.is_empty() { Ok(()) } else { frontend::attach(wire) };
            let started = attached.and_then(|()| worker::take_up(arrival, &thread, number));
            let started = started.and_then(|()| keep_house(pod.clone()));
            started.unwrap_or_else(|errno| give_up(&pod.link, errno));
            serve(&pod, &awaited, &thread);
        }
        shutdown::end_every_space()
    })
}

/// Ends a monitor that has run no guest code. A hang-up means that the move was called off, which is no news.
fn give_up(link: &Link, errno: crate::abi::Errno) -> ! {
    if errno != EPIPE {
        fatal(format!("it could not take up its process: {errno:?}"));
    }
    link.send(&Event::Finished(Box::default()));
    spawn::exit_space(0)
}

fn serve(pod: &Arc<Pod>, awaited: &Awaited, thread: &Arc<Thread>) {
    while let Ok((command, mut descriptors)) = pod.link.receive(thread, Until::Done) {
        match command {
            Command::Terminate => shutdown::begin(pod, true),
            Command::SignalOrphans(signal) => shutdown::signal_orphans(signal),
            Command::Status { processes, connections } => {
                pod.link.send(&Event::Status(Box::new(status::describe(pod, thread, processes, connections))));
            }
            Command::Forward(taps) => forward(taps),
            Command::Ask(serial, question) => {
                pod.link.send(&Event::Answer(serial, questions::answer(thread, &question)))
            }
            Command::Dump(serial, pid) => start_dump(pod, serial, pid, descriptors.pop()),
            Command::Answer(serial, answer) => awaited.deliver(serial, answer),
            _ => return,
        }
    }
}

/// It takes a thread of its own, since it may last minutes.
fn start_dump(pod: &Arc<Pod>, serial: u64, pid: Pid, file: Option<HostFd>) {
    let answer = move |link: &Link, outcome: Result<()>| {
        let file = outcome.map(|()| ProcFile::default()).map_err(crate::abi::Errno::number);
        link.send(&Event::Answer(serial, Answer { file: Some(file), ..Answer::default() }));
    };
    let link = pod.link.clone();
    if let Err(errno) = start_thread(move |thread| answer(&link, super::dump::of_own(thread, pid, file))) {
        answer(&pod.link, Err(errno));
    }
}

fn forward(taps: Taps) {
    let (trace, traffic) = &mut *FORWARDED.lock();
    *trace = taps.trace.then(|| trace.take().unwrap_or_else(|| TRACE.subscribe()));
    *traffic = taps.capture.then(|| traffic.take().unwrap_or_else(|| capture::TAP.subscribe()));
    PidNamespace::departures().wake_all();
}

/// Sends the records that have been made, and says whether more are wanted.
pub(super) fn send_records(link: &Link) -> bool {
    let forwarded = FORWARDED.lock();
    let (trace, traffic) = (forwarded.0.as_ref().map(Subscription::take), forwarded.1.as_ref().map(Subscription::take));
    drop(forwarded);
    let are_wanted = trace.is_some() || traffic.is_some();
    if domain::may_be_watched() {
        trace.filter(|it| !it.0.is_empty()).into_iter().for_each(|it| link.send(&Event::Trace(it.0, it.1)));
        traffic.filter(|it| !it.0.is_empty()).into_iter().for_each(|it| link.send(&Event::Capture(it.0, it.1)));
    }
    are_wanted
}

/// Starts the thread that sends records, and ends the monitor when it is deserted.
fn keep_house(pod: Arc<Pod>) -> Result<()> {
    start_thread(move |thread| {
        while !domain::is_deserted() {
            let are_wanted = send_records(&pod.link);
            let _ = pod.link.drain(thread, Until::Done);
            let has_work =
                || (domain::is_deserted() || (!are_wanted && (TRACE.is_on() || capture::TAP.is_on()))).then_some(());
            let _ = PidNamespace::departures().wait(
                thread,
                Events::IN,
                Until::timeout(are_wanted.then_some(watch::BATCH_NS)),
                has_work,
            );
        }
        shutdown::begin(&pod, true);
    })
}
