//! Control messages, and their layout in a buffer.

use alloc::vec::Vec;

use linux_raw_sys::net::{SCM_RIGHTS, SOL_SOCKET, cmsghdr};

use super::options::is_known_level;
use crate::errno::EINVAL;
use crate::{HostFd, Result};

/// The size of `cmsghdr`.
pub const CONTROL_HEADER_BYTES: usize = size_of::<cmsghdr>();
const SCM_PIDFD: u32 = 4;

/// A control message. `F` stands for an open file.
pub enum Control<F> {
    /// `SCM_RIGHTS`.
    Rights(Vec<F>),
    /// Any message that holds no descriptor.
    Plain {
        /// `cmsg_level`.
        level: u32,
        /// `cmsg_type`.
        kind: u32,
        /// What follows the header.
        data: Vec<u8>,
    },
}

/// The level, type and data of each message in a buffer. One with an impossible length gives `EINVAL` and ends it.
pub fn split_control(mut buffer: &[u8]) -> impl Iterator<Item = Result<(u32, u32, &[u8])>> {
    core::iter::from_fn(move || {
        let whole = core::mem::take(&mut buffer);
        let (length, rest) = whole.split_first_chunk()?;
        let (level, rest) = rest.split_first_chunk()?;
        let length = usize::from_ne_bytes(*length);
        let kind = u32::from_ne_bytes(*rest.first_chunk()?);
        let Some(data) = whole.get(CONTROL_HEADER_BYTES..length) else { return Some(Err(EINVAL)) };
        buffer = whole.get(length.next_multiple_of(8)..).unwrap_or_default();
        Some(Ok((u32::from_ne_bytes(*level), kind, data)))
    })
}

/// Appends a message and its padding.
pub fn append_control(buffer: &mut Vec<u8>, level: u32, kind: u32, data: &[u8]) {
    buffer.extend_from_slice(&(CONTROL_HEADER_BYTES + data.len()).to_ne_bytes());
    buffer.extend_from_slice(&level.to_ne_bytes());
    buffer.extend_from_slice(&kind.to_ne_bytes());
    buffer.extend_from_slice(data);
    buffer.resize(buffer.len().next_multiple_of(8), 0);
}

/// Lays messages out for the kernel. Those that could hold a host descriptor or a pointer are refused.
pub(super) fn encode(messages: &[Control<&HostFd>]) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    for message in messages {
        match message {
            Control::Rights(files) => {
                let numbers: Vec<u8> = files.iter().flat_map(|file| file.number().to_ne_bytes()).collect();
                append_control(&mut buffer, SOL_SOCKET, SCM_RIGHTS, &numbers);
            }
            &Control::Plain { level, kind, ref data }
                if is_known_level(level) && (level, kind) != (SOL_SOCKET, SCM_RIGHTS) =>
            {
                append_control(&mut buffer, level, kind, data);
            }
            Control::Plain { .. } => return Err(EINVAL.because("control messages of this level are not supported")),
        }
    }
    Ok(buffer)
}

/// Reads what the kernel has just written, and takes over the descriptors in it. A process's descriptor is closed.
pub(super) fn decode(buffer: &[u8]) -> Vec<Control<HostFd>> {
    let descriptors = |data: &[u8]| -> Vec<HostFd> {
        let numbers = data.as_chunks().0.iter().map(|number| i32::from_ne_bytes(*number));
        numbers.filter_map(|number| usize::try_from(number).ok()).map(HostFd::new).collect()
    };
    let mut messages = Vec::new();
    for (level, kind, data) in split_control(buffer).flatten() {
        match (level, kind) {
            (SOL_SOCKET, SCM_RIGHTS) => messages.push(Control::Rights(descriptors(data))),
            (SOL_SOCKET, SCM_PIDFD) => drop(descriptors(data)),
            _ => messages.push(Control::Plain { level, kind, data: data.to_vec() }),
        }
    }
    messages
}
