//! Turning Linux's busy polling on for a server that is running, without the sysctls, which hold for the whole machine.

use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::check;

/// From linux/eventpoll.h.
const EPIOCSPARAMS: libc::Ioctl = 0x4008_8a01;
/// Longer than any pause between two requests, so that the server never sleeps under load.
const POLL_US: u32 = 1000;

/// Has every epoll instance of these processes poll its sockets' device before it sleeps.
pub fn enable(pids: &[libc::pid_t]) -> Result<()> {
    let mut count = 0;
    for &pid in pids {
        let process = descriptor(libc::SYS_pidfd_open, pid, 0)?;
        for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
            let entry = entry?;
            if fs::read_link(entry.path()).is_ok_and(|target| target == Path::new("anon_inode:[eventpoll]")) {
                let number = entry.file_name().to_string_lossy().parse()?;
                let epoll = descriptor(libc::SYS_pidfd_getfd, process.as_raw_fd(), number)?;
                // SAFETY: the kernel reads an `epoll_params` of eight bytes, here with the default budget.
                check(unsafe { libc::ioctl(epoll.as_raw_fd(), EPIOCSPARAMS, &[POLL_US, 0]) })
                    .context("cannot set busy polling for an epoll instance, which needs Linux 6.9")?;
                count += 1;
            }
        }
    }
    ensure!(count > 0, "the processes have no epoll instance");
    Ok(())
}

/// Makes one of the two pidfd calls that give a descriptor.
fn descriptor(call: libc::c_long, first: i32, second: i32) -> Result<OwnedFd> {
    // SAFETY: neither call takes a pointer, and each returns a new descriptor that nobody else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(check(libc::syscall(call, first, second, 0) as libc::c_int)?) })
}
