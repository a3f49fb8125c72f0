//! Serving the pod socket.

use sinter_control::pod::{Command, Event};
use sinter_control::spawn::Descriptors;
use sinter_machine::HostFd;
use sinter_machine::spawn::exit_space;

use crate::host::link::Link;
use crate::host::{StandIn, fatal};
use crate::sched::with_current;
use crate::wait::Until;
use crate::worker;

/// The monitor's main function.
pub fn main(socket: HostFd) -> ! {
    let link = Link::for_pod(socket);
    let Ok((Command::Boot(options), _)) = link.receive_at_boot() else { fatal("the first command is not Boot".into()) };
    worker::boot(&options, move || {
        let Some(thread) = with_current(|thread| thread.cloned()) else { return };
        while let Ok((Command::Spawn(spawn), list)) = link.receive(&thread, Until::Done) {
            if let Some(Descriptors { standin, root, cwd, inherited }) = Descriptors::from_list(&spawn, list) {
                worker::spawn(*spawn, (root, cwd, inherited), StandIn::new(standin));
            }
        }
        link.send(&Event::Finished(Default::default()));
        exit_space(0)
    })
}
