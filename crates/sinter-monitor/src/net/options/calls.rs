//! `setsockopt` and `getsockopt`.

use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::net::{
    SO_ATTACH_FILTER, SO_ATTACH_REUSEPORT_CBPF, SO_DOMAIN, SO_ERROR, SO_GET_FILTER, SO_LINGER, SO_PEEK_OFF,
    SO_PEERGROUPS, SO_PEERNAME, SO_PROTOCOL, SO_RCVBUF, SO_RCVBUFFORCE, SO_RCVTIMEO_NEW, SO_RCVTIMEO_OLD, SO_SNDBUF,
    SO_SNDBUFFORCE, SO_SNDTIMEO_NEW, SO_SNDTIMEO_OLD, SO_TYPE, SOL_IP, SOL_SOCKET, SOL_TCP, TCP_CONGESTION, TCP_INFO,
    TCP_ULP,
};
use sinter_control::report::Transport;
use sinter_machine::HostFd;
use sinter_machine::sys::socket;
use zerocopy::{FromBytes, IntoBytes};

use super::support::{Obstacle, obstacle};
use super::{Opt, ask_host, defaults, until_nul};
use crate::abi::errno::{EDOM, EINVAL, ENOENT, EOPNOTSUPP, ERANGE};
use crate::abi::{Address, Result, Timeval};
use crate::net::transport::host::HostSocket;
use crate::net::transport::host::shared;
use crate::net::{Base, Call, Socket};

/// No option that is passed on has a longer value, but for lists of multicast sources.
const MOST_VALUE_BYTES: usize = 64 << 10;
/// Longer values are not remembered for accepted sockets.
const MOST_REMEMBERED_BYTES: usize = 64;

/// A value in the guest's memory.
#[derive(Clone, Copy)]
struct Value(Address, usize);

impl Value {
    fn read<T: FromBytes + IntoBytes>(self) -> Result<T> {
        if self.1 < size_of::<T>() { Err(EINVAL.because("the option's value is too short")) } else { self.0.read() }
    }
}

fn timeout_of(base: &Base, level: u32, name: u32) -> Option<&AtomicU64> {
    match (level, name) {
        (SOL_SOCKET, SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW) => Some(&base.receive_timeout),
        (SOL_SOCKET, SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW) => Some(&base.send_timeout),
        _ => None,
    }
}

/// Takes on the timeouts of a socket that comes from outside the pod.
pub fn inherit_timeouts(base: &Base, host: &HostFd) {
    for (name, timeout) in [(SO_RCVTIMEO_OLD, &base.receive_timeout), (SO_SNDTIMEO_OLD, &base.send_timeout)] {
        let mut time = Timeval::default();
        let read = socket::get_option(host, SOL_SOCKET, name, time.as_mut_bytes(), &mut 0);
        timeout.store(read.and_then(|()| time.to_ns()).unwrap_or(0), Relaxed);
    }
}

/// The reverse, for one that a program on plain Linux gets.
pub fn pass_on_timeouts(base: &Base, host: &HostFd) -> Result<()> {
    let timeouts = [(SO_RCVTIMEO_OLD, &base.receive_timeout), (SO_SNDTIMEO_OLD, &base.send_timeout)];
    timeouts.into_iter().filter(|(_, timeout)| timeout.load(Relaxed) != 0).try_for_each(|(name, timeout)| {
        socket::set_option(host, SOL_SOCKET, name, Timeval::from_ns(timeout.load(Relaxed)).as_bytes())
    })
}

impl Socket {
    /// `setsockopt`.
    pub fn set_option(&self, call: &Call, (level, name): (u32, u32), value: Address, length: usize) -> Result<()> {
        let (base, value) = (&self.base, Value(value, length));
        match (Opt::find(base.kind, level, name), level, name) {
            // At this level one byte will do for a value.
            (Some(option), SOL_IP, _) if length < 4 => {
                self.set_kept(option, if length == 0 { 0 } else { value.read::<u8>()?.into() })?;
            }
            (Some(option), ..) => self.set_kept(option, value.read()?)?,
            (_, SOL_SOCKET, SO_LINGER) => self.set_linger(value.read()?)?,
            _ => match timeout_of(base, level, name) {
                Some(timeout) => timeout.store(self.to_timeout(value.read()?)?, Relaxed),
                None => self.set_on_host(call, level, name, value)?,
            },
        }
        let options = base.options.lock().clone();
        self.protocol.configure(base, &options);
        crate::net::bypass::proxy::frontend::settle();
        if base.is_on_host() {
            shared::configure(base);
        }
        Ok(())
    }

    fn to_timeout(&self, time: Timeval) -> Result<u64> {
        if !(0..1_000_000).contains(&time.microseconds) {
            return Err(EDOM);
        }
        let tick_ns = defaults(self.base.kind)?.tick_ns;
        // A negative timeout means that calls do not wait at all, and an enormous one that they wait for ever.
        Ok(time.to_ns().map_or(1, |ns| if ns >= i64::MAX as u64 { 0 } else { ns.next_multiple_of(tick_ns) }))
    }

    fn set_kept(&self, option: Opt, given: i32) -> Result<()> {
        let (base, defaults) = (&self.base, defaults(self.base.kind)?);
        let bounds = defaults.buffer_bounds[usize::from(option == Opt::ReceiveBuffer)];
        let mut value = option.normalise(given, bounds)?;
        if matches!(option, Opt::SendBuffer | Opt::ReceiveBuffer) && value == bounds[1] {
            // The machine's limit may have been raised since it was read.
            value = ask_host(base.kind, option, Some(given))?;
        }
        if option == Opt::LowWater && base.kind.is_tcp() {
            // As Linux's `tcp_set_rcvlowat`: half of what the receive buffer can become.
            let buffer = base.options.lock().given(Opt::ReceiveBuffer);
            value = value.min(buffer.map_or(defaults.most_low_water, |size| size / 2));
        }
        if option == Opt::Ipv6Only && self.protocol.skips_kernel() {
            return Err(EINVAL.because("the socket is bound already"));
        }
        let is_known = |host: &HostSocket| !host.is_shared() && base.options.lock().would_keep(option, value);
        if let Some(host) = base.existing_host().filter(|host| !is_known(host)) {
            socket::set_int(host.descriptor(), option.key().0, option.key().1, given)?;
        }
        if option == Opt::LowWater {
            base.low_water.store(value as u32, Relaxed);
        }
        base.options.lock().keep(option, value);
        Ok(())
    }

    fn set_linger(&self, [is_on, seconds]: [i32; 2]) -> Result<()> {
        if let Some(host) = self.base.existing_host() {
            // The host is told only of resets: with a time, its close would stop a whole worker.
            let resets = [i32::from(is_on != 0 && seconds == 0), 0];
            socket::set_option(host.descriptor(), SOL_SOCKET, SO_LINGER, resets.as_bytes())?;
        }
        let linger = &mut self.base.options.lock().linger;
        *linger = if is_on == 0 { [0, linger[1]] } else { [1, seconds] };
        Ok(())
    }

    fn set_on_host(&self, call: &Call, level: u32, name: u32, value: Value) -> Result<()> {
        let base = &self.base;
        let bytes = value.0.read_bytes(value.1.min(MOST_VALUE_BYTES))?;
        if (level, name) == (SOL_SOCKET, SO_ATTACH_FILTER) && self.protocol.takes_local_messages() {
            return Err(EOPNOTSUPP.because("messages between Unix sockets of the pod pass no filter"));
        }
        if (level, name) == (SOL_TCP, TCP_CONGESTION)
            && self.protocol.report(base, level, name).is_some_and(|only| until_nul(&only) != until_nul(&bytes))
        {
            return Err(ENOENT.because("the connection's transport has no other congestion control"));
        }
        let host = base.host(call.caller)?.descriptor();
        let set = |host: &HostFd| {
            if !matches!((level, name), (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_REUSEPORT_CBPF)) {
                return call.on_host(|| socket::set_option(host, level, name, &bytes));
            }
            let [count, program]: [usize; 2] = value.read()?;
            let program = Address(program).read_bytes(8 * usize::from(count as u16))?;
            call.on_host(|| socket::attach_filter(host, name == SO_ATTACH_REUSEPORT_CBPF, &program))
        };
        let mut obstacles = [Transport::Local, Transport::Bypass].map(|it| (it, obstacle(it, level, name)));
        if !base.kind.is_tcp() || obstacles.iter().any(|(_, it)| it.is_some()) && has_value(host, level, name, &bytes) {
            obstacles.iter_mut().for_each(|(_, obstacle)| *obstacle = None);
        }
        let own = obstacles.iter().find(|(transport, _)| Some(*transport) == self.protocol.transport());
        if let Some((_, Some(Obstacle::Always(reason)))) = own {
            if (level, name) == (SOL_TCP, TCP_ULP) {
                // As on a kernel without the module, after which TLS libraries stay in user space.
                return Err(ENOENT.because(reason));
            }
            // What is wrong with the value comes first, and a socket that is thrown away learns that.
            set(&call.on_host(|| socket::open(base.kind.domain, base.kind.style, base.kind.protocol))?)?;
            return Err(EOPNOTSUPP.because(reason));
        }
        set(host)?;
        let forced = match (level, name) {
            (SOL_SOCKET, SO_SNDBUFFORCE) => Some((Opt::SendBuffer, socket::get_int(host, level, SO_SNDBUF)?)),
            (SOL_SOCKET, SO_RCVBUFFORCE) => Some((Opt::ReceiveBuffer, socket::get_int(host, level, SO_RCVBUF)?)),
            (SOL_SOCKET, SO_PEEK_OFF) => return value.read().map(|offset| base.peek_offset.store(offset, Relaxed)),
            _ => None,
        };
        let mut options = base.options.lock();
        forced.inspect(|&(option, size)| options.keep(option, size));
        for (transport, obstacle) in obstacles {
            let known = &mut options.others_mut().obstacles[transport as usize];
            *known = known.or(obstacle.map(Obstacle::reason));
        }
        if bytes.len() <= MOST_REMEMBERED_BYTES {
            options.remember((level, name), bytes);
        }
        Ok(())
    }

    /// `getsockopt`. `length` is where the size of the room is, and where that of the value goes.
    pub fn get_option(&self, call: &Call, (level, name): (u32, u32), room: Address, length: Address) -> Result<()> {
        let size = usize::try_from(length.read::<i32>()?).map_err(|_| EINVAL)?;
        let Some(value) = self.known_value(call, level, name)? else {
            return self.get_from_host(call, (level, name), Value(room, size), length);
        };
        match (level, name) {
            (SOL_SOCKET, SO_PEERGROUPS) if size < value.len() => length.write(&(value.len() as i32)).and(Err(ERANGE)),
            (SOL_SOCKET, SO_PEERNAME) if size > value.len() => Err(EINVAL),
            _ => {
                let value = &value[..value.len().min(size)];
                room.write(value).and_then(|()| length.write(&(value.len() as i32)))
            }
        }
    }

    fn known_value(&self, call: &Call, level: u32, name: u32) -> Result<Option<Vec<u8>>> {
        let (base, int) = (&self.base, |value: i32| Some(value.as_bytes().to_vec()));
        if let Some(timeout) = timeout_of(base, level, name) {
            return Ok(Some(Timeval::from_ns(timeout.load(Relaxed)).as_bytes().to_vec()));
        }
        if (level, name) == (SOL_SOCKET, SO_ERROR)
            && let Err(errno) = base.take_kept_error()
        {
            return Ok(int(errno.number()));
        }
        if let Some(value) = self.protocol.report(base, level, name) {
            return Ok(Some(value));
        }
        if let Some(errno) = base
            .existing_host()
            .filter(|_| (level, name) == (SOL_SOCKET, SO_ERROR))
            .and_then(|it| shared::take_error(it))
        {
            return Ok(int(errno.0 as i32));
        }
        let options = base.options.lock().clone();
        Ok(match (level, name) {
            (SOL_SOCKET, SO_LINGER) if !base.is_on_host() || options.linger != [0; 2] => {
                Some(options.linger.as_bytes().to_vec())
            }
            _ if base.is_on_host() => None,
            (SOL_SOCKET, SO_TYPE) => int(base.kind.style as i32),
            (SOL_SOCKET, SO_DOMAIN) => int(base.kind.domain as i32),
            (SOL_SOCKET, SO_PROTOCOL) => int(base.kind.protocol as i32),
            (SOL_SOCKET, SO_PEEK_OFF) => int(base.peek_offset.load(Relaxed)),
            (SOL_SOCKET, SO_PEERNAME) => Some(self.protocol.peer_name(base, call)?.as_bytes().to_vec()),
            _ => match Opt::find(base.kind, level, name) {
                Some(option) if option.follows_namespace() && options.given(option).is_none() => {
                    int(ask_host(base.kind, option, None)?)
                }
                option => option.and_then(|option| int(options.get(base.kind, option))),
            },
        })
    }

    fn get_from_host(&self, call: &Call, (level, name): (u32, u32), room: Value, length: Address) -> Result<()> {
        let host = self.base.host(call.caller)?.descriptor();
        let unit = if (level, name) == (SOL_SOCKET, SO_GET_FILTER) { 8 } else { 1 };
        let mut value = vec![0; (room.1 * unit).min(MOST_VALUE_BYTES)];
        // A few options take input. Those that do not must not fail for room that they would never use.
        let _ = room.0.read_into(&mut value[..]);
        let mut reported = 0;
        let outcome = socket::get_option(host, level, name, &mut value, &mut reported);
        if (level, name) == (SOL_TCP, TCP_INFO) {
            shared::complete_info(self.base.host(call.caller)?, &mut value);
        }
        if outcome.is_ok() {
            room.0.write(&value[..value.len().min(reported as usize * unit)])?;
        }
        if matches!(outcome, Ok(()) | Err(ERANGE)) {
            length.write(&reported)?;
        }
        outcome
    }
}

/// Whether an option reads back as `value` already, so that setting it changes nothing.
fn has_value(host: &HostFd, level: u32, name: u32, value: &[u8]) -> bool {
    let (mut present, mut length) = (vec![0; value.len().max(MOST_REMEMBERED_BYTES)], 0);
    let significant = |bytes: &[u8]| bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    // The size of some values follows the room that they are given.
    let room = if matches!(value.len(), 4 | 8) { value.len() } else { present.len() };
    socket::get_option(host, level, name, &mut present[..room], &mut length).is_ok()
        && present[..significant(&present)] == value[..significant(value)]
}
