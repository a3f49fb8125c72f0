//! A process's root, working directory and umask, and how a worker takes them on.
//!
//! Host calls name the working directory by its descriptor, so a worker's own means nothing and may be changed freely.
//! Its root and umask are named by its directory token: the root's id above one more than the umask.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{AT_EMPTY_PATH, O_DIRECTORY, O_PATH, RESOLVE_NO_SYMLINKS, STATX_INO, STATX_MNT_ID};
use sinter_machine::sys::path::{self, How};
use sinter_machine::{HostFd, Lock, Once, worker};

use super::{HostFile, own};
use crate::abi::Result;
use crate::file::{Description, OpenFile};
use crate::identity::{self, Caller, Credentials};
use crate::sched::host_call;

const UMASK_BITS: u32 = 10;
const UMASK_FIELD: u64 = (1 << UMASK_BITS) - 1;

/// What tells places apart: the mount and the inode.
fn place_of(directory: &HostFd) -> Result<[u64; 2]> {
    const INODE: usize = 4;
    const MOUNT: usize = 18;
    path::statx((directory, c""), AT_EMPTY_PATH, STATX_INO | STATX_MNT_ID).map(|words| [words[MOUNT], words[INODE]])
}

fn crossing_bit(path: &[u8]) -> u64 {
    let first = path.iter().skip(1).take_while(|&&byte| byte != b'/');
    1 << (first.fold(0u32, |hash, &byte| hash.wrapping_mul(31).wrapping_add(byte.into())) % u64::BITS)
}

/// A root directory. Processes with the same root share one value.
pub struct Root {
    descriptor: Arc<HostFd>,
    file: OpenFile,
    place: Option<[u64; 2]>,
    /// 0 for the root that the pod was started with.
    id: u64,
    /// A bit for each hash of a first component under which a lookup has met another mount.
    crossings: AtomicU64,
}

impl Root {
    /// The value for a directory. It is first called before any worker has changed its root.
    pub fn of(descriptor: HostFd) -> Arc<Self> {
        static POD: Once<Option<[u64; 2]>> = Once::new();
        static KNOWN: Lock<Vec<Weak<Root>>> = Lock::new(Vec::new());
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let pod = *POD.get_or_init(|| {
            let _ = own::host_proc();
            path::open_absolute(c"/", O_PATH).and_then(|root| place_of(&root)).ok()
        });
        let place = place_of(&descriptor).ok();
        let id = if place.is_some() && place == pod { 0 } else { LAST_ID.fetch_add(1, Relaxed) + 1 };
        let file = HostFile::new(descriptor);
        let (descriptor, file) = (file.descriptor().clone(), Description::open(file, O_PATH | O_DIRECTORY));
        let fresh = Arc::new(Self { descriptor, file, place, id, crossings: AtomicU64::new(0) });
        let mut known = KNOWN.lock();
        known.retain(|root| root.strong_count() != 0);
        let same = known.iter().filter_map(Weak::upgrade).find(|root| place.is_some() && root.place == place);
        same.unwrap_or_else(|| {
            known.push(Arc::downgrade(&fresh));
            fresh.clone()
        })
    }

    /// The directory.
    pub fn descriptor(&self) -> &HostFd {
        &self.descriptor
    }

    /// Whether it is the root that this monitor started with.
    pub fn is_the_monitors(&self) -> bool {
        self.id == 0
    }

    /// The directory, as an open file.
    pub fn file(&self) -> &OpenFile {
        &self.file
    }

    /// A guess at whether an absolute path leaves the root's mount. A wrong one costs a host call.
    pub(super) fn may_cross_mount(&self, path: &[u8]) -> bool {
        self.crossings.load(Relaxed) & crossing_bit(path) != 0
    }

    pub(super) fn note_crossing(&self, path: &[u8]) {
        self.crossings.fetch_or(crossing_bit(path), Relaxed);
    }

    /// Whether a file was opened through one of the mounts below this root, and not through another container's.
    pub(super) fn holds(&self, file: &HostFd) -> bool {
        let look = || {
            let token = worker::current().directory_token.load(Relaxed);
            if token >> UMASK_BITS != self.id {
                self.assume(token)?;
            }
            identity::assume_pod()?;
            let name = super::lookup::c_string(&own::path_of(file)?)?;
            let how = How { flags: O_PATH.into(), mode: 0, resolve: RESOLVE_NO_SYMLINKS.into() };
            Ok(place_of(&path::open((&self.descriptor, &name), how)?)? == place_of(file)?)
        };
        host_call(look) == Result::Ok(true)
    }

    #[cold]
    fn assume(&self, token: u64) -> Result<()> {
        identity::assume_pod()?;
        path::set_root(&self.descriptor).map_err(|errno| errno.because("the pod may not change its root"))?;
        worker::current().directory_token.store(self.id << UMASK_BITS | token & UMASK_FIELD, Relaxed);
        Ok(())
    }
}

/// A process's view of the tree at one moment.
#[derive(Clone)]
pub struct View {
    /// Where absolute paths start.
    pub root: Arc<Root>,
    /// Where relative paths start.
    pub cwd: OpenFile,
    /// The file mode creation mask.
    pub umask: u32,
}

impl View {
    /// Makes a host call with this root and umask, and with `credentials`. `call` is bound as that of [`host_call`].
    #[inline]
    pub fn call<T>(&self, credentials: &Credentials, call: impl FnOnce() -> Result<T>) -> Result<T> {
        host_call(|| {
            let wanted = self.root.id << UMASK_BITS | u64::from(self.umask + 1);
            let token = worker::current().directory_token.load(Relaxed);
            if token != wanted {
                self.assume(token, wanted)?;
            }
            credentials.assume()?;
            call()
        })
    }

    #[cold]
    fn assume(&self, token: u64, wanted: u64) -> Result<()> {
        if (token ^ wanted) >> UMASK_BITS != 0 {
            self.root.assume(token)?;
        }
        if (token ^ wanted) & UMASK_FIELD != 0 {
            path::set_umask(self.umask);
        }
        worker::current().directory_token.store(wanted, Relaxed);
        Ok(())
    }
}

/// The root, working directory and umask of the tasks that share them.
pub struct Directories(Lock<Arc<View>>);

impl Directories {
    /// For a program that is started from outside the pod.
    pub fn new(root: HostFd, cwd: HostFd, umask: u32) -> Self {
        let cwd = Description::open(HostFile::new(cwd), O_PATH | O_DIRECTORY);
        Self(Lock::new(Arc::new(View { root: Root::of(root), cwd, umask: umask & 0o777 })))
    }

    /// A copy, for a task that does not share them.
    pub fn duplicate(&self) -> Self {
        Self(Lock::new(self.view()))
    }

    /// What they are now.
    #[inline]
    pub fn view(&self) -> Arc<View> {
        self.0.lock().clone()
    }

    /// Changes them, and returns what they were.
    pub fn change(&self, change: impl FnOnce(&mut View)) -> Arc<View> {
        let mut view = self.0.lock();
        let old = view.clone();
        change(Arc::make_mut(&mut view));
        old
    }
}

/// Makes a host call as `caller` would: with its credentials and, for a call that takes a path, its `directories`.
/// `call` is bound as that of [`host_call`].
pub fn as_caller<T>(caller: &Caller, directories: Option<&Directories>, call: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(view) = directories.map(Directories::view) else {
        return host_call(|| caller.credentials.assume().and_then(|()| call()));
    };
    view.call(&caller.credentials, || {
        // From a working directory that cannot be entered, absolute paths must still work.
        if view.cwd.file.host_fd().is_none_or(|cwd| path::enter(cwd).is_err()) {
            path::enter(view.root.descriptor())?;
        }
        call()
    })
}
