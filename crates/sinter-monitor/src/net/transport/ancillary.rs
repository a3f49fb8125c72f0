//! Control messages as a guest reads and writes them.

use alloc::vec::Vec;

use linux_raw_sys::net::{
    MSG_CMSG_CLOEXEC, MSG_CTRUNC, SCM_CREDENTIALS, SCM_RIGHTS, SO_MARK, SO_PRIORITY, SO_TIMESTAMPING_NEW,
    SO_TIMESTAMPING_OLD, SOL_SOCKET,
};
use sinter_machine::sys::socket::{CONTROL_HEADER_BYTES, Control, append_control, split_control};

use crate::abi::errno::{EINVAL, ENOBUFS, EOPNOTSUPP};
use crate::abi::{Address, Fd, Result};
use crate::file::{Descriptors, OpenFile};
use crate::net::{Call, Incoming, Outgoing};

/// The most bytes of control messages in one call (Linux's default `net.core.optmem_max`).
pub const MOST_BYTES: usize = 128 << 10;
/// The most descriptors in one message (`SCM_MAX_FD`).
const MOST_RIGHTS: usize = 253;
/// Room for that many, and for credentials.
pub(in crate::net) const RIGHTS_BYTES: usize = 4 * MOST_RIGHTS + 64;

/// Reads the messages of a `sendmsg`. All its descriptors come out as one message.
pub fn read(files: &Descriptors, buffer: Address, length: usize) -> Result<Vec<Control<OpenFile>>> {
    if length >= MOST_BYTES {
        return Err(ENOBUFS.because("the control messages are too long"));
    }
    let (mut messages, mut rights) = (Vec::new(), Vec::new());
    for message in split_control(&buffer.read_bytes(length)?) {
        match message? {
            (SOL_SOCKET, SCM_RIGHTS, data) => {
                let numbers = data.as_chunks().0;
                if rights.len() + numbers.len() > MOST_RIGHTS {
                    return Err(EINVAL.because("more than 253 descriptors"));
                }
                for number in numbers {
                    rights.push(files.get_any(Fd(i32::from_ne_bytes(*number)))?);
                }
            }
            (level, kind, data) => messages.push(Control::Plain { level, kind, data: data.to_vec() }),
        }
    }
    messages.extend((!rights.is_empty()).then_some(Control::Rights(rights)));
    Ok(messages)
}

/// Refuses what Linux's `sock_cmsg_send` refuses, and what only the kernel's TCP can do. The rest chooses a route or a
/// queue, or means nothing to TCP.
pub(in crate::net) fn check_for_tcp(extra: Option<&Outgoing>) -> Result<()> {
    extra.iter().flat_map(|extra| &extra.control).try_for_each(|message| match *message {
        Control::Plain { level: SOL_SOCKET, kind, .. } => match kind {
            SCM_CREDENTIALS | SO_MARK | SO_PRIORITY => Ok(()),
            SO_TIMESTAMPING_OLD | SO_TIMESTAMPING_NEW => Err(EOPNOTSUPP.because("the connection has no error queue")),
            _ => Err(EINVAL.because("TCP has no such control message")),
        },
        _ => Ok(()),
    })
}

/// Writes as much of the messages of a `recvmsg` as fits, and returns how many bytes that takes.
pub fn write(call: &Call, files: &Descriptors, incoming: &mut Incoming, buffer: Address) -> usize {
    let mut used = 0;
    for message in core::mem::take(&mut incoming.control) {
        let (place, room) = (buffer.plus(used), incoming.control_room - used);
        let (bytes, is_whole) = match (message, room.checked_sub(CONTROL_HEADER_BYTES)) {
            (_, None) => (0, false),
            (Control::Rights(rights), Some(room)) => install(call, files, rights, place, room / 4),
            (Control::Plain { level, kind, data }, Some(room)) => {
                (put(place, level, kind, &data[..data.len().min(room)]).unwrap_or(0), data.len() <= room)
            }
        };
        used += bytes.min(room);
        if !is_whole {
            incoming.flags |= MSG_CTRUNC;
        }
    }
    used
}

/// Writes one message, and returns its size with the padding.
fn put(place: Address, level: u32, kind: u32, data: &[u8]) -> Result<usize> {
    let mut bytes = Vec::new();
    append_control(&mut bytes, level, kind, data);
    place.write(&bytes[..CONTROL_HEADER_BYTES + data.len()]).map(|()| bytes.len())
}

/// Gives numbers to the first `most` files, and closes the rest. Returns the message's size, and whether it has all.
fn install(call: &Call, files: &Descriptors, rights: Vec<OpenFile>, place: Address, most: usize) -> (usize, bool) {
    let give_number = |file: &OpenFile| files.install(call.caller, file.clone(), call.has(MSG_CMSG_CLOEXEC)).ok();
    let numbers: Vec<Fd> = rights.iter().take(most).map_while(give_number).collect();
    let data: Vec<u8> = numbers.iter().flat_map(|fd| fd.0.to_ne_bytes()).collect();
    match (!numbers.is_empty()).then(|| put(place, SOL_SOCKET, SCM_RIGHTS, &data)) {
        Some(Ok(bytes)) => (bytes, numbers.len() == rights.len()),
        _ => {
            numbers.into_iter().for_each(|fd| drop(files.remove(fd)));
            (0, false)
        }
    }
}
