//! A socket as a file, and the rules of sending and receiving that all protocols share.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{O_NONBLOCK, RWF_NOWAIT, S_IFSOCK};
use linux_raw_sys::ioctl::{FIONREAD, TIOCOUTQ};
use linux_raw_sys::net::{
    MSG_DONTWAIT, MSG_EOR, MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, SOCK_SEQPACKET, SOCK_STREAM,
};
use sinter_machine::HostFd;
use sinter_machine::sys::socket::Control;

use super::protocol::OnHost;
use super::tcp::{self, Tcp};
use super::transport::urgent::SIOCATMARK;
use super::unix::{UnixDatagram, UnixStream};
use super::{Base, Call, Incoming, Outgoing, Protocol, host, options};
use crate::abi::errno::{EAGAIN, ECONNRESET, EHOSTUNREACH, ENETUNREACH, ENOTSOCK, ETIMEDOUT};
use crate::abi::{Address, Errno, Events, NS_PER_SECOND, PAGE_SIZE, Result, Sink, Source, Stat};
use crate::file::{Description, File, Io, OpenFile};
use crate::identity::Caller;
use crate::wait::WaitQueue;

/// `SIOCSIFFLAGS`, `SIOCSIFADDR`, `SIOCSIFNETMASK` and `SIOCDIFADDR`.
const CHANGES_INTERFACE: [u32; 4] = [0x8914, 0x8916, 0x891c, 0x8936];

/// An open socket.
pub struct Socket<P: Protocol + ?Sized = dyn Protocol> {
    /// What all sockets have.
    pub base: Base,
    /// What makes it a socket of its kind.
    pub protocol: P,
}

impl Socket {
    pub(super) fn open(base: Base, protocol: impl Protocol, flags: u32) -> OpenFile {
        Description::open(Socket { base, protocol }, flags)
    }

    /// The socket that a file is.
    #[inline]
    pub fn of(file: &Description) -> Result<&Self> {
        fn as_any<P: Protocol>(file: &Description) -> Option<&Socket> {
            file.downcast::<Socket<P>>().map(|socket| socket as &Socket)
        }
        as_any::<Tcp>(file)
            .or_else(|| as_any::<UnixStream>(file))
            .or_else(|| as_any::<OnHost>(file))
            .or_else(|| as_any::<UnixDatagram>(file))
            .or_else(|| as_any::<super::udp::Udp>(file))
            .or_else(|| as_any::<super::netlink::Netlink>(file))
            .or_else(|| as_any::<super::unix::Alias>(file))
            .ok_or(ENOTSOCK)
    }
}

impl<P: Protocol + ?Sized> Socket<P> {
    /// A call that waits as long as `SO_SNDTIMEO` allows.
    #[inline]
    pub fn sending<'a>(&'a self, io: Io<'a>, flags: u32) -> Call<'a> {
        Call::new(io.caller, flags | waiting_flag(io), &self.base.send_timeout)
    }

    /// A call that waits as long as `SO_RCVTIMEO` allows.
    #[inline]
    pub fn receiving<'a>(&'a self, io: Io<'a>, flags: u32) -> Call<'a> {
        Call::new(io.caller, flags | waiting_flag(io), &self.base.receive_timeout)
    }

    /// A call that waits for as long as it takes.
    pub(super) fn untimed<'a>(&self, io: Io<'a>) -> Call<'a> {
        static NO_TIMEOUT: AtomicU64 = AtomicU64::new(0);
        Call::new(io.caller, 0, &NO_TIMEOUT)
    }

    /// Before the last close: waits until what was written has been delivered, if `SO_LINGER` asks for that.
    pub fn linger(&self, caller: &Caller) {
        let linger = self.base.options.lock().linger().filter(|&seconds| seconds != 0 && self.base.kind.is_tcp());
        let Some(seconds) = linger else { return };
        let timeout = AtomicU64::new(u64::from(seconds) * NS_PER_SECOND);
        let mut call = Call::new(caller, 0, &timeout);
        let is_alive = || !self.protocol.readiness(&self.base, Events::empty()).contains(Events::ERR);
        // Unread bytes make the close a reset, which does not wait.
        while self.count(caller, TIOCOUTQ) != 0
            && self.count(caller, FIONREAD) == 0
            && is_alive()
            && call.pause().is_ok()
        {}
    }

    /// Sends all of `source`, unless the call may not wait or its wait is ended.
    #[inline]
    pub fn send(&self, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        self.base.take_kept_error()?;
        let count = self.protocol.send(&self.base, call, source, extra)?;
        if call.has(MSG_DONTWAIT) || source.remaining() == 0 || self.base.kind.style != SOCK_STREAM {
            return Ok(count);
        }
        Ok(count + self.send_rest(call, source))
    }

    fn send_rest(&self, call: &mut Call, source: &mut Source) -> usize {
        let mut done = 0;
        while source.remaining() != 0 && self.may_go_on(call, Events::OUT) {
            match self.protocol.send(&self.base, call, source, None).inspect_err(|&errno| self.put_back(errno)) {
                Ok(count @ 1..) => done += count,
                // The kernel has taken the connection over.
                Err(crate::abi::errno::ERESTARTNOINTR) => {}
                _ => break,
            }
        }
        done
    }

    /// Keeps TCP's pending error for the next call, if it came too late for [`Socket::may_go_on`] and was taken in mid-transfer.
    fn put_back(&self, errno: Errno) {
        if self.base.kind.is_tcp() && [ECONNRESET, ETIMEDOUT, EHOSTUNREACH, ENETUNREACH].contains(&errno) {
            self.base.keep_error(errno);
        }
    }

    /// Waits in mid-transfer. An error ends the transfer, and is left for the next call to report.
    fn may_go_on(&self, call: &mut Call, wanted: Events) -> bool {
        let ready =
            || Some(self.protocol.readiness(&self.base, wanted)).filter(|it| it.intersects(wanted | Events::ALWAYS));
        let has_data = || wanted == Events::IN && self.count(call.caller, FIONREAD) != 0;
        match ready() {
            Some(events) if events.contains(Events::ERR) => has_data(),
            _ => {
                call.wait(&self.base.queue, wanted, || ready().ok_or(EAGAIN)).is_ok_and(|it| !it.contains(Events::ERR))
            }
        }
    }

    /// The answer to `FIONREAD` or `TIOCOUTQ`, or 0 if there is none.
    fn count(&self, caller: &Caller, request: u32) -> usize {
        let from_host = || self.base.host(caller).and_then(|host| host.count(request));
        self.protocol.count(&self.base, request).unwrap_or_else(from_host).unwrap_or(0)
    }

    /// Receives a datagram, or as much of a stream as `MSG_WAITALL` and `SO_RCVLOWAT` ask for.
    #[inline]
    pub fn receive(&self, call: &mut Call, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        let base = &self.base;
        // TCP first gives the bytes that came before an error.
        if base.has_kept_error() && !(base.kind.is_tcp() && self.count(call.caller, FIONREAD) != 0) {
            base.take_kept_error()?;
        }
        if call.has(MSG_WAITALL) || base.low_water.load(Relaxed) > 1 || base.peek_offset.load(Relaxed) >= 0 {
            return self.receive_carefully(call, sink, extra);
        }
        self.protocol.receive(base, call, sink, extra)
    }

    fn receive_carefully(&self, call: &mut Call, sink: &mut Sink, mut extra: Option<&mut Incoming>) -> Result<usize> {
        let base = &self.base;
        if call.has(MSG_OOB | MSG_ERRQUEUE) {
            return self.protocol.receive(base, call, sink, extra);
        }
        let offset = usize::try_from(base.peek_offset.load(Relaxed)).ok().filter(|_| !base.is_on_host());
        call.peek_offset = offset.filter(|_| call.has(MSG_PEEK));
        let mut least = if call.has(MSG_WAITALL) { usize::MAX } else { base.low_water.load(Relaxed) as usize };
        least = if base.kind.style == SOCK_STREAM && !call.has(MSG_DONTWAIT) { least.min(sink.remaining()) } else { 0 };
        if call.has(MSG_PEEK) && !base.kind.is_unix() {
            self.await_unread(call, call.peek_offset.unwrap_or(0) + least);
        }
        // The offset moves back by a whole datagram, however little of it is read.
        let measures = offset.is_some() && base.kind.style != SOCK_STREAM && !call.has(MSG_PEEK | MSG_TRUNC);
        let (flags, room) = (call.flags, sink.remaining());
        call.flags |= if measures { MSG_TRUNC } else { 0 };
        let received = self.protocol.receive(base, call, sink, extra.as_deref_mut());
        call.flags = flags;
        let mut done = received?;
        while (1..least).contains(&done)
            && !call.has(MSG_PEEK)
            && !has_rights(&extra)
            && self.may_go_on(call, Events::IN)
            && self.count(call.caller, SIOCATMARK) != 1
        {
            let mut more = Incoming::new(extra.as_ref().map_or(0, |extra| extra.control_room));
            let received = self.protocol.receive(base, call, sink, Some(&mut more));
            let Ok(count @ 1..) = received.inspect_err(|&errno| self.put_back(errno)) else { break };
            done += count;
            if let Some(extra) = extra.as_deref_mut().filter(|_| !more.control.is_empty()) {
                *extra = more;
            }
        }
        if let Some(offset) = offset {
            let moved = if call.has(MSG_PEEK) { offset.saturating_add(done) } else { offset.saturating_sub(done) };
            base.peek_offset.store(i32::try_from(moved).unwrap_or(i32::MAX), Relaxed);
        }
        Ok(if measures { done.min(room) } else { done })
    }

    /// Waits until so many bytes have come, or no more will. If the wait is ended, the peek takes what there is.
    fn await_unread(&self, call: &mut Call, least: usize) {
        let (caller, wanted) = (call.caller, Events::IN | Events::RDHUP);
        let is_over = || self.protocol.readiness(&self.base, wanted).intersects(Events::RDHUP | Events::ALWAYS);
        let attempt = || if is_over() || self.count(caller, FIONREAD) >= least { Ok(()) } else { Err(EAGAIN) };
        let _ = call.wait(&self.base.queue, wanted, attempt);
    }
}

#[inline]
fn waiting_flag(io: Io) -> u32 {
    if io.nonblocking || io.flags & RWF_NOWAIT != 0 { MSG_DONTWAIT } else { 0 }
}

fn has_rights(extra: &Option<&mut Incoming>) -> bool {
    extra.iter().flat_map(|extra| &extra.control).any(|message| matches!(message, Control::Rights(_)))
}

impl<P: Protocol> File for Socket<P> {
    fn read(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        if sink.remaining() == 0 {
            return Ok(0);
        }
        self.receive(&mut self.receiving(io, 0), sink, None)
    }

    fn write(&self, io: Io, source: &mut Source) -> Result<usize> {
        let flags = if self.base.kind.style == SOCK_SEQPACKET { MSG_EOR } else { 0 };
        self.send(&mut self.sending(io, flags), source, None)
    }

    fn readiness(&self, wanted: Events) -> Events {
        let kept = if self.base.has_kept_error() { Events::ERR } else { Events::empty() };
        self.protocol.readiness(&self.base, wanted) | kept
    }

    fn reported_readiness(&self, wanted: Events) -> Events {
        let cached = self.base.existing_host().and_then(|host| host.cached_readiness(wanted));
        cached.unwrap_or_else(|| self.readiness(wanted))
    }

    fn watch_on_host(&self, wanted: Events) -> Option<Arc<HostFd>> {
        self.base.existing_host()?.watch_connection(wanted)
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.base.queue)
    }

    fn notice_board(&self) -> Option<&Arc<WaitQueue>> {
        Some(&self.base.queue)
    }

    fn hears_from_host(&self) -> bool {
        self.base.is_on_host()
    }

    fn stat(&self) -> Result<Stat> {
        let ([uid, gid], inode) = (self.base.owner, self.base.inode());
        let (device, block_size) = (options::defaults(self.base.kind).map_or(0, |it| it.device), PAGE_SIZE as i64);
        if let Some(host) = self.base.existing_host().filter(|_| self.base.has_host_metadata.load(Relaxed)) {
            let stat: Stat = zerocopy::transmute!(sinter_machine::sys::file::stat(host.descriptor())?);
            return Ok(Stat { inode, ..stat });
        }
        Ok(Stat { device, inode, links: 1, mode: S_IFSOCK | 0o777, uid, gid, block_size, ..Stat::default() })
    }

    fn link_text(&self) -> Vec<u8> {
        format!("socket:[{}]", self.base.inode()).into_bytes()
    }

    fn ioctl(&self, caller: &Caller, request: u32, argument: Address) -> Result<usize> {
        match self.protocol.count(&self.base, request) {
            Some(count) => argument.write(&i32::try_from(count?).unwrap_or(i32::MAX)).map(|()| 0),
            None => host::ioctl(self.base.host(caller)?, caller, request, argument).inspect(|_| {
                if CHANGES_INTERFACE.contains(&request) {
                    tcp::forget_verdicts();
                }
            }),
        }
    }

    fn set_status_flags(&self, _caller: &Caller, flags: u32) -> Result<()> {
        self.base.existing_host().map_or(Ok(()), |host| host.follow_flags(flags & O_NONBLOCK != 0))
    }

    /// The host socket is also the one that is bound, and so gives its mode to the name's file.
    fn metadata_keeper(&self, caller: &Caller) -> Result<Option<&HostFd>> {
        let host = self.base.host(caller)?;
        self.base.has_host_metadata.store(true, Relaxed);
        Ok(Some(host.descriptor()))
    }

    fn host_fd(&self) -> Option<&HostFd> {
        self.base.existing_host().filter(|_| self.base.is_on_host()).map(|host| host.descriptor())
    }
}

impl<P: Protocol + ?Sized> Drop for Socket<P> {
    fn drop(&mut self) {
        self.base.existing_host().inspect(|host| super::transport::host::shared::prepare_close(host));
        self.protocol.close(self.base.options.get_mut());
    }
}
