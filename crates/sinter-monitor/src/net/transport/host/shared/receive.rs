//! Receiving: the kernel's bytes from before the ring, the ring's, and the kernel's from after it, in one read.

use alloc::vec::Vec;

use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC};
use sinter_channel::handshake::{Due, Phase};
use sinter_channel::ring::{Corrupt, Look};
use sinter_machine::sys::event::poll_now;

use super::channel::snapshot;
use super::{HANG_UP, HostSocket, SeqCst, State, enter, offer, visit};
use crate::abi::errno::{EAGAIN, ECONNRESET, EOWNERDEAD, EPIPE};
use crate::abi::{Events, Result, Sink, Span};
use crate::identity::Caller;
use crate::net::Incoming;
use crate::net::transport::urgent::SIOCATMARK;
use crate::observe::capture::TAP;
use crate::sched;

/// The writer can have so much room back while the next bytes are copied.
const PIECE_BYTES: usize = 128 << 10;

/// One read.
struct Read<'a, 'b> {
    flags: u32,
    sink: &'a mut Sink<'b>,
    extra: Option<&'a mut Incoming>,
    /// How many bytes a peek has passed before the ring, and whether it has passed the ring too.
    peeked: (u64, bool),
}

enum Step {
    /// What the ring gave, and whether the kernel's bytes follow at once.
    Ring(Result<usize>, bool),
    /// The kernel is to be read, for at most so many bytes. The call is counted among the kernel's.
    Kernel(Option<usize>),
    /// Another thread is taking the bytes before the ring.
    Busy,
    Empty,
}

/// One attempt to receive on a host socket.
#[inline]
pub fn receive(
    host: &HostSocket,
    caller: &Caller,
    flags: u32,
    sink: &mut Sink,
    extra: Option<&mut Incoming>,
) -> Result<usize> {
    if !host.end.is_candidate() {
        return host.try_receive(caller, flags, sink, extra);
    }
    let (mut read, mut done) = (Read { flags, sink, extra, peeked: (0, false) }, 0);
    loop {
        let (outcome, goes_on) = match enter(host, |state| state.begin_read(host, &mut read)) {
            Ok(Step::Ring(outcome, goes_on)) => {
                let count = outcome.ok().filter(|_| flags & MSG_PEEK == 0).unwrap_or(0);
                host.flow(caller).inspect(|flow| flow.received_on_channel(count));
                (outcome, goes_on)
            }
            Ok(Step::Kernel(limit)) => read_kernel(host, caller, &mut read, limit, done == 0),
            Ok(Step::Empty) if done != 0 || flags & MSG_DONTWAIT == 0 || !has_hung_up(host) => (Err(EAGAIN), false),
            _ if done != 0 => return Ok(done),
            Ok(Step::Busy | Step::Empty) | Err(Corrupt) => {
                sched::yield_now(&caller.thread);
                continue;
            }
        };
        match outcome {
            Ok(count) if goes_on && read.sink.remaining() != 0 => done += count,
            Ok(count) => return Ok(done + count),
            Err(errno) => return if done == 0 { Err(errno) } else { Ok(done) },
        }
    }
}

/// Asks the kernel, since a peer that has died tells nobody else. True only if that is news.
fn has_hung_up(host: &HostSocket) -> bool {
    poll_now(host.descriptor(), HANG_UP.bits()) != 0 && {
        host.end.may_have_hung_up.store(true, SeqCst);
        host.end.state.lock().hang_up.is_empty()
    }
}

/// Also says whether the ring's bytes follow at once.
fn read_kernel(
    host: &HostSocket,
    caller: &Caller,
    read: &mut Read,
    limit: Option<usize>,
    is_first: bool,
) -> (Result<usize>, bool) {
    let (flags, extra) = (read.flags, read.extra.as_deref_mut());
    // A read that has bytes already must leave an error for the next, and stop at the urgent mark.
    let may_read = is_first || host.kernel_count(FIONREAD).unwrap_or(0) != 0 && host.kernel_count(SIOCATMARK) != Ok(1);
    let mut outcome = match limit {
        _ if !may_read => Err(EAGAIN),
        None => host.try_receive(caller, flags, read.sink, extra),
        Some(limit) => with_room(read.sink, limit, |sink| host.try_receive(caller, flags, sink, extra)),
    };
    let count = outcome.unwrap_or(0);
    if outcome == Err(EOWNERDEAD) {
        super::lose_count(host, true);
    } else if outcome == Ok(0) {
        host.end.may_have_hung_up.store(true, SeqCst);
    }
    let taken = if flags & MSG_PEEK == 0 { count } else { 0 };
    // This is apart from the visit, which a corrupt ring ends early.
    let mut state = host.end.state.lock();
    (state.received, state.kernel_reads) = (state.received + taken as u64, state.kernel_reads - 1);
    state.is_reset |= matches!(outcome, Err(ECONNRESET | EPIPE));
    let due = state.count_read(taken);
    drop(state);
    if host.end.has_channel() {
        let is_end = outcome == Ok(0) && read.sink.remaining() != 0;
        let error = visit(host, |state| state.finish_read().map(|()| state.error.take_if(|_| is_end)));
        outcome = error.ok().flatten().map_or(outcome, Err);
        if limit == Some(taken) {
            // Another reader may have found nothing in the kernel meanwhile.
            host.queue().wake(Events::READABLE);
        }
    }
    due.inspect(|&due| offer::make(host, caller, due, false));
    read.peeked.0 += (count - taken) as u64;
    (
        outcome,
        limit == Some(count) && read.extra.as_ref().is_none_or(|extra| extra.control.is_empty() && extra.flags == 0),
    )
}

/// Lends `fill` the first `limit` bytes of a sink.
fn with_room(sink: &mut Sink, limit: usize, fill: impl FnOnce(&mut Sink) -> Result<usize>) -> Result<usize> {
    let count = match sink {
        Sink::Guest(spans) => {
            let cut = |left: &mut usize, span: &Span| {
                let length = span.length.min(*left);
                *left -= length;
                Some(Span { length, ..*span })
            };
            fill(&mut Sink::Guest(&mut spans.iter().scan(limit, cut).collect::<Vec<_>>()))
        }
        Sink::Monitor(room) => {
            let length = limit.min(room.len());
            fill(&mut Sink::Monitor(&mut room[..length]))
        }
    }?;
    sink.skip(count);
    Ok(count)
}

impl State {
    #[inline]
    fn count_read(&mut self, bytes: usize) -> Option<Due> {
        // Bytes count half, so that the writer's offer comes first, and the two do not cross.
        (bytes != 0 && self.handshake.phase() == Phase::Idle).then(|| self.handshake.count(self.received / 2))?
    }

    fn finish_read(&mut self) -> core::result::Result<(), Corrupt> {
        if let Some(channel) = self.channel.as_mut().filter(|_| self.kernel_reads == 0) {
            let rings = channel.rings()?;
            rings.untold.is_writable |= rings.reader.allow_start(rings.view.page());
        }
        Ok(())
    }

    #[inline]
    fn begin_read(&mut self, host: &HostSocket, read: &mut Read) -> core::result::Result<Step, Corrupt> {
        if self.is_broken {
            return Ok(Step::Ring(self.error.take().map_or(Ok(0), Err), false));
        }
        let mut limit = None;
        if let Some(channel) = self.channel.as_mut().filter(|_| !read.peeked.1) {
            let (rings, received) = (channel.rings()?, self.received + read.peeked.0);
            let mut look = rings.reader.look(rings.view.page(), received)?;
            if !look.is_started {
                rings.reader.forbid_start(rings.view.page());
                look = rings.reader.look(rings.view.page(), received)?;
            }
            match look {
                _ if look.is_kernels() && read.peeked.0 == 0 => {}
                Look { is_recalled: true, .. } | Look { before: 0, unread: 0, .. } => return Ok(Step::Empty),
                Look { before: 0, .. } => return self.read_ring(host, read, look),
                _ if self.kernel_reads != 0 => return Ok(Step::Busy),
                Look { before, .. } => limit = Some(before as usize),
            }
        }
        self.kernel_reads += 1;
        Ok(Step::Kernel(limit))
    }

    #[inline]
    fn read_ring(&mut self, host: &HostSocket, read: &mut Read, look: Look) -> core::result::Result<Step, Corrupt> {
        let Some(channel) = &mut self.channel else { return Ok(Step::Empty) };
        if let Some((extra, sender)) = read.extra.as_deref_mut().zip(channel.sender.as_ref()) {
            extra.from = *sender;
        }
        let (is_peek, discards) = (read.flags & MSG_PEEK != 0, read.flags & MSG_TRUNC != 0 && host.kind().is_tcp());
        let rings = channel.rings()?;
        let (page, wanted, mut done) = (rings.view.page(), read.sink.remaining().min(look.unread), 0);
        while done < wanted {
            let part = rings.reader.piece(page, if is_peek { done } else { 0 }, (wanted - done).min(PIECE_BYTES));
            if !discards && let Err(errno) = rings.copy_out(part.clone(), read.sink) {
                return Ok(Step::Ring(if done == 0 { Err(errno) } else { Ok(done) }, false));
            }
            read.sink.skip(part.len());
            done += part.len();
            if !is_peek {
                let flow = host.existing_flow().filter(|_| TAP.is_on());
                flow.inspect(|flow| flow.capture_channel(&snapshot(&rings.view, part.clone()), false));
                let freed = rings.reader.consume(page, part.len());
                self.ring_received.add(part.len(), rings.reader.written_at(page));
                rings.untold.is_writable |= freed.has_room;
                rings.untold.needs_monitor |= freed.is_empty;
            }
        }
        if !is_peek && done < look.unread && look.unread > self.terms.receive_bytes && host.kind().is_tcp() {
            // `FIONREAD` has counted only what fits the receive buffer, so more has come as far as the guest can tell.
            host.queue().wake(Events::READABLE);
        }
        // The kernel would show a second peek the bytes from before the ring again.
        read.peeked.1 = is_peek;
        Ok(Step::Ring(Ok(done), look.is_sealed && done == look.unread && read.peeked.0 == 0))
    }
}
