//! Files of the host: each process's view of the tree, paths, and open files.

mod cgroup;
mod changes;
mod code;
mod directories;
mod executable;
mod handover;
mod host_file;
pub mod locks;
mod lookup;
pub mod many;
mod own;
mod pressure;
mod stream;
mod synthetic;
mod walk;

pub use cgroup::{memory_limit_bytes, memory_room_bytes};
pub use code::{code_file, note_pod_start, reopen_code};
pub use directories::{Directories, Root, View, as_caller};
pub use executable::Executable;
pub use handover::{hand_over, open_both_ways};
pub use host_file::{HostFile, Kind, complete};
use linux_raw_sys::general::{
    O_CLOEXEC, O_CREAT, O_EXCL, O_LARGEFILE, O_NOCTTY, O_PATH, O_TRUNC, PROC_SUPER_MAGIC, S_IFMT,
};
pub use lookup::{Lookup, Overlay, host_directory};
pub use own::{
    by_descriptor, descriptor_field, descriptor_info, export_proc, host_proc, import_proc, is_monitor, of_process,
    open_descriptor_info, own_proc, path_of, read_all, read_of_process, read_proc, reopen, user_of,
};
use sinter_machine::HostFd;
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::io::{self, At};
pub use stream::{JobControl, set_job_control};
pub use synthetic::{Entry, Link, Node, Synthetic, check_mode};

use crate::abi::{Result, Stat};
use crate::file::{Description, File, OpenFile};
use crate::sched::host_call;

/// A file for a descriptor that was inherited, or received from outside the pod.
pub fn adopt(descriptor: HostFd) -> Result<OpenFile> {
    let flags = file::control(&descriptor, Control::GetFlags, 0)?;
    Ok(noted(Description::open(HostFile::new(descriptor), flags as u32)))
}

/// What `F_GETFL` gives for a file that was opened with `flags`.
fn status_flags(flags: u32) -> u32 {
    flags & !(O_CREAT | O_EXCL | O_NOCTTY | O_TRUNC | O_CLOEXEC) | if flags & O_PATH == 0 { O_LARGEFILE } else { 0 }
}

/// A description of a file that has been opened with `flags`.
pub fn describe(file: impl File, flags: u32) -> OpenFile {
    noted(Description::open(file, status_flags(flags)))
}

fn noted(open: OpenFile) -> OpenFile {
    open.file.host_fd().filter(|_| open.is_writable()).into_iter().for_each(code::note_writer);
    open
}

/// A space leads a session, so without this an open could give it a controlling terminal.
fn without_terminal(flags: u32) -> u32 {
    if flags & O_PATH == 0 { flags | O_NOCTTY } else { flags }
}

/// Reads at an offset, and returns how many bytes.
pub fn read_at(file: &HostFd, room: &mut [u8], offset: u64) -> Result<usize> {
    host_call(|| io::read(file, room, At { offset: Some(offset), flags: 0 }))
}

/// `fstat`.
pub fn stat(file: &HostFd) -> Result<Stat> {
    host_call(|| file::stat(file)).map(|words| zerocopy::transmute!(words))
}

/// What follows a path's last slash.
pub fn last_component(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// The `S_IF*` bits of a file.
pub fn type_of(stat: &Stat) -> u32 {
    stat.mode & S_IFMT
}

/// The `MS_*` flags of the mount that a file is on.
pub fn mount_flags(file: &HostFd) -> Result<u32> {
    const MOUNT_FLAGS: usize = 10;
    host_call(|| file::file_system(file)).map(|words| words[MOUNT_FLAGS] as u32)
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
