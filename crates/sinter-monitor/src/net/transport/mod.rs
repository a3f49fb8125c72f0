//! The ways that a socket's bytes can travel, and what those ways share.
//!
//! | Transport | Carries bytes |
//! | --- | --- |
//! | [`local`] | Between two sockets of the pod, in the monitor's memory |
//! | [`host`] | Through the kernel, or through a [channel](host::shared) once the kernel has made the connection |
//! | [`bypass`] | Through the pod's own TCP stack and link |
//!
//! No transport imports another. The sockets above this module choose between them.

pub mod bypass;
pub(super) mod host;
pub(super) mod local;

pub mod ancillary;
pub(super) mod call;
pub(super) mod credentials;
pub(super) mod name;
pub(super) mod namespace;
pub(super) mod opening;
pub(super) mod origin;
pub(super) mod status;
pub(super) mod stream;
pub(super) mod timestamp;
pub(super) mod urgent;
