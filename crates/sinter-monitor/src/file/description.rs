//! An open file description: what `dup` and `fork` share.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::any::Any;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{O_ACCMODE, O_NONBLOCK, O_PATH, O_RDONLY, O_RDWR, O_WRONLY};
use serde::{Deserialize, Serialize};
use sinter_machine::descriptor_cache::Cacheable;
use sinter_machine::sys::io::Way;
use sinter_machine::{HostFd, Lock, Once};

use super::{File, Io};
use crate::abi::Pid;
use crate::identity::Caller;
use crate::signal::Signal;
use crate::wait::{Observer, WaitQueue};

/// A reference to a description. The last one closes the file.
pub type OpenFile = Arc<Description>;

/// Something that must hear of a description's last close, as an epoll entry must.
pub trait CloseHook: Send + Sync {
    /// The description is being dropped, and its file will be next. `queue` is the file's. It must not wait.
    fn closed(&self, queue: Option<&WaitQueue>);
}

/// What sends signals for a file that has `O_ASYNC`, from its place on the file's wait queue.
pub trait Notifier: Observer + Any {
    /// What another monitor needs to go on with that.
    fn ownership(&self) -> Ownership;
}

/// Who gets a file's signals.
#[derive(Serialize, Deserialize)]
pub struct Ownership {
    /// One of `F_OWNER_*`, and an id of that kind or 0.
    pub target: (u32, Pid),
    /// The real and effective user of whoever set the target.
    pub users: [u32; 2],
    /// What `F_SETSIG` chose.
    pub signal: Option<Signal>,
    /// The descriptor by which `O_ASYNC` was set.
    pub fd: i32,
}

/// A file with its access mode and status flags.
pub struct Description<F: ?Sized + File = dyn File> {
    flags: AtomicU32,
    hooks: Lock<Vec<Weak<dyn CloseHook>>>,
    /// Set once the file has been given an owner, a signal or `O_ASYNC`.
    pub notifier: Once<Arc<dyn Notifier>>,
    /// The file itself.
    pub file: F,
}

impl<F: ?Sized + File> Drop for Description<F> {
    fn drop(&mut self) {
        self.hooks.get_mut().iter().filter_map(Weak::upgrade).for_each(|hook| hook.closed(self.file.wait_queue()));
        if let Some(notifier) = self.notifier.get() {
            self.file.wait_queue().inspect(|queue| queue.forget(&**notifier));
        }
    }
}

impl Cacheable for Description {
    fn shortcut(&self, way: Way) -> Option<&HostFd> {
        self.file.stored().filter(|_| if way == Way::Read { self.is_readable() } else { self.is_writable() })
    }
}

impl Description {
    /// Opens `file` with an access mode and status flags, as `F_GETFL` gives them.
    pub fn open(file: impl File, flags: u32) -> OpenFile {
        Arc::new(Description { flags: AtomicU32::new(flags), hooks: Lock::default(), notifier: Once::new(), file })
    }

    /// The file, if it is an `F`.
    #[inline]
    pub fn downcast<F: File>(&self) -> Option<&F> {
        (&self.file as &dyn Any).downcast_ref()
    }

    /// The access mode and status flags.
    #[inline]
    pub fn flags(&self) -> u32 {
        self.flags.load(Relaxed)
    }

    /// Replaces the flags.
    pub fn set_flags(&self, flags: u32) {
        self.flags.store(flags, Relaxed);
    }

    /// Whether it was opened for reading.
    #[inline]
    pub fn is_readable(&self) -> bool {
        matches!(self.flags() & (O_ACCMODE | O_PATH), O_RDONLY | O_RDWR)
    }

    /// Whether it was opened for writing.
    #[inline]
    pub fn is_writable(&self) -> bool {
        matches!(self.flags() & (O_ACCMODE | O_PATH), O_WRONLY | O_RDWR)
    }

    /// A plain read or write by `caller`.
    #[inline]
    pub fn io<'a>(&self, caller: &'a Caller) -> Io<'a> {
        Io { caller, nonblocking: self.flags() & O_NONBLOCK != 0, offset: None, flags: 0 }
    }

    /// Has `hook` told of the last close, if it still lives then.
    pub fn on_close(&self, hook: Weak<dyn CloseHook>) {
        let mut hooks = self.hooks.lock();
        hooks.retain(|hook| hook.strong_count() != 0);
        if hooks.is_empty() {
            // Few files ever have a second, and every connection has this list.
            hooks.reserve_exact(1);
        }
        hooks.push(hook);
    }
}
