//! A connection's timers. The limits are Linux's defaults.

use super::{Connection, Shared, State};
use crate::{Error, MILLISECOND, Micros, NEVER, SECOND};

const SYN_RETRIES: u8 = 6;
const SYN_ACK_RETRIES: u8 = 5;
const DATA_RETRIES: u8 = 15;
const ORPHAN_RETRIES: u8 = 8;
/// The silence after which memory that is held for a busier time goes back.
const TIDY_TIME: Micros = SECOND;

impl Connection {
    /// When [`on_timer`](Self::on_timer) next has something to do.
    pub fn deadline(&self) -> Micros {
        if self.state == State::Closed {
            return NEVER;
        }
        let recovery = &self.sender.recovery;
        let sending = recovery.timeout_at.min(recovery.probe_at).min(recovery.reorder_at).min(self.sender.cork_at);
        let waiting = self.window_probe_at.min(self.keep_alive_at()).min(self.user_timeout_at()).min(self.expires_at);
        sending.min(self.sender.pacer.resume_at).min(waiting).min(self.receiver.ack_at).min(self.tidy_at())
    }

    fn keep_alive_at(&self) -> Micros {
        let Some(keep_alive) = self.options.keep_alive else { return NEVER };
        if self.state.is_opening() || self.state.is_over() || self.sender.unacked < self.sender.final_end() {
            return NEVER;
        }
        let probing = Micros::from(keep_alive.interval_s) * Micros::from(self.unanswered_pokes);
        self.last_heard_at + (Micros::from(keep_alive.idle_s) + probing) * SECOND
    }

    fn user_timeout(&self) -> Option<Micros> {
        self.options.user_timeout_ms.map(|timeout| Micros::from(timeout) * MILLISECOND)
    }

    fn user_timeout_at(&self) -> Micros {
        if self.state == State::SynReceived && self.options.defer_accept_s != 0 {
            return NEVER;
        }
        self.user_timeout().map_or(NEVER, |timeout| self.sender.recovery.stalled_since.saturating_add(timeout))
    }

    fn tidy_at(&self) -> Micros {
        let sender = &self.sender;
        let untidy = sender.board.is_oversized() || sender.buffer.is_oversized() || self.receiver.buffer.is_oversized();
        if untidy { self.last_heard_at.max(sender.last_sent_at) + TIDY_TIME } else { NEVER }
    }

    /// Starts probing if data waits for the window and no acknowledgement is expected that could open it.
    pub(super) fn watch_window(&mut self, now: Micros) {
        let sender = &mut self.sender;
        let closed = sender.window_edge <= sender.unacked || sender.board.lost > 0;
        if !closed || !sender.has_backlog() || sender.recovery.timeout_at != NEVER {
            self.window_probe_at = NEVER;
        } else if self.window_probe_at == NEVER {
            self.window_probe_at = now + sender.rtt.timeout(self.window_probes);
            sender.recovery.stalled_since = sender.recovery.stalled_since.min(now);
        }
    }

    pub fn on_timer(&mut self, shared: &mut Shared) {
        let now = shared.now;
        if self.state == State::Closed {
            return;
        }
        if now >= self.expires_at {
            return self.terminate(None, shared);
        }
        let patient = now < self.user_timeout_at()
            && (now < self.sender.recovery.timeout_at || self.retransmit(now))
            && (now < self.window_probe_at || self.probe_window())
            && (now < self.keep_alive_at() || self.keep_alive(now));
        if !patient {
            let error = Some(self.soft_error.unwrap_or(Error::TimedOut));
            return if self.state.is_opening() { self.terminate(error, shared) } else { self.abort(error, shared) };
        }
        if now >= self.sender.recovery.reorder_at {
            self.sender.detect_losses(now);
        }
        if now >= self.sender.recovery.probe_at {
            self.sender.on_probe_timer();
        }
        if now >= self.sender.cork_at {
            (self.sender.cork_at, self.sender.push) = (NEVER, true);
        }
        if now >= self.sender.pacer.resume_at {
            self.sender.pacer.resume_at = NEVER;
        }
        if now >= self.receiver.ack_at {
            self.receiver.on_ack_timer(now, &self.options);
        }
        if now >= self.tidy_at() {
            self.sender.board.shrink();
            self.sender.buffer.shrink(&mut shared.pool);
            self.receiver.buffer.shrink(&mut shared.pool);
        }
    }

    fn retries(&self) -> u8 {
        match self.state {
            State::SynSent => self.options.syn_retries.unwrap_or(SYN_RETRIES),
            State::SynReceived => self.options.syn_retries.unwrap_or(SYN_ACK_RETRIES),
            _ if self.orphaned => ORPHAN_RETRIES,
            _ if self.user_timeout().is_some() => u8::MAX,
            _ => DATA_RETRIES,
        }
    }

    /// This and the next two return whether the peer gets another chance.
    fn retransmit(&mut self, now: Micros) -> bool {
        // A deferred handshake goes on until one answer to it would count.
        let patient = self.sender.recovery.backoff < self.retries() || self.awaits_first_data(self.sender.last_sent_at);
        if self.state.is_opening() {
            self.syn_due = true;
            self.sender.recovery.backoff = self.sender.recovery.backoff.saturating_add(1);
            self.sender.recovery.timeout_at = NEVER;
        } else {
            self.sender.on_timeout(now);
        }
        patient
    }

    /// A peer that answers may keep its window closed for ever, unless the user is gone.
    fn probe_window(&mut self) -> bool {
        let spent = if self.orphaned { self.window_probes } else { self.unanswered_pokes };
        self.window_probe_at = NEVER;
        self.window_probes = self.window_probes.saturating_add(1);
        self.poke();
        spent < self.retries().max(DATA_RETRIES)
    }

    fn keep_alive(&mut self, now: Micros) -> bool {
        let Some(keep_alive) = self.options.keep_alive else { return true };
        let patient = match self.user_timeout() {
            Some(timeout) => self.unanswered_pokes == 0 || now - self.last_heard_at < timeout,
            None => self.unanswered_pokes < keep_alive.count,
        };
        if self.unanswered_pokes == 0 {
            // The option may have been set long into the silence. The probes still get their intervals.
            self.last_heard_at = now - Micros::from(keep_alive.idle_s) * SECOND;
        }
        self.poke();
        patient && self.unanswered_pokes < u8::MAX
    }

    fn poke(&mut self) {
        self.poke_due = true;
        self.unanswered_pokes = self.unanswered_pokes.saturating_add(1);
    }
}
