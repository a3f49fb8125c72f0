//! All that a program inherits from whoever starts it.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

/// The number of resource limits (`RLIM_NLIMITS`).
pub const LIMITS: usize = 16;

/// Starts a program whose parent is outside the pod. The outcome goes to its stand-in, as
/// [`Started`](crate::standin::Request::Started) or [`SpawnFailed`](crate::standin::Request::SpawnFailed).
///
/// [`Descriptors`] says what travels beside the message. Strings have no closing NUL.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    /// The program's name in the pod file, or its container's id.
    pub label: Option<String>,
    /// The stand-in's ids.
    pub ids: Ids,
    /// The file to execute. `PATH` has been searched already; a relative name starts at the working directory.
    pub file: Vec<u8>,
    /// The arguments, from the program's own name on.
    pub argv: Vec<Vec<u8>>,
    /// The environment.
    pub env: Vec<Vec<u8>>,
    /// The guest's number for each inherited descriptor, ascending. None is close-on-exec.
    pub inherited: Vec<i32>,
    /// The file mode creation mask.
    pub umask: u32,
    /// Who the program runs as.
    pub credentials: Credentials,
    /// Soft and hard limits, indexed by `RLIMIT_*`.
    pub limits: [(u64, u64); LIMITS],
    /// Blocked signals: signal `n` is bit `n - 1`.
    pub blocked_signals: u64,
    /// Ignored signals, likewise.
    pub ignored_signals: u64,
    /// The scheduling class.
    pub class: Class,
    /// The most that it may use with its descendants, in hundredths of one CPU.
    pub cpu_percent: Option<core::num::NonZeroU32>,
    /// Whether it has `no_new_privs`.
    pub bars_privileges: bool,
    /// Whether the program may share a space.
    pub fuse: bool,
    /// Whether its own space is to join a cgroup.
    pub has_cgroup: bool,
    /// Present for the processes of a container.
    pub container: Option<Container>,
}

impl Spawn {
    /// How many [`Descriptors`] belong beside it.
    pub fn descriptor_count(&self) -> usize {
        3 + usize::from(self.has_cgroup) + self.inherited.len()
    }
}

/// The descriptors beside a [`Spawn`].
#[derive(Debug)]
pub struct Descriptors<Fd> {
    /// The monitor's end of the stand-in's socket.
    pub standin: Fd,
    /// The root directory, opened with `O_PATH`.
    pub root: Fd,
    /// The working directory, opened with `O_PATH`.
    pub cwd: Fd,
    /// With [`Spawn::has_cgroup`], the `cgroup.procs` of that cgroup.
    pub cgroup: Option<Fd>,
    /// One for each of [`Spawn::inherited`].
    pub inherited: Vec<Fd>,
}

impl<Fd> Descriptors<Fd> {
    /// The descriptors in the order in which they travel.
    pub fn into_list(self) -> Vec<Fd> {
        [self.standin, self.root, self.cwd].into_iter().chain(self.cgroup).chain(self.inherited).collect()
    }

    /// Sorts what came beside `spawn`. `None` if their number is wrong.
    pub fn from_list(spawn: &Spawn, list: Vec<Fd>) -> Option<Self> {
        let mut list = list.into_iter();
        let (standin, root, cwd) = (list.next()?, list.next()?, list.next()?);
        let cgroup = if spawn.has_cgroup { Some(list.next()?) } else { None };
        (list.len() == spawn.inherited.len()).then(|| Self { standin, root, cwd, cgroup, inherited: list.collect() })
    }
}

/// A stand-in's ids, as it sees them itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    /// Its pid.
    pub pid: i32,
    /// Its parent's pid.
    pub parent: i32,
    /// Its process group.
    pub group: i32,
    /// Its session.
    pub session: i32,
}

/// Ids, groups and capabilities.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// The real, effective and saved user.
    pub uids: [u32; 3],
    /// The real, effective and saved group.
    pub gids: [u32; 3],
    /// The supplementary groups.
    pub groups: Vec<u32>,
    /// The capability sets.
    pub capabilities: Capabilities,
}

/// The capability sets: capability `n` is bit `n`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    /// Those in force.
    pub effective: u64,
    /// Those that may be put in force.
    pub permitted: u64,
    /// Those that an executed file may claim.
    pub inheritable: u64,
    /// The most that an exec can grant. `None` if it is the monitor's own set, which takes 41 calls to read.
    pub bounding: Option<u64>,
    /// Those that outlast an exec.
    pub ambient: u64,
}

/// A scheduling class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// Runs before the others.
    Latency,
    /// The usual.
    #[default]
    Normal,
    /// Runs when nothing else can.
    Batch,
}

/// What sets a container's processes apart from the rest of the pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    /// The container's id.
    pub id: String,
    /// Whether an exec may grant privileges.
    pub new_privileges: bool,
}
