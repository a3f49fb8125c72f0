//! Sending: into the ring if it takes bytes, and otherwise through the kernel, counted.

use alloc::sync::Arc;
use core::ops::ControlFlow::{self, Break, Continue};

use linux_raw_sys::net::{MSG_OOB, SOL_TCP, TCP_NODELAY};
use sinter_channel::handshake::{Due, Phase};
use sinter_channel::ring::{Corrupt, Way};
use sinter_machine::sys::event::poll_now;
use sinter_machine::sys::socket;

use super::budget::{Pages, Refusal};
use super::channel::snapshot;
use super::{HANG_UP, HostSocket, PEER_LEFT, SeqCst, State, budget, enter, hold, leave, offer, patience, visit};
use crate::abi::errno::{EAGAIN, EOWNERDEAD};
use crate::abi::{Events, Result, Source};
use crate::net::{Call, Outgoing, namespace};
use crate::observe::capture::TAP;
use crate::sched;

/// The reader can start on so many bytes while the next are copied.
const PIECE_BYTES: usize = 128 << 10;
/// `sendfile` is often asked for far more than its file has.
const MOST_EXPECTED_BYTES: usize = 1 << 20;

/// What a call has for the ring.
enum Load<'a, 'b> {
    Bytes(&'a mut Source<'b>),
    /// A file, which has to be read first.
    File,
    /// What only the kernel can carry.
    Special,
}

enum Step {
    Done(Result<usize>),
    /// The kernel is to send, and at most so many bytes. The call is counted among the kernel's.
    Kernel(Option<usize>),
    Offer(Due),
    /// The ring's pages are just being freed.
    Await(Arc<Pages>),
}

/// Sends on a host socket. `kernel` does so without a ring.
#[inline]
pub fn send(
    host: &HostSocket,
    call: &mut Call,
    source: &mut Source,
    extra: Option<&Outgoing>,
    kernel: impl FnOnce(&mut Call, &mut Source) -> Result<usize>,
) -> Result<usize> {
    if !host.end.is_candidate() {
        return kernel(call, source);
    }
    if call.has(MSG_OOB) {
        leave::prepare_urgent(host, call.caller);
    }
    let is_addressed = |extra: &Outgoing| host.kind().is_unix() && extra.to.is_some_and(|to| !to.as_bytes().is_empty());
    let is_special = extra.is_some_and(|extra| !extra.control.is_empty() || is_addressed(extra));
    let wanted = source.remaining();
    let sent = match route(host, call, wanted, if is_special { Load::Special } else { Load::Bytes(source) }) {
        Break(outcome) => return outcome,
        Continue(Some(limit)) if limit < wanted => with_first(source, limit, |first| kernel(call, first)),
        Continue(_) => kernel(call, source),
    };
    finish(host, sent);
    sent
}

/// Lends `take` the first `limit` bytes of a source.
#[cold]
fn with_first(source: &mut Source, limit: usize, take: impl FnOnce(&mut Source) -> Result<usize>) -> Result<usize> {
    let mut copy;
    let mut first = match source {
        Source::Guest(spans) => {
            copy = spans.to_vec();
            Source::Guest(&mut copy)
        }
        Source::Monitor(bytes) => Source::Monitor(bytes),
    };
    first.truncate(limit);
    take(&mut first).inspect(|&count| source.skip(count))
}

/// Like [`send`], for the host's `sendfile`. `None` if the bytes have to be read and sent.
pub fn send_file(
    host: &HostSocket,
    call: &mut Call,
    length: usize,
    kernel: impl FnOnce(&mut Call, usize) -> Option<Result<usize>>,
) -> Option<Result<usize>> {
    if !host.end.is_candidate() {
        return kernel(call, length);
    }
    match route(host, call, length, Load::File) {
        Break(outcome) => outcome.is_err().then_some(outcome),
        Continue(limit) => {
            let sent = kernel(call, length.min(limit.unwrap_or(length)));
            finish(host, sent.unwrap_or(Ok(0)));
            sent
        }
    }
}

/// Sends into the ring, waiting for room if the call may. Or else the kernel is to send, up to a limit if there is
/// one, and then [`finish`] is due.
#[inline]
fn route(
    host: &HostSocket,
    call: &mut Call,
    wanted: usize,
    mut load: Load,
) -> ControlFlow<Result<usize>, Option<usize>> {
    budget::review();
    // A Unix socket fails at the first write after its peer's death, of which the reactor may not have heard yet.
    if host.kind().is_unix() && host.end.has_channel() && poll_now(host.descriptor(), HANG_UP.bits()) != 0 {
        host.end.may_have_hung_up.store(true, SeqCst);
    }
    let mut uncounted = Some(wanted.min(MOST_EXPECTED_BYTES));
    loop {
        let attempt = || match enter(host, |state| state.send(host, uncounted.take(), &mut load)) {
            Ok(Step::Done(Err(errno))) => Err(errno),
            Ok(step) => Ok(Some(step)),
            Err(Corrupt) => Ok(None),
        };
        match call.wait(host.queue(), Events::OUT, attempt) {
            Ok(Some(Step::Done(outcome))) => {
                let count = outcome.unwrap_or(0);
                host.flow(call.caller).inspect(|flow| flow.sent_on_channel(count));
                return Break(outcome);
            }
            Ok(Some(Step::Kernel(limit))) => return Continue(limit),
            Ok(Some(Step::Await(pages))) => await_pages(host, call, &pages),
            Ok(Some(Step::Offer(due))) => offer::make(host, call.caller, due, true),
            Ok(None) => {}
            Err(errno) => return Break(Err(errno)),
        }
    }
}

/// Freeing takes less than a millisecond, unless the peer holds it up. The ring is given up then.
#[cold]
fn await_pages(host: &HostSocket, call: &Call, pages: &Pages) {
    let start = sched::now();
    if !patience::wait(call.caller, || !pages.is_being_freed()) {
        let _ = visit(host, |state| state.give_up(host, "the peer has kept its ring from being freed"));
    }
    patience::wasted_since(start);
}

#[inline]
fn finish(host: &HostSocket, sent: Result<usize>) {
    if sent == Err(EOWNERDEAD) {
        super::lose_count(host, false);
    }
    let (count, mut state) = (sent.unwrap_or(0), host.end.state.lock());
    (state.sent, state.kernel_sends) = (state.sent + count as u64, state.kernel_sends - 1);
}

impl State {
    /// One attempt. `expected` is how many bytes the call has, the first time.
    #[inline]
    fn send(
        &mut self,
        host: &HostSocket,
        expected: Option<usize>,
        load: &mut Load,
    ) -> core::result::Result<Step, Corrupt> {
        if let Some(bytes) = expected.filter(|_| self.handshake.phase() == Phase::Idle) {
            let forced = || namespace::always_takes_channels().then_some(Due::Bytes);
            if let Some(due) = self.handshake.count(self.sent + bytes as u64).or_else(forced) {
                return Ok(Step::Offer(due));
            }
        }
        while let Some(channel) = &mut self.channel {
            let rings = channel.rings()?;
            let was_started = rings.writer.is_started();
            match (rings.writer.way(rings.view.page()), &mut *load) {
                (Way::Sealed, _) => self.end(host, PEER_LEFT)?,
                (Way::Ring, Load::Special) if was_started => {
                    self.end(host, "it has carried descriptors or other control messages")?;
                }
                (Way::Ring, Load::File) if self.kernel_sends == 0 => return Ok(Step::Done(Ok(0))),
                (Way::Ring, Load::Bytes(source)) if self.kernel_sends == 0 => match self.write(host, source)? {
                    Some(step) if !was_started && host.kind().is_tcp() => {
                        self.end_hold(host);
                        if self.sent != 0 {
                            push(host);
                        }
                        return Ok(step);
                    }
                    Some(step) => return Ok(step),
                    None if self.channel.as_ref().is_some_and(|channel| channel.has_started()) => {
                        self.end(host, PEER_LEFT)?
                    }
                    None => break,
                },
                _ => break,
            }
        }
        // A Unix socket keeps its reset for a read.
        if let Some(errno) = self.error.take_if(|_| host.kind().is_tcp()) {
            return Ok(Step::Done(Err(errno)));
        }
        if self.is_held()? {
            return Ok(Step::Done(Err(EAGAIN)));
        }
        self.kernel_sends += 1;
        // Callers of `sendfile` expect short counts, so it takes no more than makes the socket full.
        let most = if matches!(load, Load::File) { hold::SEND_BYTES / 2 } else { hold::SEND_BYTES };
        Ok(Step::Kernel(self.hold.is_some().then_some(most)))
    }

    /// Writes as much as there is room for. `None` if the ring has turned out to take nothing.
    #[inline]
    fn write(&mut self, host: &HostSocket, source: &mut Source) -> core::result::Result<Option<Step>, Corrupt> {
        let Some(channel) = &mut self.channel else { return Ok(None) };
        let rings = channel.rings()?;
        let (page, mut done) = (rings.view.page(), 0);
        let (most, resume_at) = self.terms.bounds(rings.writer.window(page).unwrap_or(0));
        let now = sinter_machine::clock::rough();
        while source.remaining() != 0 {
            let part = rings.writer.reserve(page, source.remaining().min(PIECE_BYTES), most)?;
            if part.is_empty() {
                if rings.writer.has_drained_to(page, resume_at)? {
                    // The reader has made room meanwhile, and will not say so.
                    host.queue().wake(Events::WRITABLE);
                }
                return Ok(Some(Step::Done(if done == 0 { Err(EAGAIN) } else { Ok(done) })));
            }
            let partial = (done != 0).then_some(Step::Done(Ok(done)));
            match rings.pages.cover(part.end) {
                Ok(()) => {}
                Err(Refusal::BeingFreed) => return Ok(partial.or_else(|| Some(Step::Await(rings.pages.clone())))),
                Err(Refusal::OverBudget) => return self.give_up(host, "the pod is short of memory").map(|()| partial),
            }
            if let Err(errno) = rings.copy_in(part.clone(), source) {
                return Ok(partial.or(Some(Step::Done(Err(errno)))));
            }
            let captured = TAP.is_on().then(|| snapshot(&rings.view, part.clone()));
            rings.writer.stamp(page, now);
            if !rings.writer.publish(page, part.len(), self.sent)? {
                return Ok(partial);
            }
            captured.zip(host.existing_flow()).inspect(|(bytes, flow)| flow.capture_channel(bytes, true));
            source.skip(part.len());
            self.ring_sent.add(part.len(), now);
            (done, rings.untold.is_readable) = (done + part.len(), true);
        }
        Ok(Some(Step::Done(Ok(done))))
    }
}

/// Has the kernel send what it holds back for `MSG_MORE`, a cork or Nagle's algorithm, since no more is coming.
#[cold]
fn push(host: &HostSocket) {
    if let Ok(before) = socket::get_int(host.descriptor(), SOL_TCP, TCP_NODELAY) {
        // Without this the bytes are only late.
        let _ = [1, before].map(|value| socket::set_int(host.descriptor(), SOL_TCP, TCP_NODELAY, value));
    }
}
