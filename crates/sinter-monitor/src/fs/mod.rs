//! Files of the host: each process's view of the tree, the paths that the host can be left to resolve, and open files.
//!
//! A path that may lead into a process's directory in `/proc` is not resolved here, but by `procfs`.

mod directories;
mod executable;
mod host_file;
mod own;
mod stream;

pub use directories::{Directories, Root, View, as_caller};
pub use executable::Executable;
pub use host_file::{HostFile, Kind};
use linux_raw_sys::general::{PROC_SUPER_MAGIC, S_IFMT};
pub use own::{by_descriptor, is_monitor, path_of, reopen};
use sinter_machine::HostFd;
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::io::{self, At};
pub use stream::{JobControl, set_job_control};

use crate::abi::{Result, Stat};
use crate::file::{Description, OpenFile};
use crate::sched::host_call;

/// A file for a descriptor that was inherited, or received from outside the pod.
pub fn adopt(descriptor: HostFd) -> Result<OpenFile> {
    let flags = file::control(&descriptor, Control::GetFlags, 0)?;
    Ok(Description::open(HostFile::new(descriptor), flags as u32))
}

/// Reads at an offset, and returns how many bytes.
pub fn read_at(file: &HostFd, room: &mut [u8], offset: u64) -> Result<usize> {
    host_call(|| io::read(file, room, At { offset: Some(offset), flags: 0 }))
}

/// `fstat`.
pub fn stat(file: &HostFd) -> Result<Stat> {
    host_call(|| file::stat(file)).map(|words| zerocopy::transmute!(words))
}

/// The `S_IF*` bits of a file.
pub fn type_of(stat: &Stat) -> u32 {
    stat.mode & S_IFMT
}

/// The major and minor number of a device.
pub fn split_device(device: u64) -> (u32, u32) {
    ((device >> 8 & 0xfff) as u32, (device & 0xff | device >> 12 & 0xf_ff00) as u32)
}

/// False for most files outside a proc file system, and for none inside: it has no device, and blocks of 1 KiB.
pub fn may_be_in_proc(major: u32, block_size: i64) -> bool {
    major == 0 && block_size == 1024
}

/// Whether `file`, of which this is the `stat`, is in a proc file system.
pub fn is_in_proc(file: &HostFd, stat: &Stat) -> Result<bool> {
    Ok(may_be_in_proc(split_device(stat.device).0, stat.block_size)
        && file::file_system(file)?[0] == u64::from(PROC_SUPER_MAGIC))
}
