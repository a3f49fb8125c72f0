//! Containers: what sets their processes apart from the rest of the pod, and what a runtime asks about them.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

/// What [`Command::Container`](crate::pod::Command::Container) carries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Makes the container known, so that a [`Spawn`](crate::spawn::Spawn) can name it. Beside the message travel its
    /// pid, IPC, UTS and cgroup namespaces, then those of the pod, and then the `cgroup.procs` files that its own
    /// spaces are to join.
    Open(Policy),
    /// Holds its tasks. The answer comes when none of them runs.
    Pause,
    /// Lets them go on.
    Resume,
    /// Sends SIGSTOP, which no stand-in can pass on.
    Stop {
        /// To every process, and not only the first.
        all: bool,
    },
    /// Kills its processes and forgets it. The answer comes when they have gone, and their own spaces too.
    Close,
}

/// What a container's processes may do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// Which syscalls they may make.
    pub seccomp: Option<Profile>,
    /// Which devices they may open. The last rule that matches decides, and with none the answer is no.
    pub devices: Vec<DeviceRule>,
}

/// What a monitor that is inside a container knows of it. The kernel enforces all the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enclosure {
    /// Its seccomp profile. The kernel holds the monitor to it, but never sees the guests' own calls.
    pub seccomp: Option<Profile>,
    /// Whether an exec may grant privileges, as far as the monitor has them.
    pub new_privileges: bool,
}

/// A seccomp profile, for one architecture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// For a call that no rule matches.
    pub default: Action,
    /// The first rule that matches decides.
    pub rules: Vec<Rule>,
}

/// What happens to one syscall, with some arguments.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// The syscall's number.
    pub number: u32,
    /// All must hold.
    pub conditions: Vec<Condition>,
    /// What happens.
    pub action: Action,
}

/// The fate of a syscall, harshest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Action {
    /// The process ends by SIGSYS.
    KillProcess,
    /// The thread does.
    KillThread,
    /// The thread gets SIGSYS.
    Trap,
    /// The call returns this errno.
    Fail(u16),
    /// The call waits for an agent's answer. With no agent it returns `ENOSYS`.
    Notify,
    /// The call is made, and reported.
    Log,
    /// The call is made.
    Allow,
}

/// A test of one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// Which argument, from 0.
    pub index: u8,
    /// The bits of it that count.
    pub mask: u64,
    /// Whether the test holds if they are less than `value`, equal to it, and greater.
    pub holds_if: [bool; 3],
    /// What they are compared with.
    pub value: u64,
}

impl Condition {
    /// Whether it holds for these arguments.
    pub fn holds(&self, arguments: &[u64; 6]) -> bool {
        let order = arguments.get(usize::from(self.index)).map(|argument| (argument & self.mask).cmp(&self.value));
        order.is_some_and(|order| self.holds_if[(order as i8 + 1) as usize])
    }
}

/// Allows or denies access to some devices. A field that is `None` matches all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceRule {
    /// Whether it allows.
    pub allow: bool,
    /// Whether they are block devices.
    pub block: Option<bool>,
    /// Their major number.
    pub major: Option<u32>,
    /// Their minor number.
    pub minor: Option<u32>,
    /// Whether it is about reading, and about writing.
    pub access: [bool; 2],
}
