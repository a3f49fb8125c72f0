//! `fcntl`, `ioctl` and `flock`.

use alloc::sync::Arc;

use linux_raw_sys::general::{
    F_ADD_SEALS, F_DUPFD, F_DUPFD_CLOEXEC, F_GET_SEALS, F_GETFD, F_GETFL, F_GETLEASE, F_GETLK, F_GETPIPE_SZ, F_NOTIFY,
    F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_SETFD, F_SETFL, F_SETLEASE, F_SETLK, F_SETLKW, F_SETPIPE_SZ, F_UNLCK,
    FASYNC, FD_CLOEXEC, O_APPEND, O_DIRECT, O_NOATIME, O_NONBLOCK, RLIMIT_NOFILE, flock as Flock,
};
use linux_raw_sys::ioctl::{FICLONE, FICLONERANGE, FIOASYNC, FIOCLEX, FIONBIO, FIONCLEX};
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::ioctl::clone_range;

use super::{on_host, owner};
use crate::abi::errno::{EBADF, EINVAL, ENOLCK, EXDEV};
use crate::abi::{Address, Fd, Result};
use crate::file::OpenFile;
use crate::file::PipeEnd;
use crate::fs::locks::{self, Locker};
use crate::fs::{self, HostFile};
use crate::process::Task;
use crate::syscall::terminal;

const F_DUPFD_QUERY: u32 = 1027;
/// The flags that `F_SETFL` changes.
const CHANGEABLE: u32 = O_APPEND | O_NONBLOCK | O_DIRECT | O_NOATIME | FASYNC;

/// The status flags. For a host file that can wait, processes outside the pod may have changed them.
pub(super) fn status_flags(file: &OpenFile) -> Result<u32> {
    match file.downcast::<HostFile>() {
        Some(host) if host.is_stream() => Ok(host.host_flags()? & !FASYNC | file.flags() & FASYNC),
        _ => Ok(file.flags()),
    }
}

fn set_status_flags(task: &Task, fd: Fd, file: &OpenFile, wanted: u32) -> Result<usize> {
    let changeable = if (wanted ^ file.flags()) & FASYNC != 0 && owner::can_signal(file) {
        CHANGEABLE
    } else {
        CHANGEABLE & !FASYNC
    };
    let (old, new) = (file.flags(), file.flags() & !changeable | wanted & changeable);
    if new & !old & O_DIRECT != 0 && file.downcast::<HostFile>().is_none() && file.downcast::<PipeEnd>().is_none() {
        return Err(EINVAL);
    }
    file.file.set_status_flags(&task.caller, new)?;
    file.set_flags(new);
    if (old ^ new) & FASYNC != 0 {
        owner::set_asynchronous(fd, file, new & FASYNC != 0);
    }
    Ok(0)
}

fn read_lock(address: Address) -> Result<Flock> {
    let [kind_and_whence, l_start, l_len, pid]: [i64; 4] = address.read()?;
    Ok(Flock {
        l_type: kind_and_whence as i16,
        l_whence: (kind_and_whence >> 16) as i16,
        l_start,
        l_len,
        l_pid: pid as i32,
    })
}

fn write_lock(address: Address, lock: Flock) -> Result<()> {
    address.write(&[lock.l_type, lock.l_whence])?;
    address.plus(8).write(&[lock.l_start, lock.l_len])?;
    address.plus(24).write(&lock.l_pid)
}

fn lock_range(task: &Task, open: &OpenFile, command: u32, address: Address) -> Result<()> {
    let lock = read_lock(address)?;
    let bearer = locks::bearer(open)?;
    let file = bearer.downcast::<HostFile>().ok_or(ENOLCK)?;
    let locker = Locker { caller: &task.caller, table: &task.files, open, file };
    match command {
        F_GETLK => write_lock(address, locker.test(lock)?),
        F_OFD_GETLK => write_lock(address, locks::test_for_description(file, lock)?),
        F_SETLK | F_SETLKW => locker.set(lock, command == F_SETLKW),
        _ => locks::set_for_description(file.descriptor(), &lock, command == F_OFD_SETLKW),
    }
}

fn control_file(task: &Task, fd: Fd, command: u32, argument: usize) -> Result<usize> {
    let (file, number) = (task.files.get(fd)?, argument as u32 as usize);
    let ask_host = |command, otherwise| {
        let host = on_host(file.downcast::<PipeEnd>().and_then(PipeEnd::successor).unwrap_or(&file), otherwise)?;
        fs::as_caller(&task.caller, None, || file::control(host, command, number))
    };
    match (command, file.downcast::<PipeEnd>().filter(|pipe| pipe.successor().is_none())) {
        (F_SETFL, _) => set_status_flags(task, fd, &file, argument as u32),
        (F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW, _) => {
            lock_range(task, &file, command, Address(argument)).map(|()| 0)
        }
        (F_GETPIPE_SZ, Some(pipe)) => Ok(pipe.size()),
        (F_SETPIPE_SZ, Some(pipe)) => pipe.set_size(&task.caller, number),
        (F_GETPIPE_SZ, None) => ask_host(Control::GetPipeSize, EBADF),
        (F_SETPIPE_SZ, None) => ask_host(Control::SetPipeSize, EBADF),
        (F_GET_SEALS, _) => ask_host(Control::GetSeals, EINVAL),
        (F_ADD_SEALS, _) => ask_host(Control::AddSeals, EINVAL),
        (F_GETLEASE, _) => Ok(F_UNLCK as usize),
        _ => owner::fcntl(task, &file, command, argument),
    }
}

pub fn fcntl(task: &mut Task, fd: Fd, command: u32, argument: usize) -> Result<usize> {
    if matches!(command, F_SETLEASE | F_NOTIFY) {
        task.files.get(fd)?;
        return Err(crate::syscall::on_linux(task, "a lease or F_NOTIFY", EINVAL));
    }
    let files = &task.files;
    match command {
        F_DUPFD | F_DUPFD_CLOEXEC => {
            let (file, lowest) = (files.get_any(fd)?, argument as u32);
            if u64::from(lowest) >= task.caller.limits.soft(RLIMIT_NOFILE) {
                return Err(EINVAL);
            }
            files.install_from(&task.caller, lowest as usize, file, command == F_DUPFD_CLOEXEC).map(|fd| fd.0 as usize)
        }
        F_DUPFD_QUERY => Ok(Arc::ptr_eq(&files.get_any(fd)?, &files.get_any(Fd(argument as i32))?).into()),
        F_GETFD => files.closes_on_exec(fd).map(usize::from),
        F_SETFD => files.set_close_on_exec(fd, argument as u32 & FD_CLOEXEC != 0).map(|()| 0),
        F_GETFL => status_flags(&files.get_any(fd)?).map(|flags| flags as usize),
        _ => control_file(task, fd, command, argument),
    }
}

fn clone_from(task: &Task, to: &OpenFile, from: Fd, range: [u64; 3]) -> Result<usize> {
    let from = task.files.get(from)?;
    fs::as_caller(&task.caller, None, || clone_range(on_host(&from, EXDEV)?, on_host(to, EXDEV)?, range)).map(|()| 0)
}

pub fn ioctl(task: &mut Task, fd: Fd, request: u32, argument: Address) -> Result<usize> {
    let file = task.files.get(fd)?;
    match request {
        FIOCLEX | FIONCLEX => task.files.set_close_on_exec(fd, request == FIOCLEX).map(|()| 0),
        FIONBIO | FIOASYNC => {
            let flag = if request == FIONBIO { O_NONBLOCK } else { FASYNC };
            let wanted = status_flags(&file)? & !flag | if argument.read::<i32>()? == 0 { 0 } else { flag };
            set_status_flags(task, fd, &file, wanted)
        }
        FICLONE => clone_from(task, &file, Fd(argument.0 as i32), [0; 3]),
        FICLONERANGE => {
            let [from, range @ ..]: [u64; 4] = argument.read()?;
            clone_from(task, &file, Fd(from as i32), range)
        }
        _ => owner::ioctl(task, &file, request, argument)
            .or_else(|| terminal::ioctl(task, &file, request, argument))
            .unwrap_or_else(|| file.file.ioctl(&task.caller, request, argument)),
    }
}

pub fn flock(task: &mut Task, fd: Fd, operation: u32) -> Result<()> {
    let file = task.files.get(fd)?;
    let bearer = locks::bearer(&file)?;
    locks::set_whole(&task.caller.thread, bearer.downcast().ok_or(ENOLCK)?, operation)
}
