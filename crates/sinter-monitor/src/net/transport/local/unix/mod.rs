//! Unix sockets with both ends in the pod. Each has an inbox, into which its peers write directly.

pub mod endpoint;
pub mod flight;
pub mod inbox;
