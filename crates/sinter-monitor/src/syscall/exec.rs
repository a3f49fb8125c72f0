//! execve(2) and _exit(2).

use alloc::ffi::CString;
use alloc::format;
use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, RLIMIT_STACK};

use crate::abi::errno::{EINVAL, ENOENT};
use crate::abi::{Address, Fd, Result};
use crate::fs::last_component;
use crate::loader::{self, Arguments, Program, Strings};
use crate::process::Task;
use crate::procfs::open_executable;

const CURRENT: Fd = Fd(AT_FDCWD);

/// Runs the file that `directory`, `path` and `flags` name, with the arguments and environment that `strings` gives.
pub fn execute(
    task: &mut Task,
    (directory, path, flags): (Fd, &CStr, u32),
    strings: impl FnOnce() -> Result<(Strings, Strings)>,
) -> Result<()> {
    let file = open_executable(task, directory, path, flags)?;
    let name = match path.to_bytes() {
        path if directory == CURRENT || path.starts_with(b"/") => Vec::from(path),
        [] => format!("/dev/fd/{}", directory.0).into_bytes(),
        path => [format!("/dev/fd/{}/", directory.0).as_bytes(), path].concat(),
    };
    let (name, (arguments, environment)) = (CString::new(name).map_err(|_| EINVAL)?, strings()?);
    let arguments = Arguments::new(name, arguments, environment, task.caller.limits.soft(RLIMIT_STACK))?;
    let is_by_descriptor = directory != CURRENT && !path.to_bytes().starts_with(b"/");
    if is_by_descriptor && task.files.closes_on_exec(directory) == Ok(true) && loader::is_script(&file)? {
        return Err(ENOENT.because("the script's descriptor would be closed before its interpreter could open it"));
    }
    if let Some(why) = task.must_leave_for(&file) {
        return task.exec_on_linux(file, arguments, why);
    }
    let program = Program::prepare(file, arguments, &mut |path| open_executable(task, CURRENT, path, 0))?;
    if let Some(why) = task.must_leave_for_program(&program)? {
        let (file, arguments) = program.into_parts();
        return task.exec_on_linux(file, arguments, why);
    }
    let name = if path.is_empty() { program.file().own_name()? } else { last_component(path.to_bytes()).to_vec() };
    // What the disk has yet to answer must land in this program's memory.
    super::uring::abandon(task);
    task.exec(program, &name)
}

pub(super) fn execve(task: &mut Task, path: Address, arguments: Address, environment: Address) -> Result<()> {
    execveat(task, CURRENT, path, arguments, environment, 0)
}

pub(super) fn execveat(
    task: &mut Task,
    directory: Fd,
    path: Address,
    arguments: Address,
    environment: Address,
    flags: u32,
) -> Result<()> {
    if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
        return Err(EINVAL);
    }
    execute(task, (directory, &path.read_path()?, flags), || {
        Ok((Strings::read(arguments)?, Strings::read(environment)?))
    })?;
    task.settle_in_domain();
    Ok(())
}

pub(super) fn exit(task: &mut Task, code: i32) -> Result<()> {
    task.exit_status = (code & 0xff) << 8;
    task.caller.thread.kill();
    Ok(())
}

pub(super) fn exit_group(task: &mut Task, code: i32) -> Result<()> {
    task.process.signals.end((code & 0xff) << 8);
    Ok(())
}
