//! Making an offer, and taking its answer.
//!
//! An offer has a proof and one end of a new socket pair, and may reach strangers. The answer is sent into that end, so
//! it reaches only the offerer.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::net::{AF_UNIX, SO_PASSCRED, SOCK_DGRAM, SOCK_SEQPACKET, SOL_SOCKET};
use sinter_channel::Side;
use sinter_channel::handshake::{Answer, Attempt, Due, Offer};
use sinter_channel::proof::Claim;
use sinter_channel::ring::FILE_BYTES;
use sinter_machine::HostFd;
use sinter_machine::shared::SharedFile;
use sinter_machine::sys::event::poll_now;
use sinter_machine::sys::socket::{self, Bytes, Control, Name};

use super::channel::Channel;
use super::door::{self, Identity};
use super::link::{Key, Link, Parts};
use super::message::Message;
use super::proof::{Ledger, Peer};
use super::quarantine::{self, Exposed};
use super::{HostSocket, Reason, State, budget, patience, terms};
use crate::abi::errno::{EMFILE, EPERM};
use crate::abi::{Events, Result};
use crate::fs;
use crate::host::reactor::{Listener, Watch};
use crate::identity::{self, Caller};
use crate::net::namespace;
use crate::sched::{self, host_call};

pub(super) const UNANSWERED: Reason = "the peer has not answered, or cannot have one";
pub(super) const SAME_MONITOR: Reason = "both ends are in the pod";
const NO_MONITOR: Reason = "the peer does not run under Sinter";
const UNKNOWN_PEER: Reason = "the kernel does not name the peer's socket";
const NO_RESOURCES: Reason = "the pod is short of descriptors or memory";
const TOO_MANY_FAILURES: Reason = "too many offers to such peers have failed lately";

/// An offer that waits for its answer.
pub(super) struct Pending {
    this: Weak<Self>,
    host: Weak<HostSocket>,
    attempt: Attempt,
    peer: Peer,
    watch: Arc<Watch>,
    socket: Exposed,
    /// The events that its job has yet to see. There is one job unless this is 0.
    events: AtomicUsize,
}

/// Whether the monitor can take on another channel.
pub(super) fn has_resources() -> bool {
    !quarantine::is_full() && budget::admits_channel()
}

/// Offers the peer a channel. The caller `is_writer` if it is about to send.
#[cold]
pub(super) fn make(host: &HostSocket, caller: &Caller, due: Due, is_writer: bool) {
    door::enrol_if_connected(host);
    let mut state = host.end.state.lock();
    let Some(identity) = state.listing.as_ref().map(|listing| listing.0) else { return };
    let is_forced = namespace::always_takes_channels();
    if !is_forced && !identity.service.may_offer() {
        return state.explain(host, Some(TOO_MANY_FAILURES));
    }
    let (Some(attempt), space) = (state.handshake.offer(), state.space as u64) else { return };
    drop(state);
    let start = sched::now();
    let pending = match host_call(|| find_peer(host, &identity)).and_then(|found| found.offer(host, attempt, space)) {
        Ok(pending) => pending,
        Err(reason) => return host.end.state.lock().fail_offer(host, attempt, reason),
    };
    let mut state = host.end.state.lock();
    if !state.handshake.awaits(attempt) {
        return;
    }
    if is_writer && due == Due::Bytes && !is_forced {
        state.begin_hold(host);
    }
    state.offer = Some(pending.clone());
    state.activity.note(host);
    drop(state);
    if pending.watch.arm(Events::IN).is_err() {
        return host.end.state.lock().fail_offer(host, attempt, NO_RESOURCES);
    }
    if is_forced && is_writer && !patience::wait(caller, || !host.end.state.lock().handshake.awaits(attempt)) {
        patience::wasted_since(start);
    }
}

/// A peer that may have a monitor.
struct Found {
    peer: Peer,
    /// What names its end.
    key: u64,
    /// The doors that it may be behind, and a socket from which to send to them.
    doors: Vec<Name>,
    sender: HostFd,
}

fn find_peer(host: &HostSocket, identity: &Identity) -> core::result::Result<Found, Reason> {
    let sender =
        identity::assume_pod().and_then(|()| socket::open(AF_UNIX, SOCK_DGRAM, 0)).map_err(|_| NO_RESOURCES)?;
    let doors: Vec<_> = identity.service.peer_names().filter(|door| socket::connect(&sender, door).is_ok()).collect();
    if doors.is_empty() {
        return Err(NO_MONITOR);
    }
    terms::check_inherited(host)?;
    let peer = Peer::of(identity).map_err(|_| UNKNOWN_PEER)?;
    let key = if identity.addresses.is_some() { identity.key } else { peer.inode };
    if !namespace::always_takes_channels() && identity.service.peer().find(key).is_some() {
        return Err(SAME_MONITOR);
    }
    Ok(Found { peer, key, doors, sender })
}

impl Found {
    fn offer(self, host: &HostSocket, attempt: Attempt, space: u64) -> core::result::Result<Arc<Pending>, Reason> {
        let ends = has_resources().then(|| host_call(|| self.send(host, attempt, space)).ok()).flatten();
        let [socket, _far] = ends.ok_or(NO_RESOURCES)?.map(Exposed::new);
        Ok(Arc::new_cyclic(|this: &Weak<Pending>| Pending {
            this: this.clone(),
            host: host.weak(),
            attempt,
            peer: self.peer,
            watch: Watch::new(socket.0.clone(), this.clone()),
            socket,
            events: AtomicUsize::new(0),
        }))
    }

    /// Returns the socket on which the answer comes, and its other end.
    fn send(&self, host: &HostSocket, attempt: Attempt, space: u64) -> Result<[HostFd; 2]> {
        identity::assume_pod()?;
        let ([near, far], (ledger, proof)) = (socket::pair(AF_UNIX, SOCK_SEQPACKET, 0)?, Ledger::choose()?);
        if proof.is_scarce() {
            return Err(EMFILE);
        }
        socket::set_int(&near, SOL_SOCKET, SO_PASSCRED, 1)?;
        let claim = Claim::ReplySocket(fs::stat(&far)?.inode);
        let mut state = host.end.state.lock();
        state.handshake.awaits(attempt).then_some(()).ok_or(EPERM)?;
        state.claim = None;
        state.claim = Some(ledger.claim(host, claim)?);
        drop(state);
        let (offer, control) =
            (Offer { key: self.key, space }.to_bytes(), [Control::Rights(alloc::vec![&proof, &far])]);
        // A door that is full or gone lets go of `far` like one that declines, and the last to do so ends the offer.
        for door in &self.doors {
            let _ = socket::send(&self.sender, Bytes::Monitor(&offer), Some(door), &control, 0);
        }
        drop(control);
        Ok([near, far])
    }
}

/// Gives an end its channel, if `may_join` agrees.
pub(super) fn join(host: &HostSocket, mut channel: Channel, may_join: impl FnOnce(&mut State) -> bool) -> bool {
    let mut state = host.end.state.lock();
    let Ok(rings) = channel.rings() else { return false };
    if !may_join(&mut state) {
        rings.reader.seal(rings.view.page());
        return false;
    }
    rings.reader.set_window(rings.view.page(), state.terms.receive_bytes);
    if state.kernel_reads == 0 {
        rings.untold.is_writable |= rings.reader.allow_start(rings.view.page());
    }
    state.channel = Some(Box::new(channel));
    host.end.has_channel.store(true, SeqCst);
    state.activity.note(host);
    state.explain(host, None);
    state.close_offer();
    let held = if state.hold.is_some() { Events::WRITABLE } else { Events::empty() };
    drop(state);
    // Those who wait look again, and so make their spaces watch the link. A writer that is held may find its ring ready.
    host.queue().wake(Events::READABLE | held);
    true
}

/// What an offer's socket has given.
enum Reply {
    Nothing,
    /// Everybody who had the offer has let go of it.
    End,
    /// Strangers can send messages too.
    Stray,
    Granted {
        key: Key,
        number: usize,
        file: SharedFile,
        link: Parts,
    },
}

impl Pending {
    pub fn attempt(&self) -> Attempt {
        self.attempt
    }

    fn receive(&self) -> Reply {
        match Message::receive(&self.socket.0) {
            Err(_) => Reply::Nothing,
            Ok(message) if message.bytes.is_empty() && poll_now(&self.socket.0, Events::RDHUP.bits()) != 0 => {
                Reply::End
            }
            Ok(message) => self.verify(message).unwrap_or(Reply::Stray),
        }
    }

    fn verify(&self, Message { bytes, files, sender }: Message) -> Option<Reply> {
        let (Answer { link: name, number }, [proof, file, link @ ..]) =
            (Answer::from_bytes(&bytes)?, <[HostFd; 5]>::try_from(files).ok()?);
        let file = SharedFile::adopt(file, FILE_BYTES).ok()?;
        let monitor = self.peer.verify(Claim::File(fs::stat(file.descriptor()).ok()?.inode), &proof, sender)?;
        Some(Reply::Granted { key: Key::Given { monitor, name }, number, file, link: Parts::check(link).ok()? })
    }

    /// Takes one message, and says whether to go on.
    fn take_reply(&self) -> bool {
        let seen = self.events.load(SeqCst);
        match quarantine::call(|| self.receive()) {
            Reply::Nothing => return self.events.fetch_sub(seen, SeqCst) != seen,
            Reply::Stray => return true,
            Reply::End => {}
            Reply::Granted { key, number, file, link } => {
                let mut parts = Some(link);
                let link = Link::find(key, || parts.take().ok_or(EPERM));
                if let (Ok(link), Some(host)) = (link, self.host.upgrade()) {
                    let channel = Channel::new(file, Side::Offerer, link.add(&host, Some(number)), &host);
                    join(&host, channel, |state| {
                        let is_awaited = state.handshake.conclude(self.attempt, true);
                        state.claim.take_if(|_| is_awaited);
                        is_awaited
                    });
                }
                if parts.is_some() {
                    quarantine::run(|| quarantine::call(|| drop(parts)));
                }
            }
        }
        self.host.upgrade().inspect(|host| host.end.state.lock().fail_offer(host, self.attempt, UNANSWERED));
        false
    }
}

impl Listener for Pending {
    fn notify(&self, _events: Events) {
        if self.events.fetch_add(1, SeqCst) == 0 {
            let this = self.this.clone();
            quarantine::run(move || while this.upgrade().is_some_and(|pending| pending.take_reply()) {});
        }
    }
}

impl State {
    pub(super) fn fail_offer(&mut self, host: &HostSocket, attempt: Attempt, reason: Reason) {
        if self.handshake.conclude(attempt, false) {
            self.listing.as_ref().inspect(|listing| listing.0.service.note_failed_offer());
            self.explain(host, Some(reason));
            self.drop_offer(host);
        }
    }

    /// Takes back whatever it has offered or answered.
    pub(super) fn drop_offer(&mut self, host: &HostSocket) {
        self.claim = None;
        self.end_hold(host);
        self.close_offer();
    }

    fn close_offer(&mut self) {
        if self.offer.take().is_some() {
            patience::notify();
        }
    }
}
