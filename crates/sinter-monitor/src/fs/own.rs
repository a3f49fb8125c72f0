//! The monitor's own use of the host's `/proc`, which it reaches whatever root a worker has.

use alloc::ffi::CString;
use alloc::format;
use alloc::vec::Vec;

use linux_raw_sys::general::{O_DIRECTORY, O_NOFOLLOW, O_PATH};
use sinter_machine::sys::file;
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::path::{self, How, Name};
use sinter_machine::{HostFd, Once};

use crate::abi::Result;
use crate::abi::errno::{EACCES, EINVAL, ENOENT};
use crate::identity;
use crate::sched::host_call;

/// The host's `/proc`. It is first asked for before any worker has changed its root.
pub fn host_proc() -> Result<&'static HostFd> {
    static PROC: Once<Result<HostFd>> = Once::new();
    let opened = PROC.get_or_init(|| path::open_absolute(c"/proc", O_PATH | O_DIRECTORY));
    opened.as_ref().map_err(|errno| errno.because("the pod was started without /proc"))
}

/// Gives `call` a name that leads to `file` itself, even if that is a symbolic link, when its last link is followed.
pub fn by_descriptor<T>(file: &HostFd, call: impl FnOnce(Name) -> Result<T>) -> Result<T> {
    call((host_proc()?, &CString::new(format!("thread-self/fd/{}", file.number())).map_err(|_| EINVAL)?))
}

/// Opens a file anew, with the calling worker's credentials.
pub fn reopen(file: &HostFd, how: How) -> Result<HostFd> {
    let flags = super::without_terminal(how.flags as u32) & !O_NOFOLLOW;
    by_descriptor(file, |name| path::open(name, How { flags: flags.into(), mode: how.mode, resolve: 0 }))
}

/// A file's path from the calling worker's root.
pub fn path_of(file: &HostFd) -> Result<Vec<u8>> {
    by_descriptor(file, path::read_link)
}

/// Whether a directory of a proc file system belongs to a host thread of this pod, in whatever pid namespace.
///
/// Those threads alone hold a certain file. Whoever may not see a process's descriptors may not open its memory either.
pub fn is_monitor(directory: &HostFd) -> Result<bool> {
    static MARKER: Once<HostFd> = Once::new();
    let marker = match MARKER.get() {
        Some(marker) => marker,
        None => file::create_in_memory(c"sinter", 0).map(|fresh| MARKER.get_or_init(|| fresh))?,
    };
    let name = CString::new(format!("fd/{}", marker.number())).map_err(|_| EINVAL)?;
    match path::stat((directory, &name), 0) {
        Ok(found) => Ok(found[..2] == file::stat(marker)?[..2]),
        Err(ENOENT | EACCES) => Ok(false),
        Err(errno) => Err(errno),
    }
}

/// The whole of a file of the kernel's making.
pub fn read_all(name: Name) -> Result<Vec<u8>> {
    const STEP_BYTES: usize = 16 << 10;
    let (file, mut text) = (path::open(name, How::default())?, Vec::new());
    loop {
        let filled = text.len();
        text.resize(filled + STEP_BYTES, 0);
        let count = io::read(&file, &mut text[filled..], At::default())?;
        text.truncate(filled + count);
        if count == 0 {
            return Ok(text);
        }
    }
}

/// The whole of a file under the host's `/proc`, as the pod itself may read it.
pub fn read_proc(path: &str) -> Result<Vec<u8>> {
    let path = CString::new(path).map_err(|_| EINVAL)?;
    host_call(|| identity::assume_pod().and_then(|()| read_all((host_proc()?, &path))))
}

/// What the host's `fdinfo` says of a descriptor.
pub fn descriptor_info(file: &HostFd) -> Result<Vec<u8>> {
    read_proc(&format!("thread-self/fdinfo/{}", file.number()))
}
