//! Handing a Unix connection over to the kernel, with the messages and the files that wait in it.
//!
//! Lock order: the two inboxes, by address.

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::net::{
    AF_UNIX, MSG_DONTWAIT, MSG_NOSIGNAL, SHUT_WR, SO_SNDBUF, SOCK_DGRAM, SOCK_STREAM, SOL_SOCKET,
};
use sinter_machine::HostFd;
use sinter_machine::sys::socket::{self, Bytes, Control};

use super::names::{Binding, Way};
use crate::abi::errno::{EBUSY, EPERM, ESRCH};
use crate::abi::{Events, Result, Source};
use crate::file::OpenFile;
use crate::identity;
use crate::net::handover::send_again;
use crate::net::transport::credentials::Sender;
use crate::net::transport::host::{HostSocket, export};
use crate::net::transport::local::unix::endpoint::Endpoint;
use crate::net::transport::local::unix::inbox::Label;
use crate::net::{Base, Call, Kind};
use crate::observe::Role;
use crate::sched::host_call;

/// How deep sockets that wait in sockets are followed, which also ends a cycle.
const MOST_DEPTH: usize = 4;
/// How often files may come that were not there at the last look.
const MOST_LOOKS: usize = 64;

/// The threads that are handing over files which wait in a socket, once for each level.
static NESTED: sinter_machine::Lock<Vec<usize>> = sinter_machine::Lock::new(Vec::new());

fn export_waiting(call: &Call, file: &OpenFile) -> Result<HostFd> {
    let (own, mut nested) = (Arc::as_ptr(&call.caller.thread).addr(), NESTED.lock());
    if nested.iter().filter(|&&thread| thread == own).count() >= MOST_DEPTH {
        return Err(EBUSY.because("sockets wait to be received through each other"));
    }
    nested.push(own);
    drop(nested);
    let event_file = call.origin.and_then(|origin| origin.export_event_file(file));
    let outcome = event_file.unwrap_or_else(|| export::hand_over(call, file));
    let mut nested = NESTED.lock();
    nested.iter().position(|&thread| thread == own).inspect(|&index| _ = nested.swap_remove(index));
    outcome
}

/// Has each of `sockets` carry on for that one of `ends`. An end without one has not been accepted, and never will be.
pub(super) fn hand_over(call: &Call, ends: [&Endpoint; 2], sockets: [Option<HostFd>; 2]) -> Result<()> {
    let (style, mut exported) = (ends[0].style, Vec::<(OpenFile, HostFd)>::new());
    for _ in 0..MOST_LOOKS {
        let is_ascending = core::ptr::from_ref(ends[0]) < ends[1];
        let first = ends[usize::from(!is_ascending)].inbox.lock();
        let second = ends[usize::from(is_ascending)].inbox.lock();
        let mut inboxes = if is_ascending { [first, second] } else { [second, first] };
        if ends[0].has_moved.load(SeqCst) {
            return Ok(());
        }
        if inboxes.iter().any(|inbox| inbox.has_marks()) {
            return Err(EBUSY.because("a connection has urgent data"));
        }
        let messages = [inboxes[0].messages(style == SOCK_STREAM)?, inboxes[1].messages(style == SOCK_STREAM)?];
        let find = |file: &OpenFile| exported.iter().find(|(own, _)| Arc::ptr_eq(own, file)).map(|(_, host)| host);
        let files = messages.iter().flatten().flat_map(|(_, files)| files);
        let new: Vec<_> = files.filter(|file| find(file).is_none()).cloned().collect();
        if !new.is_empty() {
            drop(inboxes);
            new.into_iter().try_for_each(|file| export_waiting(call, &file).map(|host| exported.push((file, host))))?;
            continue;
        }

        let fill = |own: usize, socket: &HostFd| {
            socket::set_int(socket, SOL_SOCKET, SO_SNDBUF, i32::MAX)?;
            messages[own ^ 1]
                .iter()
                .try_for_each(|(bytes, files)| send_again(socket, bytes, files.iter().filter_map(find).collect()))?;
            socket::set_int(socket, SOL_SOCKET, SO_SNDBUF, (ends[own].send_bytes() / 2) as i32)?;
            if inboxes[own ^ 1].is_shut && style != SOCK_DGRAM { socket::shutdown(socket, SHUT_WR) } else { Ok(()) }
        };
        let filled =
            sockets.iter().enumerate().try_for_each(|(own, socket)| socket.iter().try_for_each(|it| fill(own, it)));
        if let Err(errno) = filled {
            drop(inboxes);
            return Err(errno);
        }
        let mut left = Vec::new();
        for ((end, inbox), socket) in ends.into_iter().zip(&mut inboxes).zip(sockets) {
            let kind = Kind { domain: AF_UNIX, style, protocol: 0 };
            let host = socket.map(|socket| HostSocket::new(socket, kind, end.queue.clone()));
            host.as_ref().inspect(|host| host.explain(Role::Client, "another domain has come to hold the connection"));
            left.push((inbox.clear(), inbox.unblock(), host.clone()));
            inbox.successor = host.filter(|_| !inbox.is_dead).map(|host| host as _);
            inbox.reader.wake();
            end.has_moved.store(true, SeqCst);
        }
        drop(inboxes);
        for (end, (_, blocked, host)) in ends.into_iter().zip(left) {
            // Whoever meets a failure here arms the socket again.
            let _ = host.map(|host| host.introduce());
            blocked.iter().chain([&end.queue]).for_each(|queue| queue.wake_all());
        }
        return Ok(());
    }
    Err(EBUSY.because("files keep coming over a connection"))
}

/// Sends the datagrams that wait for a named socket again, through the kernel, and has later ones take that way. Those
/// that the kernel refuses stay where they are.
pub(super) fn pass_out(call: &Call, own: &Endpoint, binding: &Binding) -> Result<()> {
    let mut inbox = own.inbox.lock();
    own.is_passed_out.store(true, SeqCst);
    let (mut waiting, blocked) = (VecDeque::new(), inbox.unblock());
    while let Ok(Some(datagram)) = inbox.pop_datagram() {
        waiting.push_back(datagram);
    }
    drop(inbox);
    blocked.iter().for_each(|queue| queue.wake(Events::WRITABLE));
    while let Some((bytes, label)) = waiting.front()
        && binding.way_to(own, call).and_then(|way| send_datagram_again(call, &way, bytes, label)).is_ok()
    {
        waiting.pop_front();
    }
    if waiting.is_empty() {
        return Ok(());
    }
    for (bytes, mut label) in waiting {
        let put_back = own.inbox.lock().put_datagram(&mut Source::Monitor(&bytes), &mut label);
        put_back?;
    }
    own.queue.wake(Events::READABLE);
    Err(EBUSY.because("the kernel does not take the datagrams that wait in a socket"))
}

fn send_datagram_again(call: &Call, way: &Way, bytes: &[u8], label: &Label) -> Result<()> {
    let files = label.rights.copy().iter().map(|file| export_waiting(call, file)).collect::<Result<Vec<_>>>()?;
    let mut control = Vec::from_iter((!files.is_empty()).then(|| Control::Rights(files.iter().collect())));
    control.extend(label.sender.map(Sender::to_message));
    let named = label.from_host.as_ref().and_then(Weak::upgrade);
    host_call(|| {
        identity::assume_pod()?;
        let sender = named.map_or_else(|| socket::open(AF_UNIX, SOCK_DGRAM, 0).map(Arc::new), Ok)?;
        let send = |control: &[_]| {
            way.follow(|to| {
                socket::send(&sender, Bytes::Monitor(bytes), Some(to), control, MSG_DONTWAIT | MSG_NOSIGNAL)
            })
        };
        match send(&control) {
            // The pod may not name that sender, or the sender has ended.
            Err(EPERM | ESRCH) if label.sender.is_some() => send(&control[..control.len() - 1]),
            sent => sent,
        }
        .map(drop)
    })
}

/// Whether the endpoint has been handed over. Its socket then goes over to the successor.
#[inline]
pub(super) fn follow(own: &Endpoint, base: &Base) -> bool {
    let has_moved = own.has_moved.load(SeqCst);
    if has_moved && !base.is_on_host() {
        let successor = own.inbox.lock().successor.clone();
        successor.and_then(|it| it.downcast().ok()).into_iter().for_each(|host| base.give_way_to(host));
    }
    has_moved
}
