//! A TCP socket's send buffer is small from its offer until its ring starts. Otherwise the kernel would take megabytes
//! before the answer came.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::Ordering::SeqCst;

use sinter_channel::ring::Corrupt;

use super::patience::{self, PATIENCE_NS};
use super::{HostSocket, State, chores};
use crate::abi::Events;
use crate::sched::{self, Expire, Timer};

/// The most that one send gives the kernel meanwhile. After half of that, the socket is full.
pub(super) const SEND_BYTES: usize = 64 << 10;

pub(super) struct Hold {
    this: Weak<Self>,
    host: Weak<HostSocket>,
    timer: Timer,
    since: u64,
    /// How many bytes the kernel may have taken.
    full_at: u64,
}

impl Expire for Hold {
    fn expire(&self, _now: u64) {
        let (this, host) = (self.this.clone(), self.host.clone());
        chores::add(move || {
            let Some(host) = host.upgrade() else { return };
            let mut state = host.end.state.lock();
            if state.hold.as_ref().is_some_and(|hold| Arc::as_ptr(hold) == this.as_ptr()) {
                state.end_hold(&host);
            }
        });
    }
}

impl State {
    pub(super) fn begin_hold(&mut self, host: &HostSocket) {
        if !host.kind().is_tcp() || !patience::is_left() {
            return;
        }
        let (since, full_at) = (sched::now(), self.sent + SEND_BYTES as u64 / 2);
        let hold = Arc::new_cyclic(|this: &Weak<Hold>| Hold {
            this: this.clone(),
            host: host.weak(),
            timer: Timer::new(this.clone()),
            since,
            full_at,
        });
        hold.timer.set(since + PATIENCE_NS);
        self.hold = Some(hold);
        host.end.is_held.store(true, SeqCst);
    }

    /// Whether a hold keeps the socket from taking more. The reader then says when the ring can start.
    #[inline]
    pub(super) fn is_held(&mut self) -> Result<bool, Corrupt> {
        if self.hold.as_ref().is_none_or(|hold| self.sent < hold.full_at) {
            return Ok(false);
        }
        let Some(channel) = &mut self.channel else { return Ok(true) };
        channel.rings().map(|rings| rings.writer.awaits_reader(rings.view.page()))
    }

    pub(super) fn end_hold(&mut self, host: &HostSocket) {
        let Some(hold) = self.hold.take() else { return };
        hold.timer.cancel();
        if !self.channel.as_ref().is_some_and(|channel| channel.has_started()) {
            patience::wasted_since(hold.since);
        }
        host.end.is_held.store(false, SeqCst);
        host.queue().wake(Events::WRITABLE);
    }
}
