//! Futexes: futex(2).
//!
//! Waiters of the whole pod stand in one hash table. The caller names a word by its [`Key`], and by the address at which
//! the running guest has it. Only the futexes that a process outside the pod could use are the [host's](host).
//!
//! Lock order: buckets by ascending index, then the scheduler's locks.

mod expiry;
mod host;
mod inherit;
mod plain;
mod robust;
mod table;
#[cfg(test)]
mod tests;

use alloc::sync::Arc;

pub use expiry::Expiry;
pub use inherit::{Owner, abandon, lock, requeue_to_lock, unlock, wait_then_lock};
pub use plain::{requeue, wait, wait_for_any, wake, wake_and_change, wake_exported};
pub use robust::{ROBUST_HEAD_BYTES, release_robust_list};
pub use table::Waiter;

use crate::abi::errno::{EFAULT, EINVAL};
use crate::abi::{Address, Result};
use crate::memory::Object;

const USER_ADDRESS_BITS: u32 = 47;

/// A bitset that matches every other.
pub const ANY: u32 = u32::MAX;

/// What all who use one futex agree on, wherever they have it mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    object: [u64; 2],
    offset: u64,
}

impl Key {
    /// For a word that only the tasks of one memory map see. As on Linux, calls with `FUTEX_PRIVATE_FLAG` do not meet
    /// those without.
    #[inline]
    pub fn private(map: u64, address: Address, has_private_flag: bool) -> Self {
        Self { object: [u64::MAX - u64::from(has_private_flag), map], offset: address.0 as u64 }
    }

    /// For a word at `offset` in an object that is mapped shared.
    pub fn shared(object: Object, offset: u64) -> Self {
        // No device has a number this high.
        let object = match object {
            Object::File { device, inode } => [device, inode],
            Object::Anonymous(id) => [u64::MAX - 2, id],
            Object::Segment(id) => [u64::MAX - 3, id as u64],
        };
        Self { object, offset }
    }
}

impl Key {
    /// Whether it is in an anonymous shared mapping that another domain has come to share.
    #[inline]
    fn is_exported(self) -> bool {
        self.object[0] == u64::MAX - 2 && Object::Anonymous(self.object[1]).is_exported()
    }
}

/// A futex word of the running guest's.
#[derive(Clone, Copy)]
pub struct Word {
    /// Who else means the same word.
    pub key: Key,
    /// Where it is.
    pub address: Address,
    /// Whether processes outside the pod can map it, so that its waiters stand in the kernel.
    pub is_on_host: bool,
}

impl Word {
    /// An error unless a word can be at `address`.
    #[inline]
    pub fn check_address(address: Address) -> Result<()> {
        if !address.0.is_multiple_of(4) {
            return Err(EINVAL.because("the futex word is not aligned"));
        }
        if address.0 >> USER_ADDRESS_BITS == 0 { Ok(()) } else { Err(EFAULT) }
    }

    #[inline]
    fn load(self) -> Result<u32> {
        sinter_machine::guest::load_u32(self.address.0)
    }

    /// Replaces the value with what `change` makes of it, unless that is `None`. Returns the old value.
    fn update(self, mut change: impl FnMut(u32) -> Option<u32>) -> Result<u32> {
        let mut old = self.load()?;
        while let Some(new) = change(old) {
            let seen = sinter_machine::guest::compare_exchange_u32(self.address.0, old, new)?;
            if core::mem::replace(&mut old, seen) == seen {
                break;
            }
        }
        Ok(old)
    }
}

/// A task, as futexes know it.
type Me = Arc<Waiter>;
