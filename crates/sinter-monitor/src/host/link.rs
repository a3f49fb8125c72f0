//! The monitor's end of the pod socket and of attached connections, and lines for the user.

use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::sync::{Arc, Weak};
use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sinter_control::frame::{self, Assembler, PACKET_BYTES};
use sinter_control::pod::{Command, Event};
use sinter_machine::spawn::exit_space;
use sinter_machine::sys::packet;
use sinter_machine::{HostFd, Lock, Once, heap};

use super::reactor::{Listener, Watch};
use crate::abi::errno::{EAGAIN, EPIPE};
use crate::abi::{Events, Result};
use crate::sched::{self, Thread};
use crate::wait::{Until, WaitQueue};

/// How many notices wait for a supervisor that does not read, as when it is stopped.
const WAITING_NOTICES: usize = 1024;
/// A fatal error's text fits in one packet.
const FATAL_BYTES: usize = 4096;
/// The status of a space that gives up.
const FAILURE: u8 = 125;
/// How many bytes one byte of a message can become: an empty string, in a vector that has just doubled.
const MOST_GROWTH: usize = 2 * size_of::<String>();
/// Enough for the longest message, if its packets are full.
const MOST_PACKETS: usize = 10_000;

static POD: Once<Arc<Link>> = Once::new();

/// A socket on which commands come and events go.
pub struct Link {
    watch: Arc<Watch>,
    socket: Arc<HostFd>,
    /// Packets that did not fit in the socket.
    backlog: Lock<VecDeque<(Vec<u8>, Vec<HostFd>)>>,
    is_lost: AtomicBool,
    /// Whether the peer may be hostile.
    is_strange: bool,
    changes: WaitQueue,
}

/// A message and the descriptors beside it.
pub type Received<M> = (M, Vec<HostFd>);

impl Link {
    /// The link over `socket`.
    pub fn new(socket: HostFd) -> Arc<Self> {
        Self::with_trust(socket, false)
    }

    /// The same for a peer that may be hostile. A message of its has at most one descriptor, and must leave the heap room.
    pub fn to_stranger(socket: HostFd) -> Arc<Self> {
        Self::with_trust(socket, true)
    }

    fn with_trust(socket: HostFd, is_strange: bool) -> Arc<Self> {
        let socket = Arc::new(socket);
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            watch: Watch::new(socket.clone(), this.clone()),
            socket,
            backlog: Lock::default(),
            is_lost: AtomicBool::new(false),
            is_strange,
            changes: WaitQueue::new(),
        })
    }

    /// The link over the pod socket, to which [`notice`] and [`fatal`] write from now on.
    pub fn for_pod(socket: HostFd) -> Arc<Self> {
        POD.get_or_init(|| Self::new(socket)).clone()
    }

    /// Waits for a message with the whole worker, before there are threads.
    pub fn receive_at_boot<M: DeserializeOwned>(&self) -> Result<Received<M>> {
        assemble(|room| packet::receive(&self.socket, room, true))
    }

    /// Waits for a message. `EPIPE` if the peer has hung up or makes no sense.
    pub fn receive<M: DeserializeOwned>(&self, thread: &Arc<Thread>, until: Until) -> Result<Received<M>> {
        self.watch.arm(Events::IN)?;
        // A deadline must not cut a message in two.
        let (mut until, mut packets) = (Some(until), 0);
        assemble(|room| {
            let attempt = || Some(packet::receive(&self.socket, room, false)).filter(|it| !matches!(it, Err(EAGAIN)));
            let packet = self.changes.wait(thread, Events::IN, until.take().unwrap_or(Until::Done), attempt)??;
            if self.is_strange {
                packets += 1;
                check_strange(packets, packet.1.len())?;
                sched::checkpoint(thread);
            }
            Ok(packet)
        })
        .inspect_err(|&errno| _ = self.is_lost.fetch_or(errno == EPIPE, Relaxed))
    }

    /// Whether [`Link::receive`] has found that the peer has hung up.
    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    /// Sends a short command and a descriptor on a socket that is still empty.
    pub fn send_first(socket: &HostFd, command: &Command, descriptor: &HostFd) -> Result<()> {
        let descriptors = [descriptor];
        let packets = frame::split(command, &descriptors).map_err(|_| EPIPE)?;
        packets.iter().try_for_each(|it| packet::send(socket, &it.bytes, it.descriptors, false))
    }

    /// Sends a message without waiting, from any context. What a peer that has gone would have got is dropped.
    pub fn send(&self, message: &impl Serialize) {
        self.send_with(message, Vec::new());
    }

    /// The same with descriptors beside it. A message that cannot be sent ends the connection, so nobody waits for it.
    pub fn send_with(&self, message: &impl Serialize, descriptors: Vec<HostFd>) {
        let Ok(packets) = frame::split(message, &descriptors) else { return self.hang_up() };
        let packets: Vec<_> = packets.into_iter().map(|packet| (packet.bytes, packet.descriptors.len())).collect();
        let mut descriptors = descriptors.into_iter();
        let whole = packets.into_iter().map(|(bytes, count)| (bytes, descriptors.by_ref().take(count).collect()));
        self.backlog.lock().extend(whole);
        self.flush();
    }

    /// Waits until all that was sent is in the socket.
    pub fn drain(&self, thread: &Arc<Thread>, until: Until) -> Result<()> {
        self.changes.wait(thread, Events::OUT, until, || self.flush().then_some(()))
    }

    /// Ends the connection.
    pub fn hang_up(&self) {
        let _ = sinter_machine::sys::socket::shutdown(&self.socket, linux_raw_sys::net::SHUT_RDWR as _);
    }

    fn flush(&self) -> bool {
        let mut backlog = self.backlog.lock();
        while let Some((bytes, descriptors)) = backlog.front() {
            match packet::send(&self.socket, bytes, &Vec::from_iter(descriptors), false) {
                Err(EAGAIN) if self.watch.arm(Events::OUT).is_ok() => return false,
                Err(_) if !descriptors.is_empty() => self.hang_up(),
                _ => {}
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

/// Checks a stranger's packet, given which of its message it is, and how many descriptors are beside it.
fn check_strange(number: usize, descriptors: usize) -> Result<()> {
    if descriptors > usize::from(number == 1) || number > MOST_PACKETS {
        return Err(EPIPE);
    }
    if number == 1 { Ok(()) } else { heap::check_room(number.next_power_of_two() * PACKET_BYTES * MOST_GROWTH) }
}

fn assemble<M: DeserializeOwned>(
    mut next: impl FnMut(&mut [u8]) -> Result<(usize, Vec<HostFd>)>,
) -> Result<Received<M>> {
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

/// Tells the supervisor of an event. It does not wait, and may be called from any context.
pub fn announce(event: &Event) {
    POD.get().inspect(|pod| pod.send(event));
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
