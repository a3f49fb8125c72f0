//! The socket calls.

pub mod connections;
pub mod messages;

use alloc::ffi::CString;

use linux_raw_sys::general::AT_FDCWD;
use sinter_machine::HostFd;

use crate::abi::errno::EINVAL;
use crate::abi::{Address, Fd, Result};
use crate::file::OpenFile;
use crate::fs::Lookup;
use crate::host::StandIn;
use crate::net::{Call, Name, Origin};
use crate::process::{Task, domain};
use crate::procfs;

/// Reads a socket address of the length that the guest gives.
pub fn read_name(address: Address, length: i32) -> Result<Name> {
    let mut bytes = [0; Name::MAX_BYTES];
    let bytes = bytes.get_mut(..length as usize).ok_or_else(|| EINVAL.because("no address has this length"))?;
    address.read_into(bytes).map(|()| Name::new(&[bytes]))
}

/// Writes as much of a name as fits in the room whose size is at `length`, and there its whole size.
fn write_name(name: &Name, room: Address, length: Address) -> Result<()> {
    let (bytes, size) = (name.as_bytes(), usize::try_from(length.read::<i32>()?).map_err(|_| EINVAL)?);
    room.write(&bytes[..bytes.len().min(size)])?;
    length.write(&(bytes.len() as i32))
}

impl Origin for Task {
    fn lookup(&self, path: CString) -> Result<Lookup<'_>> {
        procfs::lookup(self, Fd(AT_FDCWD), path, 0)
    }

    fn standin(&self) -> &StandIn {
        &self.process.standin
    }

    fn export_event_file(&self, open: &OpenFile) -> Option<Result<HostFd>> {
        domain::export_event_file(self, open)
    }
}

/// Lets a call on a Unix socket resolve a path, and use the stand-in.
#[inline]
fn with_origin<'a>(task: &'a Task, mut call: Call<'a>) -> Call<'a> {
    call.origin = Some(task);
    call
}
