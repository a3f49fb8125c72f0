//! A UDP socket's place on the link. What the backend sends goes into the socket's own inbox.

use alloc::sync::Arc;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};

use sinter_machine::HostFd;
use sinter_tcp::{Datagram, Options};

use super::{Frontend, Socket};
use crate::abi::errno::{ECONNREFUSED, EMSGSIZE};
use crate::abi::{Events, Result};
use crate::net::Call;
use crate::net::bypass::inbox::Inbox;
use crate::net::bypass::proxy::message::{Change, Handle, Operation, Reply, Request};

/// The longest payloads, in IPv4 and IPv6.
const MOST_BYTES: [usize; 2] = [65_507, 65_527];

/// Dropping it gives up this domain's share in the port.
pub struct Datagrams {
    frontend: &'static Frontend,
    handle: Handle,
    slot: Arc<Slot>,
}

struct Slot {
    inbox: Arc<Inbox>,
    /// How many of the inbox's datagrams have come under this handle.
    unread: AtomicU32,
    is_ready: AtomicBool,
    has_lapsed: AtomicBool,
}

impl Socket for Slot {
    fn open(&self, _: &Reply) {}

    fn change(self: Arc<Self>, change: Change, payload: &[u8]) {
        let Inbox { mail, waiters } = &*self.inbox;
        match change {
            Change::Datagram { local, remote } => {
                self.unread.fetch_add(1, SeqCst);
                mail.lock().push(Datagram { local, remote, payload: payload.to_vec() });
                waiters.wake(Events::READABLE);
            }
            Change::Ready(is_ready) => {
                self.is_ready.store(is_ready, SeqCst);
                is_ready.then(|| waiters.wake(Events::READABLE));
            }
            Change::Refused => {
                mail.lock().error = Some(ECONNREFUSED);
                waiters.wake(Events::ERR);
            }
            Change::Lapsed | Change::Connection(_) => {
                self.is_ready.store(false, SeqCst);
                self.has_lapsed.store(true, SeqCst);
            }
        }
    }
}

impl Frontend {
    /// Has the link's datagrams for a host socket go to `inbox`, if there can be any.
    pub(in crate::net) fn bind(
        &'static self,
        (socket, address): (&HostFd, SocketAddr),
        inbox: &Arc<Inbox>,
    ) -> Result<Option<Datagrams>> {
        if !self.reaches(address) {
            return Ok(None);
        }
        let (unread, is_ready, has_lapsed) = Default::default();
        let slot = Arc::new(Slot { inbox: inbox.clone(), unread, is_ready, has_lapsed });
        let Some(handle) = self.claim(Request::Bind, socket, slot.clone())? else { return Ok(None) };
        Ok(Some(Datagrams { frontend: self, handle, slot }).inspect(Datagrams::follow_inbox))
    }
}

impl Datagrams {
    /// Tells the backend of the inbox's capacity and peer.
    pub fn follow_inbox(&self) {
        let mail = self.slot.inbox.mail.lock();
        self.frontend.put(self.handle, Operation::SetInbox { capacity: mail.capacity as u32, ends: mail.ends });
        drop(mail);
        self.frontend.wire.post();
    }

    /// Whether another holder has changed the socket's name, so that the link no longer serves it here.
    pub fn has_lapsed(&self) -> bool {
        self.slot.has_lapsed.load(SeqCst)
    }

    /// Whether a datagram waits that has to be [fetched](Datagrams::fetch).
    pub fn is_ready(&self) -> bool {
        self.frontend.wire.watch().is_err() || self.slot.is_ready.load(SeqCst)
    }

    /// Moves it to the inbox, unless another holder has taken it.
    pub fn fetch(&self) -> Result<()> {
        self.frontend.wire.watch()?;
        self.frontend.call(Request::On(self.handle, Operation::Fetch), None, None).map(drop)
    }

    /// A datagram has been taken from the inbox.
    pub fn note_read(&self) {
        if self.slot.unread.try_update(SeqCst, SeqCst, |unread| unread.checked_sub(1)).is_ok() {
            self.frontend.put(self.handle, Operation::Consume(1));
            self.frontend.wire.post();
        }
    }

    /// Hands a datagram to the backend, which counts it as dropped if it cannot leave.
    pub fn send(&self, call: &Call, from: IpAddr, to: SocketAddr, payload: &[u8], options: Options) -> Result<()> {
        if payload.len() > MOST_BYTES[usize::from(to.is_ipv6())] {
            return Err(EMSGSIZE);
        }
        let request = || Request::On(self.handle, Operation::SendTo { from, to, options });
        while !self.frontend.put_bytes(payload.len(), None, |room| room.put(payload).map(|()| request()))? {
            self.frontend.await_room(&call.caller.thread)?;
        }
        self.frontend.wire.post();
        Ok(())
    }

    /// Leaves the socket's later datagrams to the kernel, for all who hold it. It is dropped next.
    pub fn give_way(&self) {
        self.frontend.put(self.handle, Operation::GiveWay);
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        self.frontend.release(self.handle);
    }
}
