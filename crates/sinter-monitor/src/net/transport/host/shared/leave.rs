//! Going back to the kernel.
//!
//! Both rings are sealed, and what they hold is still read before whatever the kernel carries later. A socket that leaves
//! the monitor cannot take a ring along, so its unread bytes are recalled: the peer sends them again, through the kernel.

use linux_raw_sys::net::{SHUT_RDWR, SHUT_WR, SO_ERROR, SO_LINGER, SOL_SOCKET};
use sinter_channel::handshake::Phase;
use sinter_channel::ring::{Corrupt, Farewell, Way};
use sinter_machine::sys::event::poll_now;
use sinter_machine::sys::socket::{self, Bytes};
use zerocopy::IntoBytes;

use super::channel::{Rings, snapshot};
use super::{HANG_UP, HostSocket, PEER_LEFT, Reason, Relaxed, SeqCst, State, enter, visit};
use crate::abi::Events;
use crate::abi::errno::{ECONNRESET, EOWNERDEAD};
use crate::identity::Caller;
use crate::sched;
use crate::wait::Until;

/// How long the peer's monitor has to answer a recall.
const RECALL_NS: u64 = 1_000_000_000;
const RESENT_PIECE_BYTES: usize = 64 << 10;

impl State {
    /// Seals both rings, so that all further bytes go through the kernel.
    pub(super) fn end(&mut self, host: &HostSocket, reason: Reason) -> Result<(), Corrupt> {
        let Some(channel) = self.channel.as_mut().filter(|channel| !channel.is_ended) else { return Ok(()) };
        let Rings { view, writer, reader, untold, .. } = channel.rings()?;
        reader.bid(view.page(), Farewell::Orderly);
        reader.seal(view.page());
        let mut is_in_doubt = false;
        writer.settle(view.page(), |part| {
            let bytes = snapshot(&view, part.start..part.end.min(part.start + RESENT_PIECE_BYTES));
            let sent = if bytes.is_empty() { Ok(0) } else { host.send_in_kernel(Bytes::Monitor(&bytes)) };
            // The space was killed in the call, which may have sent any part of the bytes.
            is_in_doubt = sent == Err(EOWNERDEAD);
            (!is_in_doubt).then(|| sent.unwrap_or(0))
        });
        if is_in_doubt {
            return Err(Corrupt);
        }
        (untold.is_readable, untold.is_writable) = (true, true);
        channel.is_ended = true;
        self.explain(host, Some(reason));
        self.end_hold(host);
        // Those who waited for a ring must wait for the kernel now.
        host.queue().wake(Events::READABLE | Events::WRITABLE);
        Ok(())
    }

    /// Ends its channel, and takes no other.
    pub(super) fn give_up(&mut self, host: &HostSocket, reason: Reason) -> Result<(), Corrupt> {
        if self.channel.is_none() && self.handshake.phase() != Phase::Closed {
            self.explain(host, Some(reason));
        }
        self.handshake.close();
        self.listing = None;
        self.drop_offer(host);
        self.end(host, reason).map(|()| self.stop_counting(host))
    }

    fn stop_counting(&self, host: &HostSocket) {
        if self.channel.is_none() && self.error.is_none() && !self.is_broken {
            host.end.has_channel.store(false, SeqCst);
            host.end.is_candidate.fetch_and(self.handshake.phase() != Phase::Closed, Relaxed);
        }
    }

    /// Lets go of a channel that is sealed and empty. One that has never had a byte can be followed by another.
    pub(super) fn drop_spent_channel(&mut self, host: &HostSocket) -> Result<(), Corrupt> {
        let Some(channel) = &mut self.channel else { return Ok(()) };
        let rings = channel.rings()?;
        let look = rings.reader.look(rings.view.page(), self.received)?;
        if !look.is_sealed {
            return Ok(());
        }
        let is_used = look.is_started || rings.writer.is_started();
        let is_spent = look.is_kernels() && rings.writer.unread(rings.view.page())? == 0;
        self.end(host, PEER_LEFT)?;
        if is_spent {
            (self.channel, self.claim) = (None, None);
            if is_used {
                self.handshake.close()
            } else {
                self.handshake.discard()
            }
            self.stop_counting(host);
        }
        Ok(())
    }

    /// Ends the channel if the kernel says that the peer has stopped. If the peer has left bytes unread, Linux would
    /// report a reset, but the kernel has not seen those bytes.
    #[inline]
    pub(super) fn notice_hang_up(&mut self, host: &HostSocket) -> Result<(), Corrupt> {
        if host.end.may_have_hung_up.load(SeqCst) { self.confirm_hang_up(host) } else { Ok(()) }
    }

    #[cold]
    fn confirm_hang_up(&mut self, host: &HostSocket) -> Result<(), Corrupt> {
        host.end.may_have_hung_up.store(false, SeqCst);
        self.hang_up |= Events::from_bits_truncate(poll_now(host.descriptor(), HANG_UP.bits()));
        if self.hang_up.is_empty() {
            return Ok(());
        }
        self.give_up(host, "the peer has stopped sending")?;
        let has_stopped = self.hang_up.contains(Events::RDHUP) && !self.is_read_shut;
        let Some(channel) = &mut self.channel else { return Ok(()) };
        let Rings { view, writer, reader, .. } = channel.rings()?;
        // A peer that has died in the middle of a recall has sent an unknown part of the ring again.
        if has_stopped && !reader.withdraw(view.page()) && reader.look(view.page(), self.received)?.is_recalled {
            return Err(Corrupt);
        }
        let is_reset = match writer.farewell(view.page()) {
            Farewell::None => has_stopped && writer.unread(view.page())? != 0,
            farewell => farewell == Farewell::Reset,
        };
        if is_reset {
            self.reset(host);
        }
        Ok(())
    }

    fn reset(&mut self, host: &HostSocket) {
        if !core::mem::replace(&mut self.is_reset, true) {
            self.error = Some(ECONNRESET);
        }
        // The kernel's own error is taken, so that there is only one. Both calls fail only if there is nothing to do.
        let _ = socket::get_int(host.descriptor(), SOL_SOCKET, SO_ERROR);
        let _ = socket::shutdown(host.descriptor(), SHUT_RDWR);
    }

    /// Resets a connection whose ring cannot be believed.
    #[cold]
    pub(super) fn break_off(&mut self, host: &HostSocket) {
        (self.channel, self.is_broken) = (None, true);
        self.handshake.close();
        self.drop_offer(host);
        self.explain(host, Some("its ring was corrupt, or could not be mapped"));
        self.reset(host);
        reset_at_close(host);
    }
}

fn reset_at_close(host: &HostSocket) {
    // This option takes any value.
    let _ = socket::set_option(host.descriptor(), SOL_SOCKET, SO_LINGER, [1, 0].as_bytes());
}

/// Comes before the host's `shutdown`.
pub fn shut_down(host: &HostSocket, how: u32) {
    if host.end.is_candidate() {
        let _ = visit(host, |state| {
            state.is_read_shut |= how != SHUT_WR;
            state.give_up(host, "it has been shut down")
        });
    }
}

/// Comes before urgent data is sent. The reader skips an urgent byte, so the two ends' counts differ from then on. And
/// the kernel treats that byte by how much is unread before it, so it is first given what the ring has.
pub(super) fn prepare_urgent(host: &HostSocket, caller: &Caller) {
    let is_in_ring = |asks: bool| {
        enter(host, |state| {
            let Some(channel) = &mut state.channel else { return Ok(false) };
            let Rings { view, writer, untold, .. } = channel.rings()?;
            let has_unread = writer.way(view.page()) == Way::Ring && writer.unread(view.page())? != 0;
            if has_unread && asks {
                writer.ask_for_recall(view.page());
                untold.needs_monitor = true;
            }
            Ok(has_unread)
        }) == Ok(true)
    };
    if is_in_ring(true) {
        // If the wait is ended first, the ring's bytes are still read before the kernel's.
        let until = Until::Deadline(sched::now() + RECALL_NS);
        let _ = host.queue().wait(&caller.thread, Events::OUT, until, || (!is_in_ring(false)).then_some(()));
    }
    let _ = visit(host, |state| state.give_up(host, "it has carried urgent data"));
}

/// Comes before the host socket is closed.
pub fn close(host: &HostSocket) {
    if !host.end.has_channel() {
        return host.end.state.lock().drop_offer(host);
    }
    let _ = visit(host, |state| {
        state.give_up(host, "it has been closed")?;
        let Some(channel) = &mut state.channel else { return Ok(()) };
        let Rings { view, reader, .. } = channel.rings()?;
        if reader.look(view.page(), state.received)?.unread != 0 {
            if host.kind().is_tcp() { reset_at_close(host) } else { reader.bid(view.page(), Farewell::Reset) }
        }
        Ok(())
    });
}

/// Comes before the host socket ends its connection, and with that all that is unread.
pub fn disconnect(host: &HostSocket) {
    if host.end.is_candidate() {
        let _ = visit(host, |state| state.give_up(host, "the socket has had another connection"));
        let mut state = host.end.state.lock();
        (state.channel, state.error, state.is_broken) = (None, None, false);
        state.stop_counting(host);
    }
}

/// Makes the kernel's socket the whole connection, so that another process can have it. It waits for the peer's monitor
/// if the ring has unread bytes. With false some are left there, and can be read only through this monitor.
pub fn release(host: &HostSocket) -> bool {
    !host.end.is_candidate() || recall(host, "another process may hold the socket")
}

/// Gives up the channel, and says whether the kernel has all that is left to read.
pub(super) fn recall(host: &HostSocket, reason: Reason) -> bool {
    let has_channel = enter(host, |state| {
        if let Some(channel) = &mut state.channel {
            let rings = channel.rings()?;
            rings.untold.needs_monitor |= rings.reader.recall(rings.view.page());
        }
        state.give_up(host, reason).map(|()| state.channel.is_some() || state.is_broken)
    });
    if has_channel != Ok(true) {
        return has_channel.is_ok();
    }
    // Whether the ring is empty, unless that is not known yet.
    let outcome = |withdraws: bool| {
        let look = visit(host, |state| {
            let Some(channel) = &mut state.channel else { return Ok(Some(!state.is_broken)) };
            let Rings { view, reader, .. } = channel.rings()?;
            let mut look = reader.look(view.page(), state.received)?;
            if withdraws || look.unread == 0 {
                reader.withdraw(view.page());
                look = reader.look(view.page(), state.received)?;
            }
            if look.unread == 0 {
                state.channel = None;
                state.stop_counting(host);
            }
            Ok((look.unread == 0 || !look.is_recalled).then_some(look.unread == 0))
        });
        look.unwrap_or(Some(false))
    };
    let until = Until::Deadline(sched::now() + RECALL_NS);
    let wait = || sched::with_current(|thread| host.queue().wait(thread?, Events::IN, until, || outcome(false)).ok());
    let is_empty = outcome(false).or_else(wait).or_else(|| outcome(true));
    // Readers have been kept waiting meanwhile.
    host.queue().wake(Events::READABLE);
    is_empty == Some(true)
}
