//! Unix sockets.
//!
//! Between two sockets of the pod, messages take the local transport. A name is bound on the host too: that makes the file,
//! settles who may have it, and lets processes outside the pod connect and send.

mod alias;
mod datagram;
mod handover;
mod listing;
mod names;
mod stream;

use alloc::sync::Arc;

pub(super) use alias::Alias;
pub(super) use datagram::UnixDatagram;
pub use listing::{Listed, State, list};
pub(super) use stream::UnixStream;

use super::Socket;
use super::transport::local::unix::endpoint::Endpoint;
use crate::file::OpenFile;

/// The endpoint of a file that is a Unix socket of the pod.
pub(super) fn endpoint_of(file: &OpenFile) -> Option<&Arc<Endpoint>> {
    let stream = file.downcast::<Socket<UnixStream>>().map(|socket| &socket.protocol.own);
    stream.or_else(|| file.downcast::<Socket<UnixDatagram>>().map(|socket| &socket.protocol.own))
}
