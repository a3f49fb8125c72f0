//! Channels: a connection of the kernel's whose bytes go through memory that two monitors share.
//!
//! The kernel makes the connection and keeps its state. Every [`HostSocket`] that is a stream has an [`End`], which counts
//! the bytes that the kernel carries. When they are worth it, the end makes an [offer] at the [door] of the peer's monitor.
//! From then on each direction may move to a ring, and back. Whatever a ring cannot do, a close or a shutdown included,
//! [seals](leave) both rings first and is then left to the kernel. [`sinter_channel`] has the protocol.
//!
//! No guest's call and no lock waits for a host call that another process can hold up. Those are made in the [quarantine].
//!
//! Lock order: the sweep's visit; an end's state; a space's mailboxes; a link; then wait queues. The tables of doors and of links, and the
//! list of chores, are taken last.

mod answer;
mod budget;
mod channel;
mod chores;
mod door;
mod hold;
mod leave;
mod link;
mod message;
mod offer;
mod patience;
mod proof;
mod quarantine;
mod readiness;
mod receive;
mod send;
mod sweep;
mod terms;

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use channel::Channel;
pub use door::enrol;
pub use leave::{close, disconnect, release, shut_down};
pub use readiness::{SIOCOUTQNSD, cached_readiness, complete_info, count, readiness, take_error};
pub use receive::receive;
pub use send::{send, send_file};
use sinter_channel::handshake::Handshake;
use sinter_channel::ring::Corrupt;
use sinter_control::options::Channels;
use sinter_machine::Lock;
pub use sweep::prepare_close;
pub use terms::configure;

use super::HostSocket;
use crate::abi::{Errno, Events};
use crate::net::Kind;
use crate::net::transport::namespace;

/// Why a connection is not on a channel.
type Reason = &'static str;

const PEER_LEFT: Reason = "the peer has gone back to the kernel";

/// The events by which the kernel says that the peer has stopped, or died.
const HANG_UP: Events = Events::ALWAYS.union(Events::RDHUP);

/// A host socket's side of this module.
#[derive(Default)]
pub struct End {
    /// Whether it has a channel or may get one, so that its bytes must be counted. It is only ever cleared.
    is_candidate: AtomicBool,
    /// Whether it has a channel, or what a broken one has left. Written under `state`.
    has_channel: AtomicBool,
    /// Whether it has a [hold]. Written under `state`.
    is_held: AtomicBool,
    /// Whether the kernel may have reported a hang-up that `state` does not know of.
    may_have_hung_up: AtomicBool,
    /// Whether the guest is closing the socket. Written under the sweep's lock.
    is_closing: AtomicBool,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    handshake: Handshake,
    reason: Option<Reason>,
    terms: terms::Terms,
    /// Its place behind a door, once it is connected.
    listing: Option<door::Listing>,
    offer: Option<Arc<offer::Pending>>,
    hold: Option<Arc<hold::Hold>>,
    /// What it vouches for in its offer or answer, until the peer has seen that.
    claim: Option<proof::Entry>,
    channel: Option<Box<Channel>>,
    /// The bytes that the kernel has taken and given.
    sent: u64,
    received: u64,
    ring_sent: readiness::Carried,
    ring_received: readiness::Carried,
    /// The host calls that are under way, and will add to the first two.
    kernel_sends: u32,
    kernel_reads: u32,
    /// The scheduler of the last call.
    space: usize,
    /// Those of [`HANG_UP`] that the kernel has confirmed.
    hang_up: Events,
    /// Whether the guest has shut it down for reading, so that a hang-up says nothing of the peer.
    is_read_shut: bool,
    /// A reset that the kernel does not know of, until the guest has been told.
    error: Option<Errno>,
    is_reset: bool,
    /// Whether bytes of the ring were lost, so that no later ones may be read.
    is_broken: bool,
    activity: sweep::Activity,
}

impl End {
    pub fn new(kind: Kind) -> Self {
        let is_stream = kind.is_tcp() || kind == Kind::UNIX;
        let reason = match namespace::channels() {
            _ if !is_stream => Some("only TCP and Unix streams can have one"),
            Channels::Off => Some("channels are turned off"),
            Channels::Auto if kind.is_tcp() && !namespace::may_skip_kernel() => {
                Some("local connections are turned off")
            }
            _ if !sinter_machine::shared::is_available() => Some("the pod's addresses or committed memory are limited"),
            _ => None,
        };
        let mut end = Self { is_candidate: AtomicBool::new(reason.is_none()), ..Self::default() };
        let state = end.state.get_mut();
        state.reason = reason.or(Some("it has carried too little to be worth one"));
        reason.inspect(|_| state.handshake.close());
        end
    }

    /// Takes in an event of the kernel's socket, and returns what to tell those who wait.
    #[inline]
    pub fn note_event(&self, events: Events) -> Events {
        if !events.intersects(HANG_UP) {
            return events;
        }
        self.may_have_hung_up.store(true, SeqCst);
        // A writer that waits for room in the ring must find that the reader is gone.
        if self.has_channel.load(SeqCst) { events | Events::WRITABLE } else { events }
    }

    #[inline]
    fn is_candidate(&self) -> bool {
        self.is_candidate.load(Relaxed)
    }

    /// Whether the kernel's socket is not all there is to the connection.
    #[inline]
    pub fn has_channel(&self) -> bool {
        self.has_channel.load(SeqCst)
    }

    /// Whether the kernel's socket alone says what is ready.
    #[inline]
    pub fn follows_kernel(&self) -> bool {
        !self.is_held.load(SeqCst) && !self.has_channel()
    }
}

impl State {
    /// Says why it is not on a channel, or with `None` that it is.
    fn explain(&mut self, host: &HostSocket, reason: Option<Reason>) {
        self.reason = reason;
        host.existing_flow().inspect(|flow| flow.set_channel(reason));
    }
}

/// Gives up on the counts, after a host call whose space was killed, and which may or may not have moved bytes.
#[cold]
fn lose_count(host: &HostSocket, is_read: bool) {
    let _ = visit(host, |state| {
        let is_in_doubt = is_read && state.channel.is_some();
        state.give_up(host, "a process was killed while it used the socket")?;
        if is_in_doubt { Err(Corrupt) } else { Ok(()) }
    });
}

/// Why the connection is not on a channel, for its new entry in the statistics.
pub fn reason(host: &HostSocket) -> Option<Reason> {
    host.end.state.lock().reason
}

/// Works on an end's state, and then tells the peer what that has changed. A corrupt ring resets the connection.
#[inline(always)]
fn visit<R>(host: &HostSocket, work: impl FnOnce(&mut State) -> Result<R, Corrupt>) -> Result<R, Corrupt> {
    let mut state = host.end.state.lock();
    if state.channel.is_none() {
        return work(&mut state);
    }
    let outcome = state.notice_hang_up(host).and_then(|()| work(&mut state));
    if outcome.is_err() {
        state.break_off(host);
    }
    let due = state.channel.as_mut().and_then(|channel| channel.post());
    drop(state);
    if let Some(due) = due {
        due.ring();
    }
    if outcome.is_err() {
        host.queue().wake_all();
    }
    outcome
}

/// Like [`visit`], for a guest's call, whose space must hear of what the peer does from now on.
#[inline(always)]
fn enter<R>(host: &HostSocket, work: impl FnOnce(&mut State) -> Result<R, Corrupt>) -> Result<R, Corrupt> {
    visit(host, |state| {
        state.space = crate::sched::Scheduler::current().map_or(0, |scheduler| scheduler.id());
        if let Some(channel) = &state.channel {
            // A channel that cannot be watched would hang its waiters.
            channel.link().watch().and_then(|()| host.arm(HANG_UP)).map_err(|_| Corrupt)?;
            state.activity.note(host);
        }
        work(state)
    })
}
