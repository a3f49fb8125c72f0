//! Tells a service manager how the pod is: sd_notify(3).

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::Context;
use crate::text::say;

/// Names the manager's socket. Programs do not get it, since the pod speaks for them all.
pub const VARIABLE: &str = "NOTIFY_SOCKET";

/// Sends a state such as `READY=1`, if a manager listens.
pub fn send(state: &str) {
    let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty()) else { return };
    let address = path
        .as_bytes()
        .strip_prefix(b"@")
        .map_or_else(|| SocketAddr::from_pathname(&path), SocketAddr::from_abstract_name);
    let sent = address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address));
    if let Err(error) = sent.context(format_args!("cannot send {state} to ${VARIABLE}")) {
        say(error);
    }
}
