//! Extended attributes: xattr(7).

use core::ffi::CStr;

use super::path::{Name, entered};
use crate::raw::call;
use crate::{HostFd, Result};

/// The file whose attributes are meant.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// One that is open, and not by `O_PATH`.
    Open(&'a HostFd),
    /// The one that a name leads to.
    Named(Name<'a>),
}

/// Makes the call that suits the target.
macro_rules! on_target {
    ($target:expr, $by_descriptor:tt, $by_path:tt $(, $argument:expr)*) => {
        match $target {
            Target::Open(file) => call!($by_descriptor, file.number() $(, $argument)*),
            Target::Named(name) => entered(name).and_then(|path| call!($by_path, path $(, $argument)*)),
        }
    };
}

/// `getxattr`.
pub fn get(target: Target, key: &CStr, room: &mut [u8]) -> Result<usize> {
    // SAFETY: the kernel reads the strings, and writes at most the slice's length.
    unsafe { on_target!(target, __NR_fgetxattr, __NR_getxattr, key.as_ptr(), room.as_mut_ptr(), room.len()) }
}

/// `listxattr`.
pub fn list(target: Target, room: &mut [u8]) -> Result<usize> {
    // SAFETY: the kernel reads the path, and writes at most the slice's length.
    unsafe { on_target!(target, __NR_flistxattr, __NR_listxattr, room.as_mut_ptr(), room.len()) }
}

/// `setxattr`.
pub fn set(target: Target, key: &CStr, value: &[u8], flags: u32) -> Result<()> {
    // SAFETY: the kernel only reads the strings and the slice.
    unsafe { on_target!(target, __NR_fsetxattr, __NR_setxattr, key.as_ptr(), value.as_ptr(), value.len(), flags) }
        .map(drop)
}

/// `removexattr`.
pub fn remove(target: Target, key: &CStr) -> Result<()> {
    // SAFETY: the kernel only reads the strings.
    unsafe { on_target!(target, __NR_fremovexattr, __NR_removexattr, key.as_ptr()) }.map(drop)
}
