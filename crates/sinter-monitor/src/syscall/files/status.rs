//! Asking about files: the `stat`, `statfs`, `access` and `readlink` families.

use alloc::ffi::CString;

use linux_raw_sys::general::{
    ANON_INODE_FS_MAGIC, AT_EACCESS, AT_EMPTY_PATH, AT_NO_AUTOMOUNT, AT_STATX_SYNC_TYPE, AT_SYMLINK_NOFOLLOW,
    PIPEFS_MAGIC, PROC_SUPER_MAGIC, R_OK, S_IFIFO, S_IFLNK, S_IFMT, S_IFSOCK, SOCKFS_MAGIC, STATX__RESERVED,
    STATX_BASIC_STATS, STATX_TYPE, W_OK, X_OK,
};
use sinter_machine::sys::file::{self, FileSystemWords};
use sinter_machine::sys::path;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{CWD, LOOKUP_FLAGS, check_flags, follows, lookup};
use crate::abi::errno::EINVAL;
use crate::abi::{Address, Fd, PAGE_SIZE, Result, Stat, Timespec};
use crate::file::OpenFile;
use crate::fs::{self, HostFile, Lookup, Synthetic};
use crate::process::Task;
use crate::procfs;
use crate::sched::host_call;

const STAT_FLAGS: u32 = LOOKUP_FLAGS | AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE;
const ST_VALID: u64 = 0x20;

/// `struct statx`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Statx {
    mask: u32,
    block_size: u32,
    attributes: u64,
    links: u32,
    uid: u32,
    gid: u32,
    mode: u32,
    inode: u64,
    size: i64,
    blocks: i64,
    attributes_mask: u64,
    /// Of access, birth, change and modification.
    times: [Timespec; 4],
    special_device: [u32; 2],
    device: [u32; 2],
    rest: [u64; 14],
}

impl From<Stat> for Statx {
    fn from(stat: Stat) -> Self {
        let Stat { uid, gid, mode, inode, size, blocks, .. } = stat;
        Self {
            mask: STATX_BASIC_STATS,
            block_size: stat.block_size as u32,
            links: stat.links as u32,
            times: [stat.accessed, Timespec::default(), stat.changed, stat.modified],
            special_device: fs::split_device(stat.special_device).into(),
            device: fs::split_device(stat.device).into(),
            uid,
            gid,
            mode,
            inode,
            size,
            blocks,
            ..Self::new_zeroed()
        }
    }
}

/// Like [`lookup`], but a null path counts as an empty one.
fn lookup_for_stat(task: &Task, directory: Fd, path: Address, flags: u32) -> Result<Lookup<'_>> {
    check_flags(flags, STAT_FLAGS)?;
    let path = if path.0 == 0 && flags & AT_EMPTY_PATH != 0 { CString::default() } else { path.read_path()? };
    procfs::lookup(task, directory, path, flags)
}

pub fn fstat(task: &mut Task, fd: Fd, to: Address) -> Result<()> {
    to.write(&task.files.get_any(fd)?.file.stat()?)
}

pub fn newfstatat(task: &mut Task, directory: Fd, path: Address, to: Address, flags: u32) -> Result<()> {
    if flags == AT_EMPTY_PATH && directory != CWD && path.read::<u8>() == Ok(0) {
        return fstat(task, directory, to);
    }
    to.write(&lookup_for_stat(task, directory, path, flags)?.stat(follows(flags))?)
}

pub fn stat(task: &mut Task, path: Address, to: Address) -> Result<()> {
    newfstatat(task, CWD, path, to, 0)
}

pub fn lstat(task: &mut Task, path: Address, to: Address) -> Result<()> {
    newfstatat(task, CWD, path, to, AT_SYMLINK_NOFOLLOW)
}

pub fn statx(task: &mut Task, directory: Fd, path: Address, flags: u32, mask: u32, to: Address) -> Result<()> {
    if mask & STATX__RESERVED != 0 || flags & AT_STATX_SYNC_TYPE == AT_STATX_SYNC_TYPE {
        return Err(EINVAL);
    }
    let lookup = lookup_for_stat(task, directory, path, flags)?;
    if let Some(words) = lookup.ask_host(|name| path::statx(name, flags | AT_SYMLINK_NOFOLLOW, mask | STATX_TYPE))? {
        let found: Statx = zerocopy::transmute!(words);
        let is_link = found.mode & S_IFMT == S_IFLNK;
        if !(fs::may_be_in_proc(found.device[0], found.block_size.into()) || is_link && follows(flags)) {
            return to.write(&found);
        }
    }
    let file = lookup.find(follows(flags))?;
    match file.downcast::<HostFile>() {
        Some(host) => to.write(&host_call(|| path::statx((host.descriptor(), c""), flags | AT_EMPTY_PATH, mask))?),
        None => to.write(&Statx::from(file.file.stat()?)),
    }
}

fn file_system(file: &OpenFile) -> Result<FileSystemWords> {
    if let Some(host) = file.file.host_fd() {
        return host_call(|| file::file_system(host));
    }
    let magic = match fs::type_of(&file.file.stat()?) {
        _ if file.downcast::<Synthetic>().is_some() => PROC_SUPER_MAGIC,
        S_IFIFO => PIPEFS_MAGIC,
        S_IFSOCK => SOCKFS_MAGIC,
        _ => ANON_INODE_FS_MAGIC,
    };
    let (block, longest_name) = (PAGE_SIZE as u64, 255);
    Ok([magic.into(), block, 0, 0, 0, 0, 0, 0, longest_name, block, ST_VALID, 0, 0, 0, 0])
}

pub fn statfs(task: &mut Task, path: Address, to: Address) -> Result<()> {
    to.write(&file_system(&lookup(task, CWD, path, 0)?.find(true)?)?)
}

pub fn fstatfs(task: &mut Task, fd: Fd, to: Address) -> Result<()> {
    to.write(&file_system(&task.files.get_any(fd)?)?)
}

pub fn faccessat2(task: &mut Task, directory: Fd, path: Address, mode: u32, flags: u32) -> Result<()> {
    check_flags(mode, R_OK | W_OK | X_OK).and(check_flags(flags, LOOKUP_FLAGS | AT_EACCESS))?;
    let real = if flags & AT_EACCESS == 0 { task.caller.credentials.for_access() } else { None };
    let mut lookup = lookup(task, directory, path, flags)?;
    lookup.credentials = real.as_ref().unwrap_or(lookup.credentials);
    let file = lookup.find(follows(flags))?;
    if mode == 0 { Ok(()) } else { lookup.check_access(&file, mode) }
}

pub fn faccessat(task: &mut Task, directory: Fd, path: Address, mode: u32) -> Result<()> {
    faccessat2(task, directory, path, mode, 0)
}

pub fn access(task: &mut Task, path: Address, mode: u32) -> Result<()> {
    faccessat2(task, CWD, path, mode, 0)
}

pub fn readlinkat(task: &mut Task, directory: Fd, path: Address, buffer: Address, size: i32) -> Result<usize> {
    if size <= 0 {
        return Err(EINVAL);
    }
    let mut text = lookup(task, directory, path, AT_EMPTY_PATH)?.read_link()?;
    text.truncate(size as usize);
    buffer.write(&text[..]).map(|()| text.len())
}

pub fn readlink(task: &mut Task, path: Address, buffer: Address, size: i32) -> Result<usize> {
    readlinkat(task, CWD, path, buffer, size)
}
