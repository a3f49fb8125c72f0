//! The link, for the pod's later domains.
//!
//! Whoever holds a link can send any frame, so the link and the stacks stay in the first domain. Another domain's *frontend*
//! forwards calls on sockets to a *backend* there, through shared memory. No frame or header passes between the two.
//!
//! | File | Holds |
//! | --- | --- |
//! | `message` | What the two say |
//! | `ring`, `wire` | The memory that carries it, and the wake-ups |
//! | `backend` | The first domain's side, which trusts nothing that it reads |
//! | `frontend` | The other side |
//!
//! A connection with one holder is *streamed*. The backend sends a copy of the unread bytes and promises room, so reads
//! and writes need no answer. The bytes stay in the stack until the guest has read them, so the copy can be dropped at any
//! time. That happens when a second domain comes to hold the connection, and each read or write is then a call.

pub mod backend;
pub mod frontend;
mod message;
mod ring;
mod wire;
