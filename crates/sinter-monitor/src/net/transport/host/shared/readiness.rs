//! What `poll`, `FIONREAD`, `TCP_INFO` and `SO_ERROR` say of a socket that may have a channel.

use core::mem::offset_of;

use linux_raw_sys::ioctl::{FIONREAD, TIOCOUTQ};
use linux_raw_sys::net::tcp_info;
use sinter_channel::ring::{Corrupt, Way};

use super::channel::Rings;
use super::{HANG_UP, HostSocket, SeqCst, State, enter, visit};
use crate::abi::{Errno, Events, Result};
use crate::net::transport::urgent::SIOCATMARK;

pub const SIOCOUTQNSD: u32 = 0x894b;
const ROOM: Events = Events::WRITABLE.union(Events::WRBAND);

/// What the rings say.
#[derive(Clone, Copy, Default)]
struct Verdict {
    /// The events on which the kernel has no say.
    decided: Events,
    ready: Events,
    /// Whether the kernel has yet to report a hang-up.
    is_up: bool,
}

impl State {
    #[inline]
    fn verdict(&mut self, host: &HostSocket, wanted: Events) -> core::result::Result<Verdict, Corrupt> {
        let mut verdict = Verdict { is_up: self.hang_up.is_empty(), ..Verdict::default() };
        verdict.ready.set(Events::ERR, self.error.is_some());
        verdict.decided.set(ROOM, wanted.intersects(ROOM) && self.is_held()?);
        let Some(channel) = &mut self.channel else { return Ok(verdict) };
        let rings = channel.rings()?;
        let page = rings.view.page();
        let look = rings.reader.look(page, self.received)?;
        if look.before == 0 && !look.is_sealed && look.is_started || look.is_recalled {
            verdict.decided |= Events::READABLE;
            verdict.ready.set(Events::READABLE, !look.is_recalled && look.unread >= self.terms.low_water.max(1));
        } else if look.unread != 0 && (look.before == 0 || self.terms.low_water > 1) {
            // The kernel does not count the ring's bytes toward its low-water mark, so that is not waited for.
            verdict.ready |= Events::READABLE;
        }
        if wanted.intersects(ROOM) && rings.writer.is_started() && rings.writer.way(page) == Way::Ring {
            let (_, resume_at) = self.terms.bounds(rings.writer.window(page).unwrap_or(0));
            verdict.decided |= ROOM;
            let room = if host.kind().is_unix() { ROOM } else { Events::WRITABLE };
            verdict.ready.set(room, rings.writer.has_drained_to(page, resume_at)?);
        }
        Ok(verdict)
    }
}

/// Joins what the rings say with what `kernel` does, if that knows.
#[inline(always)]
fn combine(host: &HostSocket, wanted: Events, kernel: impl Fn(Events, bool) -> Option<Events>) -> Option<Events> {
    let mut has_asked = false;
    loop {
        let Ok(Verdict { decided, ready, is_up }) = enter(host, |state| state.verdict(host, wanted)) else { continue };
        let events =
            kernel((wanted - decided) | Events::RDHUP, is_up && !decided.is_empty() && host.end.has_channel())?;
        if has_asked || !is_up || !events.intersects(HANG_UP) {
            return Some((ready | (events - decided)) & (wanted | Events::ALWAYS));
        }
        host.end.may_have_hung_up.store(true, SeqCst);
        has_asked = true;
    }
}

/// As [`File::readiness`](crate::file::File::readiness).
#[inline]
pub fn readiness(host: &HostSocket, wanted: Events) -> Events {
    if host.end.follows_kernel() {
        return host.kernel_readiness(wanted);
    }
    combine(host, wanted, |rest, _| Some(host.kernel_readiness(rest))).unwrap_or_default()
}

/// As [`File::reported_readiness`](crate::file::File::reported_readiness), if the kernel need not be asked.
#[inline]
pub fn cached_readiness(host: &HostSocket, wanted: Events) -> Option<Events> {
    if host.end.follows_kernel() {
        return host.cached_kernel_readiness(wanted);
    }
    combine(host, wanted, |rest, is_on_ring| match is_on_ring && HANG_UP.contains(rest) {
        // A hang-up would have been reported, and seen by now.
        true => Some(Events::empty()),
        false => host.cached_kernel_readiness(rest),
    })
}

/// The answer to `FIONREAD` or one of its kin.
pub fn count(host: &HostSocket, request: u32) -> Result<usize> {
    let in_kernel = host.kernel_count(request)?;
    let add_rings = |state: &mut State| {
        let Some(channel) = &mut state.channel else { return Ok(if state.is_broken { 0 } else { in_kernel }) };
        let rings = channel.rings()?;
        let page = rings.view.page();
        let (look, unread) = (rings.reader.look(page, state.received)?, rings.writer.unread(page)?);
        Ok(match request {
            FIONREAD if (in_kernel as u64) < look.before => in_kernel,
            FIONREAD if host.kind().is_tcp() && !look.is_sealed => {
                in_kernel + look.unread.min(state.terms.receive_bytes)
            }
            FIONREAD => in_kernel + look.unread,
            SIOCATMARK if look.unread != 0 => 0,
            // What fits the peer's receive buffer counts as acknowledged, and in a sealed ring all does.
            TIOCOUTQ | SIOCOUTQNSD if rings.writer.way(page) == Way::Ring => {
                in_kernel
                    + unread.saturating_sub(rings.writer.window(page).filter(|_| host.kind().is_tcp()).unwrap_or(0))
            }
            _ => in_kernel,
        })
    };
    Ok(if host.end.has_channel() { visit(host, add_rings).unwrap_or(0) } else { in_kernel })
}

/// Takes a reset that the kernel does not know of, for `SO_ERROR`.
pub fn take_error(host: &HostSocket) -> Option<Errno> {
    host.end.has_channel().then_some(())?;
    host.end.may_have_hung_up.store(true, SeqCst);
    let _ = visit(host, |_| Ok(()));
    host.end.state.lock().error.take()
}

/// What the rings have carried in one direction.
#[derive(Clone, Copy, Default)]
pub(super) struct Carried {
    bytes: u64,
    last_at: u64,
}

impl Carried {
    #[inline]
    pub fn add(&mut self, bytes: usize, last_at: u64) {
        *self = Self { bytes: self.bytes + bytes as u64, last_at };
    }
}

/// Adds what the rings have carried to as much of the kernel's `tcp_info` as there is.
pub fn complete_info(host: &HostSocket, info: &mut [u8]) {
    let mut state = host.end.state.lock();
    let (sent, mut received) = (state.ring_sent, state.ring_received);
    let from_kernel = state.received;
    if let Some(Ok(Rings { view, reader, .. })) = state.channel.as_mut().map(|channel| channel.rings())
        && let Ok(look) = reader.look(view.page(), from_kernel)
    {
        received.add(look.unread, reader.written_at(view.page()));
    }
    drop(state);
    let counts = [
        (offset_of!(tcp_info, tcpi_bytes_sent), sent),
        (offset_of!(tcp_info, tcpi_bytes_acked), sent),
        (offset_of!(tcp_info, tcpi_bytes_received), received),
    ];
    for (offset, carried) in counts {
        if let Some(field) = info.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
            *field = u64::from_ne_bytes(*field).wrapping_add(carried.bytes).to_ne_bytes();
        }
    }
    let idle_times = [
        (offset_of!(tcp_info, tcpi_last_data_sent), sent),
        (offset_of!(tcp_info, tcpi_last_ack_recv), sent),
        (offset_of!(tcp_info, tcpi_last_data_recv), received),
    ];
    for (offset, carried) in idle_times.into_iter().filter(|(_, carried)| carried.bytes != 0) {
        if let Some(field) = info.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
            let idle_ms = crate::sched::now().saturating_sub(carried.last_at) / 1_000_000;
            *field = (idle_ms.min(u32::from_ne_bytes(*field).into()) as u32).to_ne_bytes();
        }
    }
}
