//! The messages of memif 2.0, and the socket that carries them.

use alloc::format;
use alloc::string::String;
use core::mem::MaybeUninit;
use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::io::{Errno, IoSlice, IoSliceMut};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const VERSION: u16 = 0x0200;
const MESSAGE_BYTES: usize = 128;

/// Why a connection ends, in words for the user and the peer.
pub type Reason = String;

/// The part of a message behind its kind.
pub trait Body: FromBytes + IntoBytes + Immutable {
    const KIND: u16;
}

macro_rules! bodies {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(FromBytes, IntoBytes, Immutable)]
        #[repr(C, packed)]
        pub struct $name { $(pub $field: $type),* }

        impl Body for $name {
            const KIND: u16 = $kind;
        }
    )*};
}

bodies! {
    /// The server took the last message.
    1 Ack {}
    /// The server's greeting. Its limits on regions and rings are highest indices.
    2 Hello {
        name: [u8; 32], min_version: u16, max_version: u16, max_region: u16, max_rings: [u16; 2], max_log2_slots: u8
    }
    /// The client picks an interface. Mode 0 is Ethernet.
    3 Init { version: u16, id: u32, mode: u8, secret: [u8; 24], name: [u8; 32] }
    /// Comes with the region's file.
    4 AddRegion { index: u16, bytes: u64 }
    /// Comes with the ring's eventfd.
    5 AddRing { to_server: u16, index: u16, region: u16, offset: u32, log2_slots: u8, private_bytes: u16 }
    /// The client has said all.
    6 Connect { name: [u8; 32] }
    /// The server agrees.
    7 Connected { name: [u8; 32] }
    /// Kind side hangs up.
    8 Disconnect { code: u32, reason: [u8; 96] }
}

/// Text as a terminated field.
pub fn field<const N: usize>(text: &str) -> [u8; N] {
    let mut field = [0; N];
    field.iter_mut().zip(text.bytes().take(N - 1)).for_each(|(to, byte)| *to = byte);
    field
}

/// A message that was received.
pub struct Message {
    bytes: [u8; MESSAGE_BYTES],
    pub file: Option<OwnedFd>,
}

impl Message {
    /// The body, if the message is of that kind.
    pub fn body<T: Body>(&self) -> Option<T> {
        let (kind, rest) = u16::read_from_prefix(&self.bytes).ok()?;
        T::read_from_prefix(rest).ok().filter(|_| kind == T::KIND).map(|(body, _)| body)
    }

    /// The body, which must be of that kind.
    pub fn expect<T: Body>(&self) -> Result<T, Reason> {
        self.body().ok_or_else(|| "a memif message came out of order".into())
    }
}

/// A connection. It never blocks: a peer that does not read its messages is dropped.
pub struct Channel(pub OwnedFd);

impl Channel {
    pub fn send<T: Body>(&self, body: &T, file: Option<BorrowedFd>) -> Result<(), Reason> {
        let mut bytes = [0; MESSAGE_BYTES];
        bytes[..2].copy_from_slice(T::KIND.as_bytes());
        bytes[2..][..size_of::<T>()].copy_from_slice(body.as_bytes());
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
            .map(drop)
            .map_err(|errno| format!("cannot write to the peer: {errno}"))
    }

    /// The next message, if one is waiting.
    pub fn receive(&self) -> Result<Option<Message>, Reason> {
        let mut bytes = [0; MESSAGE_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC | RecvFlags::TRUNC;
        match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags).map(|got| got.bytes) {
            Ok(MESSAGE_BYTES) => {}
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Ok(0) | Err(Errno::CONNRESET) => return Err("the peer closed the connection".into()),
            Ok(_) => return Err("the peer does not speak memif".into()),
            Err(errno) => return Err(format!("cannot read from the peer: {errno}")),
        }
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let message = Message { bytes, file };
        match message.body::<Disconnect>() {
            Some(Disconnect { reason, .. }) => {
                let text = reason.split(|&byte| byte == 0).next().unwrap_or_default();
                Err(format!("the peer hung up: {}", text.escape_ascii()))
            }
            None => Ok(Some(message)),
        }
    }

    /// Tells the peer why the connection ends, if it still listens.
    pub fn hang_up(self, reason: &str) {
        _ = self.send(&Disconnect { code: 0, reason: field(reason) }, None);
    }
}
