//! Passing a guest's file to a process outside the pod.

use linux_raw_sys::general::O_NONBLOCK;
use sinter_machine::HostFd;
use sinter_machine::sys::file;

use crate::abi::Result;
use crate::abi::errno::{ENOBUFS, EOPNOTSUPP};
use crate::file::OpenFile;
use crate::net::{Call, Socket};

/// A host descriptor that stands for `open`.
pub fn export(call: &Call, open: &OpenFile) -> Result<HostFd> {
    if let Ok(socket) = Socket::of(open)
        && !socket.protocol.skips_kernel()
    {
        let host = socket.base.host(call.caller)?;
        host.share(open.flags() & O_NONBLOCK != 0)?;
        if host.is_stuck() {
            return Err(ENOBUFS.because("the kernel has not yet taken all that was sent on the socket"));
        }
        socket.protocol.share();
        return file::duplicate(host.descriptor());
    }
    let descriptor = open.file.host_fd().ok_or_else(|| EOPNOTSUPP.because("this file exists only inside the pod"))?;
    file::duplicate(descriptor)
}
