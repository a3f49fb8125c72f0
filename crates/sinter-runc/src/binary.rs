//! Keeps containers from writing to this program's file, which they can reach as `/proc/PID/exe` (CVE-2019-5736).

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{CWD, MemfdFlags, SealFlags, StatVfsMountFlags, fcntl_add_seals, fcntl_get_seals, fstatvfs};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use sinter::{Context, Result};

const OWN: &str = "/proc/self/exe";
const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW).union(SealFlags::SEAL);

/// Runs this command again from a file that cannot be written, unless it runs from one already.
pub fn protect() -> Result<()> {
    const STEP: &str = "cannot protect the runtime's program from the container";
    let mut own = File::open(OWN).context(STEP)?;
    let is_read_only = fstatvfs(&own).context(STEP)?.f_flag.contains(StatVfsMountFlags::RDONLY);
    if is_read_only || fcntl_get_seals(&own).is_ok_and(|seals| seals.contains(SEALS)) {
        // An exec names the process after the descriptor's number.
        return rustix::thread::set_name(c"sinter-runc").context(STEP);
    }
    let safe = read_only_mount().or_else(|_| sealed_copy(&mut own)).context(STEP)?;
    let mut words = std::env::args_os();
    let mut again = Command::new(format!("/proc/self/fd/{}", safe.as_raw_fd()));
    Err(again.arg0(words.next().unwrap_or_default()).args(words).exec()).context(STEP)
}

/// This shares the file's pages. Once the descriptor is closed the mount is in no namespace, so nobody can change it.
fn read_only_mount() -> io::Result<OwnedFd> {
    let mount = open_tree(CWD, OWN, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let change = libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (path, size) = (c"".as_ptr(), size_of_val(&change));
    // SAFETY: the kernel only reads the C string, and `size` bytes of `change`.
    let status =
        unsafe { libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), path, libc::AT_EMPTY_PATH, &change, size) };
    if status == 0 { Ok(mount) } else { Err(io::Error::last_os_error()) }
}

/// For a user who may not mount, or Linux before 5.12.
fn sealed_copy(own: &mut File) -> io::Result<OwnedFd> {
    let make = |more| rustix::fs::memfd_create("sinter-runc", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | more);
    let mut copy = File::from(match make(MemfdFlags::EXEC) {
        // Linux before 6.3 does not know the flag.
        Err(Errno::INVAL) => make(MemfdFlags::empty())?,
        other => other?,
    });
    io::copy(own, &mut copy)?;
    fcntl_add_seals(&copy, SEALS)?;
    Ok(copy.into())
}
