//! The part of a Unix socket that its peers hold.

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::mem;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use linux_raw_sys::net::{MSG_TRUNC, SOCK_STREAM};
use sinter_machine::sys::socket::{Control, Name};
use sinter_machine::{Lock, Once};

use super::flight::{self, Rights};
use super::inbox::{Delivery, Inbox, Label};
use crate::abi::{Events, Result};
use crate::identity::Caller;
use crate::net::transport::credentials::{Party, Sender};
use crate::net::{Incoming, Kind, Opt, Options, Outgoing, name, timestamp};
use crate::wait::WaitQueue;

/// A connection that has not been accepted.
pub struct Embryo {
    pub server: Arc<Endpoint>,
    pub client: Arc<Endpoint>,
    pub party: Party,
}

/// What a socket has while it listens.
pub struct Backlog {
    pub embryos: VecDeque<Embryo>,
    pub limit: usize,
    pub party: Party,
    /// Whether its clients must come through the kernel, because processes outside the pod may accept them.
    pub is_shared: bool,
}

/// Whom a datagram socket is connected to, and so the only one that may send to it.
#[derive(Clone, Default)]
pub enum Partner {
    #[default]
    None,
    Local(Weak<Endpoint>),
    Host,
}

pub struct Endpoint {
    pub inbox: Lock<Inbox>,
    pub queue: Arc<WaitQueue>,
    /// One of `SOCK_*`.
    pub style: u32,
    /// What follows the family in its name, once it has one.
    pub name: Once<Arc<[u8]>>,
    /// It comes before any inbox in the lock order, and after the descriptors in flight.
    pub backlog: Lock<Option<Backlog>>,
    /// It is held alone.
    pub partner: Lock<Partner>,
    /// Whether a datagram socket has ever connected to it, which Linux lists as being connected.
    pub was_chosen: AtomicBool,
    /// Whether it has been handed over to the kernel. Set under `inbox`.
    pub has_moved: AtomicBool,
    /// Whether it is a named datagram socket that another domain holds too, so that all senders must go through the
    /// kernel. Set under `inbox`.
    pub is_passed_out: AtomicBool,
    /// `net.unix.max_dgram_qlen` when it got its name, without which only its partner can send to it.
    pub most_datagrams: AtomicUsize,
    /// `SO_SNDBUF`.
    send_bytes: AtomicUsize,
    /// `SO_PASSCRED`, which makes it send credentials too.
    tells_sender: AtomicBool,
}

impl Endpoint {
    pub fn new(style: u32, queue: Arc<WaitQueue>) -> Arc<Self> {
        Arc::new(Self {
            inbox: Lock::default(),
            queue,
            style,
            name: Once::new(),
            backlog: Lock::default(),
            partner: Lock::default(),
            was_chosen: AtomicBool::new(false),
            has_moved: AtomicBool::new(false),
            is_passed_out: AtomicBool::new(false),
            most_datagrams: AtomicUsize::new(0),
            send_bytes: AtomicUsize::new(Options::default().get(Kind::UNIX, Opt::SendBuffer) as usize),
            tells_sender: AtomicBool::new(false),
        })
    }

    pub fn name_bytes(&self) -> &[u8] {
        self.name.get().map_or(&[], |name| name)
    }

    pub fn to_name(&self) -> Name {
        name::from_unix(self.name_bytes())
    }

    #[inline]
    pub fn send_bytes(&self) -> usize {
        self.send_bytes.load(Relaxed)
    }

    /// Whether it passes credentials and has no name, in which case Linux gives it one when it first reaches out.
    pub fn needs_name(&self) -> bool {
        self.tells_sender.load(Relaxed) && self.name.get().is_none()
    }

    pub fn configure(&self, options: &Options) {
        let send_bytes = options.get(Kind::UNIX, Opt::SendBuffer) as usize;
        let has_grown = self.send_bytes.swap(send_bytes, Relaxed) < send_bytes;
        self.tells_sender.store(options.is_on(Opt::PassCredentials), Relaxed);
        let timestamp = options.timestamp().filter(|_| self.style != SOCK_STREAM);
        let mut inbox = self.inbox.lock();
        inbox.wants_sender = options.is_on(Opt::PassCredentials);
        inbox.urgent.is_inline = options.is_on(Opt::UrgentInline);
        inbox.wants_time = timestamp;
        drop(inbox);
        if has_grown {
            self.queue.wake(Events::WRITABLE);
        }
    }

    /// The label for what this socket sends with these control messages.
    #[inline]
    pub fn label(&self, caller: &Caller, extra: Option<&mut Outgoing>) -> Result<Label> {
        let mut label = Label::default();
        if let Some(extra) = extra.filter(|extra| !extra.control.is_empty()) {
            label.sender = Sender::named_in(caller, &extra.control)?;
            if let Some(Control::Rights(files)) = extra.control.pop() {
                label.rights = Rights::new(caller, files)?;
            }
        }
        if self.tells_sender.load(Relaxed) {
            label.sender.get_or_insert_with(|| Sender::of(caller));
        }
        Ok(label)
    }

    /// Wakes the senders that a read made room for, and passes on what it got beside its bytes.
    #[inline]
    pub fn finish_read(&self, delivery: &mut Delivery, extra: Option<&mut Incoming>) {
        delivery.unblocked.iter().for_each(|queue| queue.wake(Events::WRITABLE));
        if let Some(extra) = extra {
            self.describe(delivery, extra);
        }
    }

    fn describe(&self, delivery: &mut Delivery, extra: &mut Incoming) {
        let label = &mut delivery.label;
        extra.flags |= if delivery.is_truncated { MSG_TRUNC } else { 0 };
        label.from.as_ref().inspect(|from| extra.from = name::from_unix(from));
        if let Some(time) = label.time_ns
            && let Some(kind) = self.inbox.lock().wants_time
        {
            extra.control.push(timestamp::message(kind, time));
        }
        if self.tells_sender.load(Relaxed) {
            extra.control.push(label.sender.unwrap_or(Sender::UNKNOWN).to_message());
        }
        let mut files = label.rights.land();
        if !delivery.copies.is_empty() {
            flight::await_collector();
            files = mem::take(&mut delivery.copies);
        }
        extra.control.extend((!files.is_empty()).then_some(Control::Rights(files)));
    }

    /// Lets nothing more in, and tells those who read it or wait to write to it.
    pub fn shut(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox.lock();
        inbox.is_shut = true;
        change(&mut inbox);
        inbox.reader.wake();
        let unblocked = inbox.unblock();
        drop(inbox);
        unblocked.iter().chain([&self.queue]).for_each(|queue| queue.wake_all());
    }

    /// Its socket is gone. Returns whether anything was left unread.
    pub fn die(&self) -> bool {
        let (mut had_unread, mut rights) = (false, Vec::new());
        let _successor = self.has_moved.load(Relaxed).then(|| self.inbox.lock().successor.take());
        self.shut(|inbox| (inbox.is_dead, had_unread, rights) = (true, !inbox.is_empty(), inbox.clear()));
        had_unread
    }

    /// Visits its inbox, and those of the connections that it has not accepted.
    fn each_inbox(&self, mut visit: impl FnMut(&mut Inbox)) {
        let backlog = self.backlog.lock();
        let embryos = backlog.iter().flat_map(|backlog| &backlog.embryos).map(|embryo| &*embryo.server);
        embryos.chain([self]).for_each(|endpoint| visit(&mut endpoint.inbox.lock()));
    }

    /// The files that would be received through it.
    pub fn held(&self) -> Vec<usize> {
        let mut keys = Vec::new();
        self.each_inbox(|inbox| keys.extend(inbox.rights().flat_map(|rights| Rights::keys(rights))));
        keys
    }

    /// Takes those files away.
    pub fn take_rights(&self) -> Vec<Rights> {
        let mut taken = Vec::new();
        self.each_inbox(|inbox| taken.extend(inbox.rights().map(mem::take)));
        taken
    }
}
