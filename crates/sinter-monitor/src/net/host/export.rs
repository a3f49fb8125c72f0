//! Passing a guest's file to a process outside the pod.
//!
//! A file of the host's goes as it is. For a pipe or a connection that exists only in the arena, the outsider gets one
//! end of a host pipe or socket pair, and threads of the monitor carry the bytes between that and the guest's file.

use alloc::vec;

use linux_raw_sys::general::{O_NONBLOCK, S_IFIFO};
use linux_raw_sys::net::{AF_UNIX, SHUT_RD, SHUT_WR, SOCK_DGRAM};
use sinter_machine::HostFd;
use sinter_machine::sys::{file, io, socket};

use crate::abi::errno::{ENOBUFS, EOPNOTSUPP};
use crate::abi::{Result, Sink, Source};
use crate::file::{Io, OpenFile};
use crate::fs::{self, HostFile};
use crate::identity::Caller;
use crate::net::{Call, Incoming, Outgoing, Socket, adopt, ancillary, namespace};
use crate::sched::Thread;

/// Enough for the longest packet that a Unix socket takes by default.
const RELAY_BYTES: usize = 256 << 10;

/// A host descriptor that stands for `open`.
pub fn export(call: &Call, open: &OpenFile) -> Result<HostFd> {
    let is_nonblocking = open.flags() & O_NONBLOCK != 0;
    match (Socket::of(open), open.file.host_fd()) {
        (Ok(own), _) if !own.protocol.skips_kernel() => {
            let host = own.base.host(call.caller)?;
            host.share(is_nonblocking)?;
            if host.is_stuck() {
                return Err(ENOBUFS.because("the kernel has not yet taken all that was sent on the socket"));
            }
            own.protocol.share();
            file::duplicate(host.descriptor())
        }
        (Ok(own), _) if own.base.kind.style != SOCK_DGRAM => {
            let [near, far] = call.on_host(|| socket::pair(AF_UNIX, own.base.kind.style, 0))?;
            socket::set_nonblocking(&far, is_nonblocking)?;
            let near = adopt(near)?;
            start_relay(call.caller, open.clone(), near.clone())?;
            start_relay(call.caller, near, open.clone()).map(|()| far)
        }
        (Err(_), Some(descriptor)) => {
            open.downcast().inspect(|file: &&HostFile| file.note_shared());
            file::duplicate(descriptor)
        }
        (Err(_), None) if fs::type_of(&open.file.stat()?) == S_IFIFO && open.is_readable() != open.is_writable() => {
            let [reader, writer] = call.on_host(io::pipe)?;
            let far = match open.is_readable() {
                true => start_relay(call.caller, open.clone(), adopt(writer)?).map(|()| reader),
                false => start_relay(call.caller, adopt(reader)?, open.clone()).map(|()| writer),
            }?;
            socket::set_nonblocking(&far, is_nonblocking).map(|()| far)
        }
        _ => Err(EOPNOTSUPP.because("this kind of file exists only inside the pod")),
    }
}

fn start_relay(sender: &Caller, from: OpenFile, to: OpenFile) -> Result<()> {
    let Caller { signals, credentials, limits, pid, tid, .. } = sender;
    let (thread, signals, credentials, limits) = (Thread::new(), signals.clone(), credentials.clone(), limits.clone());
    let caller = Caller { thread: thread.clone(), signals, credentials, limits, pid: *pid, tid: *tid };
    thread.prepare()?.start(namespace::home().ok_or(EOPNOTSUPP)?, move || {
        let (io, mut room) = (Io { nonblocking: false, ..from.io(&caller) }, vec![0; RELAY_BYTES]);
        while carry(io, &from, &to, &mut room).is_ok_and(|count| count != 0) {}
        for (file, how) in [(&to, SHUT_WR), (&from, SHUT_RD)] {
            // The end is passed on to whichever side has not seen it. A pipe's is its close.
            let _ = Socket::of(file).and_then(|own| own.protocol.shutdown(&own.base, &own.untimed(io), how));
        }
    });
    Ok(())
}

/// Carries what one read gives, with any descriptors, and returns how many bytes.
fn carry(io: Io, from: &OpenFile, to: &OpenFile, room: &mut [u8]) -> Result<usize> {
    let (Ok(from), Ok(to)) = (Socket::of(from), Socket::of(to)) else {
        let count = from.file.read(io, &mut Sink::Monitor(room))?;
        let mut source = Source::Monitor(&room[..count]);
        while source.remaining() != 0 {
            to.file.write(io, &mut source)?;
        }
        return Ok(count);
    };
    let mut incoming = Incoming::new(ancillary::RIGHTS_BYTES);
    let count = from.receive(&mut from.untimed(io), &mut Sink::Monitor(room), Some(&mut incoming))?;
    incoming.control.retain(|message| matches!(message, socket::Control::Rights(_)));
    let (mut source, mut outgoing) =
        (Source::Monitor(&room[..count]), Outgoing { to: None, control: incoming.control });
    if count == 0 { Ok(0) } else { to.send(&mut to.untimed(io), &mut source, Some(&mut outgoing)) }
}
