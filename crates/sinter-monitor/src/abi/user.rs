//! Typed copies to and from the running guest's memory. A bad address gives `EFAULT`.

use alloc::ffi::CString;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use sinter_machine::guest;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::errno::{E2BIG, EFAULT, EINVAL, ENAMETOOLONG};
use super::{PAGE_SIZE, Result};

/// The longest path, with its closing NUL.
pub const PATH_MAX: usize = 4096;

/// An address in the running guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Address(pub usize);

impl Address {
    /// The address, unless it is null.
    #[inline]
    pub fn non_null(self) -> Option<Self> {
        (self.0 != 0).then_some(self)
    }

    /// The address `bytes` further on.
    #[inline]
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// Reads a value.
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(self) -> Result<T> {
        let mut value = T::new_zeroed();
        guest::read(self.0, value.as_mut_bytes()).map(|()| value)
    }

    /// Reads a value, unless the address is null.
    #[inline]
    pub fn read_optional<T: FromBytes + IntoBytes>(self) -> Result<Option<T>> {
        self.non_null().map(Self::read).transpose()
    }

    /// Fills a value or a slice.
    #[inline]
    pub fn read_into<T: FromBytes + IntoBytes + ?Sized>(self, into: &mut T) -> Result<()> {
        guest::read(self.0, into.as_mut_bytes())
    }

    /// Reads bytes. The caller bounds `length`.
    pub fn read_bytes(self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        guest::append(self.0, length, &mut bytes).map(|()| bytes)
    }

    /// Reads a struct of words that grows with Linux's versions, and had `least` bytes in the first. Words that the
    /// guest's `size` leaves out are 0, and those beyond the `N` that are known must be.
    pub fn read_growing<const N: usize>(self, size: usize, least: usize) -> Result<[usize; N]> {
        if !(least..=PAGE_SIZE).contains(&size) {
            return Err(if size > PAGE_SIZE { E2BIG } else { EINVAL });
        }
        let bytes = self.read_bytes(size)?;
        let (known, newer) = bytes.split_at(size.min(size_of::<[usize; N]>()));
        let mut words = [0; N];
        words.as_mut_bytes()[..known.len()].copy_from_slice(known);
        if newer.iter().all(|&byte| byte == 0) { Ok(words) } else { Err(E2BIG) }
    }

    /// Writes a value or a slice.
    #[inline]
    pub fn write<T: IntoBytes + Immutable + ?Sized>(self, value: &T) -> Result<()> {
        guest::write(self.0, value.as_bytes())
    }

    /// Writes a value, unless the address is null.
    #[inline]
    pub fn write_optional<T: IntoBytes + Immutable + ?Sized>(self, value: &T) -> Result<()> {
        self.non_null().map_or(Ok(()), |address| address.write(value))
    }

    /// Appends a string without its NUL, or its first `limit` bytes. Returns whether the NUL was among those.
    pub fn append_string(self, limit: usize, to: &mut Vec<u8>) -> Result<bool> {
        let start = to.len();
        while to.len() - start < limit {
            let (filled, next) = (to.len(), self.plus(to.len() - start).0);
            guest::append(next, (PAGE_SIZE - next % PAGE_SIZE).min(limit - (filled - start)).min(256), to)?;
            if let Some(end) = to[filled..].iter().position(|&byte| byte == 0) {
                to.truncate(filled + end);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads a string that, with its NUL, has at most `limit` bytes.
    pub fn read_string(self, limit: usize) -> Result<CString> {
        let mut bytes = Vec::new();
        if !self.append_string(limit, &mut bytes)? {
            return Err(ENAMETOOLONG);
        }
        CString::new(bytes).map_err(|_| EFAULT)
    }

    /// Reads a path.
    pub fn read_path(self) -> Result<CString> {
        self.read_string(PATH_MAX)
    }
}
