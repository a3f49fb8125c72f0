//! The socket options that act on a channel, and those that rule one out.

use linux_raw_sys::net::{SO_PASSCRED, SO_PASSSEC, SO_TIMESTAMP_OLD, SO_TIMESTAMPNS_OLD, SOL_SOCKET};
use sinter_channel::ring::RING_BYTES;
use sinter_control::report::Transport;
use sinter_machine::sys::socket;

use super::{HostSocket, Reason, door, leave, visit};
use crate::abi::Events;
use crate::net::{Base, Opt, Options, namespace};

/// What Linux's buffers grow to on loopback when the program leaves them alone.
const TCP_SEND_BYTES: usize = 2560 << 10;
const TCP_RECEIVE_BYTES: usize = 128 << 10;

const CREDENTIALS: Reason = "the socket asks who sent its bytes";
const TIMESTAMPS: Reason = "the socket asks for timestamps";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Terms {
    is_tcp: bool,
    send_bytes: usize,
    /// A Unix stream's is 0, since only the writer's buffer counts there.
    pub receive_bytes: usize,
    /// How many bytes make the socket readable. `poll` ignores a Unix stream's.
    pub low_water: usize,
}

impl Terms {
    fn of(base: &Base, options: &Options) -> Self {
        if !base.kind.is_tcp() {
            let send_bytes = options.get(base.kind, Opt::SendBuffer) as usize;
            return Self { is_tcp: false, send_bytes, receive_bytes: 0, low_water: 1 };
        }
        let given = |option| options.given(option).filter(|&bytes| bytes > 0).map(|bytes| bytes as usize);
        let low_water = given(Opt::LowWater).unwrap_or(1).min(RING_BYTES / 2);
        Self {
            is_tcp: true,
            send_bytes: given(Opt::SendBuffer).unwrap_or(TCP_SEND_BYTES).min(given(Opt::UnsentLowWater).unwrap_or(!0)),
            receive_bytes: given(Opt::ReceiveBuffer).unwrap_or(TCP_RECEIVE_BYTES).max(2 * low_water),
            low_water,
        }
    }

    /// How many bytes may be unread by a peer with this window, and how few make the socket writable again.
    #[inline]
    pub fn bounds(&self, window: usize) -> (usize, usize) {
        let most = (self.send_bytes + window).min(RING_BYTES);
        (most, if self.is_tcp { most - self.send_bytes.min(most).div_ceil(3) } else { most / 4 })
    }
}

fn obstacle(base: &Base, options: &Options) -> Option<Reason> {
    let is_set = |name| options.other(SOL_SOCKET, name).is_some_and(|value| value != 0);
    match base.kind.is_tcp() {
        _ if base.peek_offset.load(core::sync::atomic::Ordering::Relaxed) >= 0 => Some("the socket has a peek offset"),
        false => (options.is_on(Opt::PassCredentials) || is_set(SO_PASSSEC)).then_some(CREDENTIALS),
        true if options.most_rate().is_some() => Some("the socket is paced"),
        true if options.is_on(Opt::UserTimeout) => Some("the socket has a user timeout"),
        true if options.timestamp().is_some() => Some(TIMESTAMPS),
        true => options.needs_kernel(Transport::Local),
    }
}

/// Asks the kernel for what a socket may have from a listener that came from outside the pod.
pub(super) fn check_inherited(host: &HostSocket) -> Result<(), Reason> {
    let (names, reason) = match host.kind().is_tcp() {
        true => ([SO_TIMESTAMP_OLD, SO_TIMESTAMPNS_OLD], TIMESTAMPS),
        false => ([SO_PASSCRED, SO_PASSSEC], CREDENTIALS),
    };
    let is_on = |name| socket::get_int(host.descriptor(), SOL_SOCKET, name).is_ok_and(|value| value != 0);
    if names.into_iter().any(is_on) { Err(reason) } else { Ok(()) }
}

/// Takes in the options of a socket that is on the host. It may wait, if the socket has a channel.
pub fn configure(base: &Base) {
    let Some(host) = base.existing_host().filter(|host| host.end.is_candidate()) else { return };
    let options = base.options.lock().clone();
    if let Some(reason) = obstacle(base, &options) {
        leave::recall(host, reason);
        return;
    }
    let terms = Terms::of(base, &options);
    let is_changed = visit(host, |state| {
        let is_changed = core::mem::replace(&mut state.terms, terms) != terms;
        let Some(channel) = state.channel.as_mut().filter(|_| is_changed) else { return Ok(false) };
        let rings = channel.rings()?;
        rings.reader.set_window(rings.view.page(), terms.receive_bytes);
        rings.untold.is_writable = true;
        Ok(true)
    });
    if is_changed == Ok(true) {
        host.queue().wake(Events::READABLE | Events::WRITABLE);
    }
    if namespace::always_takes_channels() {
        door::enrol_if_connected(host);
    }
}
