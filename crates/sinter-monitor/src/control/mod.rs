//! The monitor's side of the pod socket: boot, commands and shutdown.
//!
//! Each connection has a thread of its own in the home space.

mod container;
mod domains;
mod dump;
mod member;
mod natives;
mod questions;
mod shutdown;
mod status;
mod watch;

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;

use sinter_control::options::Options;
use sinter_control::pod::{Command, Event};
use sinter_control::spawn::{Descriptors, Spawn};
use sinter_control::standin::Request;
use sinter_machine::HostFd;

use crate::abi::Result;
use crate::abi::errno::EMFILE;
use crate::host::link::Link;
use crate::host::{StandIn, fatal, notice};
use crate::net::bypass;
use crate::observe::{TRACE, capture};
use crate::process::domain;
use crate::sched::{self, Thread};
use crate::wait::Until;
use crate::{space, worker};

/// What all connections share.
struct Pod {
    options: Options,
    started_at: u64,
    link: Arc<Link>,
    shutdown: shutdown::State,
    /// Whether this is the pod's first monitor.
    is_first: bool,
}

impl Pod {
    fn new(options: Options, link: Arc<Link>, is_first: bool) -> Arc<Self> {
        Arc::new(Self { options, started_at: sched::now(), link, shutdown: shutdown::State::default(), is_first })
    }
}

/// The monitor's `main`.
pub fn main(pod_socket: HostFd) -> ! {
    let link = Link::for_pod(pod_socket);
    let options = match link.receive_at_boot().map(|(command, mut descriptors)| (command, descriptors.pop())) {
        Ok((Command::Boot(options), _)) => options,
        Ok((Command::Arrive, Some(handover))) => member::main(link, handover),
        _ => fatal("the monitor got no options".into()),
    };
    sinter_machine::seccomp::forbid(options.forbidden_calls);
    let pod = Pod::new(options.clone(), link, true);
    if options.has_domains() {
        domain::enable(Box::new(pod.clone()), options.enclosure.is_some())
            .unwrap_or_else(|errno| fatal(format!("cannot read the monitor's own rights: {errno:?}")));
    }
    worker::boot(&options, move || {
        if let Some(Err(cause)) = pod.options.nic.as_ref().map(bypass::open) {
            fatal(cause);
        }
        if let Some(thread) = sched::with_current(|thread| thread.cloned()) {
            serve(&pod, &pod.link, &thread);
        }
        shutdown::end_every_space()
    })
}

/// Runs `body` as a new thread of the home space.
fn start_thread(body: impl FnOnce(&Arc<Thread>) + Send + 'static) -> Result<()> {
    let thread = Thread::new();
    let own = thread.clone();
    thread.prepare()?.start(space::home().scheduler(), move || body(&own));
    Ok(())
}

/// Carries out commands until the peer hangs up.
fn serve(pod: &Arc<Pod>, link: &Arc<Link>, thread: &Arc<Thread>) {
    while let Ok((command, mut descriptors)) = link.receive(thread, Until::Done) {
        match command {
            Command::Spawn(request) => {
                // The supervisor's own program takes the pod with it anyway. Any other must not.
                if !Arc::ptr_eq(link, &pod.link)
                    && let Err(errno) = space::ensure_standby()
                {
                    notice(format!("cannot start the standby, so a kill of the home space ends the pod: {errno:?}"));
                }
                spawn(*request, descriptors);
            }
            Command::Attach => {
                if let Err(errno) = descriptors.pop().ok_or(EMFILE).and_then(|socket| attach(pod, socket)) {
                    notice(format!("cannot serve a control connection: {errno:?}"));
                }
            }
            Command::Shutdown => shutdown::begin(pod, !pod.options.wait_all),
            Command::Terminate => shutdown::begin(pod, true),
            Command::SignalOrphans(signal) => shutdown::signal_orphans(signal),
            Command::Status { processes, connections } => {
                link.send(&Event::Status(Box::new(status::describe(pod, thread, processes, connections))));
                // A peer that asks and never reads holds up only itself.
                let _ = link.drain(thread, Until::Done);
            }
            Command::Syscalls => link.send(&Event::Syscalls(status::syscalls())),
            Command::Trace => return watch::follow(link, thread, &TRACE, Event::Trace),
            Command::Capture => return watch::follow(link, thread, &capture::TAP, Event::Capture),
            Command::Container(id, order) => link.send(&Event::Done(container::obey(thread, id, order, descriptors))),
            Command::Dump(_, pid) => link.send(&Event::Done(dump::of_any(thread, pid, descriptors.pop()))),
            Command::Boot(_) | Command::Arrive | Command::Join { .. } | Command::Forward(_) => return,
            Command::Ask(..) | Command::Answer(..) => return,
        }
    }
}

fn attach(pod: &Arc<Pod>, socket: HostFd) -> Result<()> {
    let (pod, link) = (pod.clone(), Link::new(socket));
    start_thread(move |thread| serve(&pod, &link, thread))
}

fn spawn(request: Spawn, mut descriptors: Vec<HostFd>) {
    // Linux drops the descriptors for which the pod has no room.
    if descriptors.len() != request.descriptor_count() {
        if let Some(socket) = descriptors.drain(..).next() {
            let cause = "the pod has no room for the descriptors that it inherits";
            StandIn::new(socket).tell(Request::SpawnFailed { errno: EMFILE.number(), cause });
        }
    } else if let Some(Descriptors { standin, root, cwd, cgroup, inherited }) =
        Descriptors::from_list(&request, descriptors)
    {
        worker::spawn(request, (root, cwd, inherited), cgroup, StandIn::new(standin));
    }
}
