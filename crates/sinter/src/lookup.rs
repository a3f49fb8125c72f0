//! Finds the file that a command names, as a shell does.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, FileType};
use rustix::io::Errno;

use crate::{Error, Result};

/// Where `execvp` looks when `PATH` is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// The file for `name`, as seen from `directory`. The result is relative if the name or the entry of `path` is.
pub fn find(name: &OsStr, path: Option<&OsStr>, directory: &Path) -> Result<PathBuf> {
    let fail = |errno: Errno, cause| Error::cannot_execute(name.as_bytes(), errno.raw_os_error(), cause);
    if name.as_bytes().contains(&b'/') {
        return executable(&directory.join(name)).map(|()| name.into()).map_err(|errno| fail(errno, ""));
    }
    let mut denied = false;
    for folder in std::env::split_paths(path.unwrap_or(DEFAULT_PATH.as_ref())) {
        let file = folder.join(name);
        match executable(&directory.join(&file)) {
            Ok(()) => return Ok(file),
            Err(errno) => denied |= errno == Errno::ACCESS && directory.join(&file).exists(),
        }
    }
    Err(if denied { fail(Errno::ACCESS, "") } else { fail(Errno::NOENT, "command not found") })
}

fn executable(file: &Path) -> Result<(), Errno> {
    match FileType::from_raw_mode(rustix::fs::stat(file)?.st_mode) {
        FileType::RegularFile => rustix::fs::accessat(CWD, file, Access::EXEC_OK, AtFlags::EACCESS),
        FileType::Directory => Err(Errno::ISDIR),
        _ => Err(Errno::ACCESS),
    }
}

/// Whether `file` is text with no `#!` line, which shells and `execvp` hand to `/bin/sh`.
pub fn is_bare_script(file: &Path) -> bool {
    let mut head = [0; 128];
    let Ok(length) = File::open(file).and_then(|mut file| file.read(&mut head)) else { return false };
    let head = &head[..length];
    let mut first_line = head.iter().take_while(|byte| **byte != b'\n');
    !head.starts_with(b"#!") && !head.starts_with(&object::elf::ELFMAG) && first_line.all(|byte| *byte != 0)
}
