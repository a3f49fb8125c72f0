//! The monitor's end of the pod socket and of attached connections, and lines for the user.

use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::sync::{Arc, Weak};
use alloc::vec;
use alloc::vec::Vec;

use sinter_control::frame::{self, Assembler, PACKET_BYTES};
use sinter_control::pod::{Command, Event};
use sinter_machine::spawn::exit_space;
use sinter_machine::sys::packet;
use sinter_machine::{HostFd, Lock, Once};

use super::reactor::{Listener, Watch};
use crate::abi::errno::{EAGAIN, EPIPE};
use crate::abi::{Events, Result};
use crate::sched::Thread;
use crate::wait::{Until, WaitQueue};

/// How many notices wait for a supervisor that does not read, as when it is stopped.
const WAITING_NOTICES: usize = 1024;
/// A fatal error's text fits in one packet.
const FATAL_BYTES: usize = 4096;
/// The status of a space that gives up.
const FAILURE: u8 = 125;

static POD: Once<Arc<Link>> = Once::new();

/// A socket on which commands come and events go.
pub struct Link {
    watch: Arc<Watch>,
    socket: Arc<HostFd>,
    /// Packets that did not fit in the socket.
    backlog: Lock<VecDeque<Vec<u8>>>,
    changes: WaitQueue,
}

/// A command and the descriptors beside it.
pub type Received = (Command, Vec<HostFd>);

impl Link {
    /// The link over `socket`.
    pub fn new(socket: HostFd) -> Arc<Self> {
        let socket = Arc::new(socket);
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            watch: Watch::new(socket.clone(), this.clone()),
            socket,
            backlog: Lock::default(),
            changes: WaitQueue::new(),
        })
    }

    /// The link over the pod socket, to which [`notice`] and [`fatal`] write from now on.
    pub fn for_pod(socket: HostFd) -> Arc<Self> {
        POD.get_or_init(|| Self::new(socket)).clone()
    }

    /// Waits for a command with the whole worker, before there are threads.
    pub fn receive_at_boot(&self) -> Result<Received> {
        assemble(|room| packet::receive(&self.socket, room, true))
    }

    /// Waits for a command. `EPIPE` if the peer has hung up or makes no sense.
    pub fn receive(&self, thread: &Arc<Thread>, until: Until) -> Result<Received> {
        self.watch.arm(Events::IN)?;
        // A deadline must not cut a message in two.
        let mut until = Some(until);
        assemble(|room| {
            let attempt = || Some(packet::receive(&self.socket, room, false)).filter(|it| !matches!(it, Err(EAGAIN)));
            self.changes.wait(thread, Events::IN, until.take().unwrap_or(Until::Done), attempt)?
        })
    }

    /// Sends an event without waiting, from any context. What a peer that has gone would have got is dropped.
    pub fn send(&self, event: &Event) {
        let packets = frame::split::<HostFd>(event, &[]).unwrap_or_default();
        self.backlog.lock().extend(packets.into_iter().map(|packet| packet.bytes));
        self.flush();
    }

    /// Waits until all that was sent is in the socket.
    pub fn drain(&self, thread: &Arc<Thread>, until: Until) -> Result<()> {
        self.changes.wait(thread, Events::OUT, until, || self.flush().then_some(()))
    }

    fn flush(&self) -> bool {
        let mut backlog = self.backlog.lock();
        while let Some(bytes) = backlog.front() {
            if packet::send(&self.socket, bytes, &[], false) == Err(EAGAIN) && self.watch.arm(Events::OUT).is_ok() {
                return false;
            }
            backlog.pop_front();
        }
        true
    }
}

impl Listener for Link {
    fn notify(&self, events: Events) {
        self.flush();
        self.changes.wake(events);
    }
}

fn assemble(mut next: impl FnMut(&mut [u8]) -> Result<(usize, Vec<HostFd>)>) -> Result<Received> {
    let (mut room, mut assembler) = (vec![0; PACKET_BYTES], Assembler::default());
    loop {
        let (length, descriptors) = next(&mut room)?;
        if let Some(received) = assembler.push(&room[..length], descriptors).map_err(|_| EPIPE)? {
            return Ok(received);
        }
    }
}

/// Has the supervisor print `sinter: LINE`. It does not wait, and may be called from any context.
pub fn notice(line: String) {
    if let Some(pod) = POD.get().filter(|pod| pod.backlog.lock().len() < WAITING_NOTICES) {
        pod.send(&Event::Notice(line));
    }
}

/// Ends the pod at once, and has the supervisor print `sinter: REASON`. Of the locks it takes only the heap's.
pub fn fatal(mut reason: String) -> ! {
    reason.truncate(reason.floor_char_boundary(FATAL_BYTES));
    let packets = frame::split::<HostFd>(&Event::Fatal(reason), &[]).unwrap_or_default();
    if let (Some(pod), Some(only)) = (POD.get(), packets.first()) {
        // If the supervisor has gone, there is nobody to tell.
        let _ = packet::send(&pod.socket, &only.bytes, &[], true);
    }
    exit_space(FAILURE)
}
