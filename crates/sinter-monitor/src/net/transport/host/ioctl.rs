//! The ioctls that a host socket answers: its counts, and the machine's interfaces.

use alloc::vec;

use linux_raw_sys::ioctl::{FIONREAD, TIOCOUTQ};
use sinter_machine::sys::socket::{self, INTERFACE_REQUEST_BYTES};

use super::HostSocket;
use super::shared::{self, SIOCOUTQNSD};
use crate::abi::errno::ENOTTY;
use crate::abi::{Address, Result};
use crate::fs;
use crate::identity::Caller;
use crate::net::transport::urgent::SIOCATMARK;

const SIOCGIFCONF: u32 = 0x8912;

impl HostSocket {
    /// The answer to `FIONREAD` or one of its kin.
    pub fn count(&self, request: u32) -> Result<usize> {
        shared::count(self, request)
    }

    /// The same, of the kernel's socket alone.
    pub fn kernel_count(&self, request: u32) -> Result<usize> {
        let mut count = [0; 4];
        socket::ioctl(self.descriptor(), request, &mut count).map(|_| u32::from_ne_bytes(count) as usize)
    }
}

/// Passes an ioctl on, with a copy of its argument.
pub fn ioctl(host: &HostSocket, caller: &Caller, request: u32, argument: Address) -> Result<usize> {
    if request == SIOCGIFCONF {
        return list_interfaces(host, argument).map(|()| 0);
    }
    if matches!(request, FIONREAD | TIOCOUTQ | SIOCOUTQNSD | SIOCATMARK) {
        // Anyone may ask these, so the worker need not take on the caller's credentials.
        return argument.write(&(host.count(request)? as u32)).map(|()| 0);
    }
    let size = socket::ioctl_bytes(request).ok_or(ENOTTY)?;
    let before = if size < INTERFACE_REQUEST_BYTES { None } else { Some(argument.read_bytes(size)?) };
    let mut value = before.clone().unwrap_or_else(|| vec![0; size]);
    let descriptor = host.descriptor();
    let result = fs::as_caller(caller, None, || socket::ioctl(descriptor, request, &mut value))?;
    if before.as_ref() != Some(&value) {
        argument.write(&value[..])?;
    }
    Ok(result)
}

fn list_interfaces(host: &HostSocket, argument: Address) -> Result<()> {
    let [length, buffer]: [usize; 2] = argument.read()?;
    let mut used = socket::interface_list(host.descriptor(), None)?;
    if buffer != 0 {
        let mut room = vec![0; used.min((length as i32).max(0) as usize)];
        used = if room.is_empty() { 0 } else { socket::interface_list(host.descriptor(), Some(&mut room))? };
        Address(buffer).write(&room[..used.min(room.len())])?;
    }
    argument.write(&(used as i32))
}
