//! What comes to a door, or in answer to an offer. Anybody may have sent it, so it never leaves a call of the
//! [quarantine](super::quarantine) unchecked.

use alloc::vec::Vec;

use linux_raw_sys::net::{SCM_CREDENTIALS, SOL_SOCKET};
use sinter_channel::handshake::MESSAGE_BYTES;
use sinter_machine::HostFd;
use sinter_machine::sys::socket::{self, Control, Name, Receipt, Room};
use zerocopy::FromBytes;

use crate::abi::Result;
use crate::identity;

/// For the sender's credentials and an answer's five descriptors.
const CONTROL_BYTES: usize = 72;

pub(super) struct Message {
    pub bytes: Vec<u8>,
    pub files: Vec<HostFd>,
    /// The user, as the kernel gives it.
    pub sender: u32,
}

impl Message {
    /// Takes the next one, and leaves the worker with the pod's credentials.
    pub fn receive(socket: &HostFd) -> Result<Self> {
        identity::assume_pod()?;
        let mut receipt = Receipt { from: Name::NONE, control_room: CONTROL_BYTES, control: Vec::new(), flags: 0 };
        let mut room = [0; MESSAGE_BYTES + 1];
        let count = socket::receive(socket, Room::Monitor(&mut room), Some(&mut receipt), 0)?;
        let mut message = Self { bytes: room[..count].to_vec(), files: Vec::new(), sender: u32::MAX };
        for control in receipt.control {
            match control {
                Control::Rights(files) => message.files = files,
                Control::Plain { level: SOL_SOCKET, kind: SCM_CREDENTIALS, data } => {
                    message.sender = <[u32; 2]>::read_from_prefix(&data).map_or(u32::MAX, |([_, user], _)| user);
                }
                Control::Plain { .. } => {}
            }
        }
        Ok(message)
    }
}
