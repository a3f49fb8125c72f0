//! Listing directories, changing their entries, and a process's root, working directory and umask.

use alloc::ffi::CString;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, CAP_SYS_CHROOT};
use sinter_machine::sys::{file, io, path};

use super::{CWD, check_flags, lookup, on_host};
use crate::abi::errno::{EACCES, EBADF, ENOENT, ENOTDIR, EPERM, ERANGE, EXDEV};
use crate::abi::{Address, Fd, Result, Sink, Span};
use crate::fs::{self, Lookup, Root, Synthetic, host_directory};
use crate::process::Task;
use crate::procfs;
use crate::sched::host_call;

fn list(task: &Task, fd: Fd, Address(address): Address, length: u32, wide: bool) -> Result<usize> {
    let (file, room) = (task.files.get(fd)?, Span { address, length: length as usize });
    if let Some(synthetic) = file.downcast::<Synthetic>() {
        return synthetic.list(&task.caller, &mut Sink::Guest(&mut [room]), wide);
    }
    let directory = on_host(&file, ENOTDIR)?;
    procfs::list_visible(task, &file, Address(address), wide, || host_call(|| io::list_to_guest(directory, room, wide)))
}

pub fn getdents64(task: &mut Task, fd: Fd, buffer: Address, length: u32) -> Result<usize> {
    list(task, fd, buffer, length, true)
}

pub fn getdents(task: &mut Task, fd: Fd, buffer: Address, length: u32) -> Result<usize> {
    list(task, fd, buffer, length, false)
}

pub fn getcwd(task: &mut Task, buffer: Address, size: usize) -> Result<usize> {
    let here = procfs::lookup(task, CWD, CString::default(), AT_EMPTY_PATH)?;
    let from_host =
        here.start().file.host_fd().map(|cwd| here.call(|| path::enter(cwd).and_then(|()| path::working_directory())));
    let text = match from_host {
        // A process may be in a directory that it could not enter now.
        None | Some(Err(EACCES)) if here.start().file.stat()?.links == 0 => return Err(ENOENT),
        None | Some(Err(EACCES)) => [&here.path_of(here.start())?[..], b"\0"].concat(),
        Some(text) => text?,
    };
    if text.len() > size { Err(ERANGE) } else { buffer.write(&text[..]).map(|()| text.len()) }
}

fn enter(task: &Task, lookup: &Lookup) -> Result<()> {
    let cwd = lookup.find_directory()?;
    task.directories.change(|view| view.cwd = cwd);
    Ok(())
}

pub fn chdir(task: &mut Task, path: Address) -> Result<()> {
    enter(task, &lookup(task, CWD, path, 0)?)
}

pub fn fchdir(task: &mut Task, fd: Fd) -> Result<()> {
    if fd == CWD {
        return Err(EBADF);
    }
    enter(task, &procfs::lookup(task, fd, CString::default(), AT_EMPTY_PATH)?)
}

pub fn chroot(task: &mut Task, path: Address) -> Result<()> {
    let lookup = lookup(task, CWD, path, 0)?;
    let directory = lookup.find_directory()?;
    if !task.caller.credentials.has(CAP_SYS_CHROOT) {
        return Err(EPERM);
    }
    let directory = file::duplicate(on_host(&directory, EPERM)?)?;
    let root = lookup.call(|| Ok(Root::of(directory)))?;
    // Fails now, and not at every later call, if the pod itself lacks the capability.
    fs::View { root: root.clone(), ..(*lookup.view).clone() }.call(lookup.credentials, || Ok(()))?;
    task.directories.change(|view| view.root = root);
    Ok(())
}

pub fn umask(task: &mut Task, mask: u32) -> Result<u32> {
    Ok(task.directories.change(|view| view.umask = mask & 0o777).umask)
}

pub fn mkdirat(task: &mut Task, directory: Fd, path: Address, mode: u32) -> Result<()> {
    lookup(task, directory, path, 0)?.in_parent(|name| path::make_directory(name, mode))
}

pub fn mkdir(task: &mut Task, path: Address, mode: u32) -> Result<()> {
    mkdirat(task, CWD, path, mode)
}

pub fn mknodat(task: &mut Task, directory: Fd, path: Address, mode: u32, device: u32) -> Result<()> {
    lookup(task, directory, path, 0)?.in_parent(|name| path::make_node(name, mode, device))
}

pub fn mknod(task: &mut Task, path: Address, mode: u32, device: u32) -> Result<()> {
    mknodat(task, CWD, path, mode, device)
}

pub fn unlinkat(task: &mut Task, directory: Fd, path: Address, flags: u32) -> Result<()> {
    check_flags(flags, AT_REMOVEDIR)?;
    lookup(task, directory, path, 0)?.in_parent(|name| path::remove(name, flags))
}

pub fn unlink(task: &mut Task, path: Address) -> Result<()> {
    unlinkat(task, CWD, path, 0)
}

pub fn rmdir(task: &mut Task, path: Address) -> Result<()> {
    unlinkat(task, CWD, path, AT_REMOVEDIR)
}

pub fn symlinkat(task: &mut Task, text: Address, directory: Fd, path: Address) -> Result<()> {
    let text = text.read_path()?;
    lookup(task, directory, path, 0)?.in_parent(|name| path::make_symlink(name, &text))
}

pub fn symlink(task: &mut Task, text: Address, path: Address) -> Result<()> {
    symlinkat(task, text, CWD, path)
}

pub fn linkat(task: &mut Task, from: Fd, old: Address, to: Fd, new: Address, flags: u32) -> Result<()> {
    check_flags(flags, AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)?;
    let old = lookup(task, from, old, flags)?.find(flags & AT_SYMLINK_FOLLOW != 0)?;
    lookup(task, to, new, 0)?
        .in_parent(|new| fs::by_descriptor(on_host(&old, EXDEV)?, |old| path::link(old, new, AT_SYMLINK_FOLLOW)))
}

pub fn link(task: &mut Task, old: Address, new: Address) -> Result<()> {
    linkat(task, CWD, old, CWD, new, 0)
}

pub fn renameat2(task: &mut Task, from: Fd, old: Address, to: Fd, new: Address, flags: u32) -> Result<()> {
    let old = lookup(task, from, old, 0)?;
    let (parent, name) = old.parent()?;
    let old = (host_directory(&parent)?, name);
    lookup(task, to, new, 0)?.in_parent(|new| path::rename(old, new, flags))
}

pub fn renameat(task: &mut Task, from: Fd, old: Address, to: Fd, new: Address) -> Result<()> {
    renameat2(task, from, old, to, new, 0)
}

pub fn rename(task: &mut Task, old: Address, new: Address) -> Result<()> {
    renameat2(task, CWD, old, CWD, new, 0)
}
