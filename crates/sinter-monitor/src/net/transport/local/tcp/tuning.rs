//! The socket options that act on one end of a local connection.

use linux_raw_sys::net::{SOL_TCP, TCP_LINGER2, TCP_MAXSEG};

use crate::net::{Opt, Options};

/// What Linux's buffers grow to on loopback when the program leaves them alone.
const SEND_BUFFER_BYTES: u32 = 2560 << 10;
const RECEIVE_BUFFER_BYTES: u32 = 128 << 10;
/// Linux's default for `tcp_syn_retries`.
const SYN_RETRIES: u8 = 6;

#[derive(Clone, Copy)]
pub struct Tuning {
    pub(super) send_bytes: u32,
    pub(super) receive_bytes: u32,
    /// Whether the program has set `SO_RCVBUF`, after which that buffer does not grow.
    pub(super) is_receive_fixed: bool,
    pub(super) low_water: u32,
    pub(super) is_urgent_inline: bool,
    pub(super) timestamp: Option<u32>,
    /// `TCP_USER_TIMEOUT`, or 0.
    pub(super) user_timeout_ms: u32,
    pub(super) syn_retries: u8,
    /// Whether `TCP_LINGER2` is negative, so that a reset follows the FIN of a close.
    pub(super) skips_fin_wait: bool,
    /// `TCP_MAXSEG`, or 0.
    pub(super) most_segment_bytes: u16,
    /// `SO_MAX_PACING_RATE` in bytes a second, or 0.
    pub(super) most_rate: u64,
}

impl Tuning {
    pub fn of(options: &Options) -> Self {
        let given = |option, default| options.given(option).map_or(default, |value| value as u32);
        let unsent =
            options.given(Opt::UnsentLowWater).filter(|&bytes| bytes > 0).map_or(u32::MAX, |bytes| bytes as u32);
        let low_water = given(Opt::LowWater, 1).min(SEND_BUFFER_BYTES);
        let receive_bytes = given(Opt::ReceiveBuffer, RECEIVE_BUFFER_BYTES.max(low_water));
        Self {
            send_bytes: given(Opt::SendBuffer, SEND_BUFFER_BYTES).min(unsent),
            receive_bytes,
            is_receive_fixed: options.given(Opt::ReceiveBuffer).is_some(),
            low_water: low_water.min(receive_bytes),
            is_urgent_inline: options.is_on(Opt::UrgentInline),
            timestamp: options.timestamp(),
            user_timeout_ms: given(Opt::UserTimeout, 0),
            syn_retries: given(Opt::SynCount, SYN_RETRIES.into()) as u8,
            skips_fin_wait: options.other(SOL_TCP, TCP_LINGER2).is_some_and(|seconds| seconds < 0),
            most_segment_bytes: options.other(SOL_TCP, TCP_MAXSEG).unwrap_or(0) as u16,
            most_rate: options.most_rate().unwrap_or(0),
        }
    }

    /// Whether the passing of time can change the end, once it is connected.
    #[inline]
    pub(super) fn is_timed(&self) -> bool {
        u64::from(self.user_timeout_ms) | self.most_rate != 0
    }
}

impl Default for Tuning {
    #[inline]
    fn default() -> Self {
        Self::of(&Options::default())
    }
}
