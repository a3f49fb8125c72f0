//! Passing a guest's file to a process outside the pod.
//!
//! A file of the host's goes as it is. For a pipe or a connection that exists only in the arena, the outsider gets one
//! end of a host pipe or socket pair, and threads of the monitor carry the bytes between that and the guest's file.
//! A pod that can have domains hands such a file over to the kernel instead.

use alloc::vec;

use linux_raw_sys::general::{O_NONBLOCK, S_IFIFO};
use linux_raw_sys::net::{AF_UNIX, SHUT_RD, SHUT_WR, SOCK_DGRAM};
use sinter_machine::HostFd;
use sinter_machine::sys::{file, io, socket};

use crate::abi::errno::EOPNOTSUPP;
use crate::abi::{Result, Sink, Source};
use crate::file::{Io, OpenFile};
use crate::fs;
use crate::identity::Caller;
use crate::net::{Call, Incoming, Outgoing, Socket, adopt, ancillary, namespace};
use crate::sched::Thread;

/// Enough for the longest packet that a Unix socket takes by default.
const RELAY_BYTES: usize = 256 << 10;

/// A host descriptor for `open`, which becomes the kernel's for all who hold it.
pub fn hand_over(call: &Call, open: &OpenFile) -> Result<HostFd> {
    give_to_kernel(call, open)?;
    pass(call, open, false)
}

fn give_to_kernel(call: &Call, open: &OpenFile) -> Result<()> {
    match Socket::of(open) {
        Ok(own) => own.protocol.hand_over(&own.base, call),
        Err(_) => fs::hand_over(open),
    }
}

/// A host descriptor that stands for `open`.
pub fn export(call: &Call, open: &OpenFile) -> Result<HostFd> {
    if !namespace::hands_over() {
        return pass(call, open, true);
    }
    if let Some(event_file) = call.origin.and_then(|origin| origin.export_event_file(open)) {
        return event_file;
    }
    give_to_kernel(call, open)?;
    // The kernel cannot be given the bytes that a peer has left in a channel.
    let has_channel = Socket::of(open).is_ok_and(|own| own.base.existing_host().is_some_and(|it| it.end.has_channel()));
    pass(call, open, has_channel)
}

fn pass(call: &Call, open: &OpenFile, may_relay: bool) -> Result<HostFd> {
    let is_nonblocking = open.flags() & O_NONBLOCK != 0;
    match (Socket::of(open), open.file.host_fd()) {
        (Ok(own), _)
            if !own.protocol.skips_kernel() && own.base.existing_host().is_none_or(|it| it.leave_channel()) =>
        {
            let host = own.base.host(call.caller)?;
            host.share(is_nonblocking)?;
            own.protocol.share();
            file::duplicate(host.descriptor())
        }
        (Ok(own), _) if may_relay && own.base.kind.style != SOCK_DGRAM => {
            let [near, far] = call.on_host(|| socket::pair(AF_UNIX, own.base.kind.style, 0))?;
            socket::set_nonblocking(&far, is_nonblocking)?;
            let near = adopt(near)?;
            start_relay(call.caller, open.clone(), near.clone())?;
            start_relay(call.caller, near, open.clone()).map(|()| far)
        }
        (Err(_), Some(descriptor)) => file::duplicate(descriptor),
        (Err(_), None)
            if may_relay && fs::type_of(&open.file.stat()?) == S_IFIFO && open.is_readable() != open.is_writable() =>
        {
            let [reader, writer] = call.on_host(io::pipe)?;
            let far = match open.is_readable() {
                true => start_relay(call.caller, open.clone(), adopt(writer)?).map(|()| reader),
                false => start_relay(call.caller, adopt(reader)?, open.clone()).map(|()| writer),
            }?;
            socket::set_nonblocking(&far, is_nonblocking).map(|()| far)
        }
        _ => fs::open_both_ways(open)
            .unwrap_or_else(|| Err(EOPNOTSUPP.because("this kind of file exists only inside the pod"))),
    }
}

fn start_relay(sender: &Caller, from: OpenFile, to: OpenFile) -> Result<()> {
    let thread = Thread::new();
    let caller = sender.on(thread.clone());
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
