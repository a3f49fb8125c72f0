//! What time does to a local connection: the limit on its handshake, `TCP_USER_TIMEOUT` and pacing.

use super::CLIENT;
use super::ends::{Ends, NS_PER_MS, SEGMENT_BYTES};
use super::side::{Side, has_room, unsent};
use crate::abi::errno::ETIMEDOUT;
use crate::abi::{Events, NS_PER_SECOND};

/// Linux counts `TCP_USER_TIMEOUT` from its first probe of a closed window, which it sends after this long.
const FIRST_PROBE_NS: u64 = 200 * NS_PER_MS;
/// Linux's `TCP_RTO_MAX`.
const LONGEST_RETRY_SECONDS: u64 = 120;
/// How far a paced writer may be ahead of its rate, or behind it and catch up.
const PACING_SLACK_NS: u64 = 10 * NS_PER_MS;

/// The timers of one end, as a writer.
#[derive(Default)]
pub(super) struct Timers {
    /// When the handshake fails.
    gives_up_at: Option<u64>,
    /// Since when it has had unsent bytes and its reader has taken none.
    stalled_since: Option<u64>,
    /// When what it has written will have left at its pacing rate.
    paced_until: u64,
    /// Whether it may not write until then.
    pub is_paced: bool,
}

impl Timers {
    /// The reader has made room.
    pub fn note_progress(&mut self, now: u64) {
        self.stalled_since = self.stalled_since.map(|_| now);
    }
}

impl Side {
    /// How many bytes its pacing lets it write at once.
    #[inline]
    pub(super) fn paced_room(&self) -> usize {
        match self.tuning.most_rate {
            0 => usize::MAX,
            _ if self.timers.is_paced => 0,
            rate => (rate / (NS_PER_SECOND / PACING_SLACK_NS)).max(SEGMENT_BYTES.into()) as usize,
        }
    }

    fn user_timeout_ns(&self) -> Option<u64> {
        Some(u64::from(self.tuning.user_timeout_ms) * NS_PER_MS).filter(|&timeout| timeout != 0)
    }
}

impl Ends {
    /// Sets the time at which the client stops waiting for room in the backlog, and returns it.
    pub fn limit_handshake(&mut self, now: u64) -> u64 {
        let client = &mut self.sides[CLIENT];
        let waits = (0..=client.tuning.syn_retries).map(|retry| (1 << retry.min(7)).min(LONGEST_RETRY_SECONDS));
        let patience_ns = (waits.sum::<u64>() * NS_PER_SECOND).min(client.user_timeout_ns().unwrap_or(u64::MAX));
        *client.timers.gives_up_at.insert(now + patience_ns)
    }

    /// Accounts for a write of an end that has timers, and returns its [deadline](Ends::deadline).
    #[inline(never)]
    pub(super) fn note_sent(&mut self, own: usize, count: usize, now: u64) -> Option<u64> {
        let (writer, reader) = self.pair(own);
        if unsent(writer, reader) <= count {
            // Nothing was stalled before this write.
            writer.timers.stalled_since = None;
        }
        if let Some(takes_ns) = (count as u64 * NS_PER_SECOND).checked_div(writer.tuning.most_rate) {
            let timers = &mut writer.timers;
            timers.paced_until = timers.paced_until.max(now.saturating_sub(PACING_SLACK_NS)) + takes_ns;
            timers.is_paced = timers.paced_until > now + PACING_SLACK_NS;
        }
        self.deadline(own, now)
    }

    /// When an end's next timer expires.
    pub fn deadline(&mut self, own: usize, now: u64) -> Option<u64> {
        let failure = self.fails_at(own, now);
        let timers = &self.sides[own].timers;
        failure.into_iter().chain(timers.is_paced.then_some(timers.paced_until)).min()
    }

    /// When an end times out, if nothing changes.
    fn fails_at(&mut self, own: usize, now: u64) -> Option<u64> {
        let is_established = self.is_established;
        let (writer, reader) = self.pair(own);
        if !is_established {
            return writer.timers.gives_up_at.filter(|_| !writer.is_dead);
        }
        let timeout = writer.user_timeout_ns().filter(|_| unsent(writer, reader) != 0);
        writer.timers.stalled_since = timeout.map(|_| writer.timers.stalled_since.unwrap_or(now));
        Some(writer.timers.stalled_since? + FIRST_PROBE_NS + timeout?)
    }

    /// Does what is due. Returns what to tell the waiters of each end, and when this is due again.
    pub fn expire(&mut self, now: u64) -> ([Events; 2], Option<u64>) {
        let mut events = [Events::empty(); 2];
        for own in 0..2 {
            let has_failed = self.fails_at(own, now).is_some_and(|deadline| deadline <= now);
            let (writer, reader) = self.pair(own);
            if has_failed {
                time_out(writer, reader);
                events = [Events::all(); 2];
            }
            if writer.timers.is_paced && writer.timers.paced_until <= now {
                writer.timers.is_paced = false;
                events[own] |= if has_room(writer, reader) { Events::WRITABLE } else { Events::empty() };
            }
        }
        (events, (0..2).filter_map(|own| self.deadline(own, now)).min())
    }
}

/// The reader keeps what was delivered, and then finds a reset.
fn time_out(writer: &mut Side, reader: &mut Side) {
    let lost = unsent(writer, reader);
    reader.incoming.truncate(reader.incoming.len() - lost);
    reader.bytes_received -= lost as u64;
    if reader.urgent.mark().is_some_and(|mark| mark >= reader.incoming.len()) {
        reader.urgent.forget();
    }
    // Its FIN was behind the lost bytes.
    reader.peer_has_finished = false;
    writer.fail(ETIMEDOUT);
    reader.reset();
}
