//! Paths as a task sees them.

use core::ffi::CStr;

use sinter_machine::sys::path::{self, How};

use crate::abi::{Fd, Result};
use crate::fs::{self, Executable};
use crate::process::Task;

/// Opens a file, from the working directory, to execute it.
pub fn open_executable(task: &Task, _: Fd, name: &CStr, _: u32) -> Result<Executable> {
    let view = task.directories.view();
    view.call(&task.caller.credentials, || {
        let file = path::open((view.cwd.file.host_fd().ok_or(crate::abi::errno::ENOENT)?, name), How::default())?;
        Ok(Executable { path: fs::path_of(&file)?, file })
    })
}
