//! Answering an offer. The answer has a proof, the channel's file, and those of the link.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use linux_raw_sys::general::O_RDWR;
use sinter_channel::Side;
use sinter_channel::handshake::{Answer, Offer};
use sinter_channel::proof::Claim;
use sinter_channel::ring::FILE_BYTES;
use sinter_machine::HostFd;
use sinter_machine::shared::SharedFile;
use sinter_machine::sys::path::How;
use sinter_machine::sys::socket::{self, Bytes, Control};

use super::channel::Channel;
use super::door::Service;
use super::link::{Key, Link, Parts};
use super::message::Message;
use super::offer::{self, SAME_MONITOR, UNANSWERED};
use super::proof::{self, Ledger, Peer};
use super::{HostSocket, budget, quarantine, terms, visit};
use crate::abi::Result;
use crate::abi::errno::{EMFILE, EPERM};
use crate::net::namespace;
use crate::sched::host_call;
use crate::{fs, identity};

/// An offer from the holder of a connection's other end.
struct Proven {
    host: Weak<HostSocket>,
    monitor: [u64; 2],
    space: u64,
    /// It may be any file at all.
    reply: HostFd,
}

/// What is to be sent.
struct Grant {
    answer: Answer,
    files: Vec<Arc<HostFd>>,
}

/// Takes a message from a door, and answers it if it is a proven offer. It is a job for the quarantine.
pub(super) fn take_offer(door: &HostFd, service: Service) {
    let Some(offer) = quarantine::call(|| verify(Message::receive(door).ok()?, service)) else { return };
    let grant = offer.host.upgrade().and_then(|host| grant(&host, &offer, service.is_server).ok());
    let (Proven { host, reply, .. }, is_granted) = (offer, grant.is_some());
    // The offerer learns of a refusal when `reply` closes.
    let is_sent = quarantine::call(move || grant.is_some_and(|grant| send(&grant, &reply).is_ok()));
    if let Some(host) = (is_granted && !is_sent).then(|| host.upgrade()).flatten() {
        let _ = visit(&host, |state| state.end(&host, UNANSWERED).and_then(|()| state.drop_spent_channel(&host)));
    }
}

fn verify(Message { bytes, files, sender }: Message, service: Service) -> Option<Proven> {
    let (Offer { key, space }, [proof, reply]) = (Offer::from_bytes(&bytes)?, files.try_into().ok()?);
    let (identity, host) = service.find(key)?;
    let claim = Claim::ReplySocket(proof::socket_inode(&reply)?);
    Some(Proven { host, monitor: Peer::of(&identity).ok()?.verify(claim, &proof, sender)?, space, reply })
}

fn send(Grant { answer, files }: &Grant, reply: &HostFd) -> Result<usize> {
    identity::assume_pod()?;
    let control = [Control::Rights(files.iter().map(|file| &**file).collect())];
    socket::send(reply, Bytes::Monitor(&answer.to_bytes()), None, &control, 0)
}

/// Gives the end its channel.
fn grant(host: &HostSocket, offer: &Proven, is_server: bool) -> Result<Grant> {
    let space = visit(host, |state| {
        state.drop_spent_channel(host)?;
        Ok(state.handshake.may_answer(is_server).then_some(state.space as u64))
    });
    let space = space.ok().flatten().filter(|_| offer::has_resources()).ok_or(EPERM)?;
    let is_own = proof::is_own(offer.monitor)? && !namespace::always_takes_channels();
    if let Err(reason) = if is_own { Err(SAME_MONITOR) } else { terms::check_inherited(host) } {
        return visit(host, |state| state.give_up(host, reason)).map_err(|_| EPERM).and(Err(EPERM));
    }
    let file = SharedFile::create(FILE_BYTES)?;
    let (copy, (ledger, proof)) = host_call(|| {
        identity::assume_pod()?;
        Result::Ok((fs::reopen(file.descriptor(), How { flags: O_RDWR.into(), ..How::default() })?, Ledger::choose()?))
    })?;
    if proof.is_scarce() {
        return Err(EMFILE);
    }
    budget::mark_present(file.descriptor(), Side::Answerer)?;
    budget::mark_present(&copy, Side::Offerer)?;
    let claim = Claim::File(fs::stat(&copy)?.inode);
    let link = Link::find(Key::Made { monitor: offer.monitor, spaces: [offer.space, space] }, Parts::create)?;
    let membership = link.add(host, None);
    let answer = Answer { link: link.name, number: membership.number };
    let is_joined = offer::join(host, Channel::new(file, Side::Answerer, membership, host), |state| {
        state.handshake.answer(is_server) && {
            state.claim = None;
            // Without the claim the offerer does not join, and the sweep ends the channel.
            state.claim = ledger.claim(host, claim).ok();
            true
        }
    });
    let files = [proof, copy].map(Arc::new).into_iter().chain(link.files()).collect();
    is_joined.then_some(Grant { answer, files }).ok_or(EPERM)
}
