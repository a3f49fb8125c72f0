//! The protocol of a stand-in's socket.
//!
//! The monitor sends [`Request`]s, and the stand-in sends [`Report`]s. Requests that [have a
//! reply](Request::has_reply) are answered in order, but other reports may come between. End of file means death, in
//! both directions. Pids are those of the stand-in's own pid namespace.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::native::SignalSets;

/// The size of the largest message, and so of the buffers for [`encode`] and for receiving.
pub const MESSAGE_BYTES: usize = 512;
/// The longest cause that fits in [`Request::SpawnFailed`].
pub const CAUSE_BYTES: usize = MESSAGE_BYTES - 16;
/// The `si_code` of a SIGCONT that only wakes a stand-in, and is not reported (`SI_SIGIO`).
pub const WAKE_CODE: i32 = -5;

/// The most groups of a [`SocketCaller`].
pub const MOST_GROUPS: usize = 64;

/// To a stand-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Make a child stand-in, which serves the socket beside this message. Replies with the child's pid.
    Fork,
    /// `setsid`. Replies with the session.
    SetSid,
    /// `setpgid`, for the stand-in or one of its children.
    SetPgid {
        /// Which process; 0 for the stand-in itself.
        pid: i32,
        /// Its new group.
        group: i32,
    },
    /// `kill`, or `sigqueue`, with the guest's credentials. A copy that reaches the sender is reported like any other.
    Kill {
        /// A pid, or a negated group.
        target: i32,
        /// The signal, or 0.
        signal: i32,
        /// For `rt_sigqueueinfo`: the `si_code` and the `si_value`.
        queued: Option<(i32, u64)>,
    },
    /// An ioctl on the terminal beside this message. Replies with the ioctl's result.
    Terminal(TerminalCall),
    /// Opens `/dev/tty` with these flags. The descriptor is beside the reply.
    OpenTerminal(u32),
    /// Only replies, which shows that every earlier request has been carried out.
    Ping,
    /// The program of a [`Spawn`](crate::spawn::Spawn) has been loaded. No reply.
    Started,
    /// The program of a [`Spawn`](crate::spawn::Spawn) could not be loaded. No reply.
    SpawnFailed {
        /// What `execve` would have returned.
        errno: i32,
        /// The cause in words, or nothing if the errno says it all.
        cause: &'a str,
    },
    /// Sets the name that `ps` shows, padded with NULs. No reply.
    SetName([u8; 16]),
    /// Takes on the guest's ids, which decide who may signal it and whom it may signal. No reply.
    SetCredentials {
        /// The real, effective and saved user.
        uids: [u32; 3],
        /// The real, effective and saved group.
        gids: [u32; 3],
        /// The effective capabilities.
        capabilities: u64,
    },
    /// Stops a root stand-in with its guest's signal. The next request, or a SIGCONT, continues it. No reply.
    Stop(i32),
    /// Ends with this wait status. No reply.
    Exit(i32),
    /// A call on the Unix socket beside this message. A second descriptor is the file of the socket that it is aimed
    /// at. Replies with the call's result, or with `EPERM` if the stand-in is not who the caller is.
    Socket(#[serde(borrow)] SocketCaller<'a>, #[serde(borrow)] SocketCall<'a>),
    /// Writes these bytes to the file beside this message. Replies with their number.
    Write(&'a [u8]),
    /// Takes on a setting of the guest's, so that tools outside the pod read it. Replies with 0.
    Show(#[serde(borrow)] Setting<'a>),
    /// Changes a setting of this process outside the pod, with the guest's credentials. Replies with 0.
    Impose(i32, #[serde(borrow)] Setting<'a>),
    /// `tgkill` or `tkill`, with the guest's credentials. Replies with 0.
    KillThread {
        /// The thread's process, for `tgkill`.
        process: Option<i32>,
        /// The thread.
        thread: i32,
        /// The signal, or 0.
        signal: i32,
    },
    /// `epoll_ctl` on the instance beside this message, for the second descriptor there. Replies with 0.
    Watch {
        /// One of `EPOLL_CTL_*`.
        operation: u32,
        /// The number by which the instance is to know the descriptor.
        number: i32,
        /// The `EPOLL*` bits.
        bits: u32,
        /// What comes back with its events.
        data: u64,
    },
    /// Has a root stand-in sent this signal, or none for 0, when its parent ends. Replies with 0.
    SetParentDeathSignal(i32),
    /// Replies with a new Unix socket, whose `SO_PEERCRED` gives the stand-in's pid in the receiver's namespace.
    Identify,
    /// Takes on the guest's ids and groups, and gives up every other right for good, since a monitor that has no more is
    /// serving the guest now. Replies with 0.
    Confine {
        /// The real, effective and saved user.
        uids: [u32; 3],
        /// The real, effective and saved group.
        gids: [u32; 3],
        /// The supplementary groups, at most [`MOST_GROUPS`], as an array of `gid_t`.
        groups: &'a [u8],
        /// The effective capabilities.
        effective: u64,
        /// The permitted capabilities.
        permitted: u64,
        /// The bounding set.
        bounding: u64,
        /// The `SECBIT_*` flags.
        secure_bits: u32,
    },
    /// Sets `no_new_privs`. Replies with 0.
    BarPrivileges,
    /// Takes on the stand-ins' seccomp allow-list, and so can never execute a program. Replies with 0.
    Seal,
    /// Leaves signals pending from now on, since [`Request::Execute`] will come. Replies with 0.
    Prepare,
    /// Executes a program on [plain Linux](crate::native). No reply.
    Execute(SignalSets),
    /// Replies with 1 if the stand-in looks after the pod too, which would end with an exec. Otherwise with 0.
    IsSupervisor,
    /// Replies with 0, and ends with this wait status once the pipe beside this message is hung up. Its parent will be on
    /// plain Linux by then.
    EndAs(i32),
}

/// A setting of a process's that others can read and change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setting<'a> {
    /// A resource limit.
    Limit {
        /// One of `RLIMIT_*`.
        resource: u32,
        /// The limit in force.
        soft: u64,
        /// How far it may be raised.
        hard: u64,
    },
    /// The first thread's scheduling policy.
    Policy {
        /// One of `SCHED_*`.
        kind: u32,
        /// The real-time priority.
        priority: u32,
        /// Whether children start without its privileges.
        resets_on_fork: bool,
    },
    /// Its nice value.
    Nice(i32),
    /// The mask of the CPUs that the first thread may run on.
    Cpus(&'a [u8]),
}

/// Who makes a [`SocketCall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketCaller<'a> {
    /// The real and effective user, then the real and effective group.
    pub ids: [u32; 4],
    /// The supplementary groups, at most [`MOST_GROUPS`], as an array of `gid_t`.
    pub groups: &'a [u8],
}

/// The calls that give a peer the caller's pid. A name is an abstract one, and counts only if no file is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketCall<'a> {
    /// `listen`, with its backlog.
    Listen(i32),
    /// `connect`, with the name.
    Connect(&'a [u8]),
    /// `send`, with the bytes.
    Send(&'a [u8]),
    /// `sendto`, with the bytes and the name.
    SendTo(&'a [u8], &'a [u8]),
}

impl Request<'_> {
    /// Whether a [`Report::Reply`] answers this request.
    pub fn has_reply(&self) -> bool {
        use Request::{Execute, Exit, SetCredentials, SetName, SpawnFailed, Started, Stop};
        !matches!(
            self,
            Started | SpawnFailed { .. } | SetName(_) | SetCredentials { .. } | Stop(_) | Exit(_) | Execute(_)
        )
    }
}

/// The ioctls that depend on the caller's controlling terminal. None raises SIGTTOU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TerminalCall {
    /// `TIOCSCTTY`, with its argument.
    Acquire(i32),
    /// `TIOCNOTTY`.
    Release,
    /// `TIOCGPGRP`.
    Foreground,
    /// `TIOCSPGRP`.
    SetForeground(i32),
    /// `TIOCGSID`.
    Session,
    /// `TIOCSWINSZ`. Replies with 1 if that sent the stand-in a SIGWINCH, which is then not reported.
    Resize([u16; 4]),
}

/// From a stand-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// The value, or the errno, of the oldest unanswered request.
    Reply(Result<i32, i32>),
    /// The stand-in received a signal.
    Signal(SignalInfo),
    /// Somebody outside the pod stopped or continued a child stand-in. A stopped one serves no request.
    Child {
        /// The child's pid.
        pid: i32,
        /// Whether it is stopped now.
        stopped: bool,
    },
    /// A child has changed, which may be running a program on plain Linux.
    Native {
        /// The child's pid.
        pid: i32,
        /// Its wait status.
        status: i32,
        /// Its user time and its system time, in microseconds, and its largest resident set in KiB.
        usage: [u64; 3],
    },
    /// Somebody has written a file of a root stand-in's in `/proc`.
    Written,
}

/// The fields of a `siginfo_t` that a signal from outside can carry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignalInfo {
    /// `si_signo`.
    pub signal: i32,
    /// `si_code`.
    pub code: i32,
    /// `si_pid`.
    pub pid: i32,
    /// `si_uid`.
    pub uid: u32,
    /// `si_value`.
    pub value: u64,
}

/// Writes `message` to `buffer`, and returns the packet.
pub fn encode<'b>(message: &impl Serialize, buffer: &'b mut [u8; MESSAGE_BYTES]) -> Result<&'b [u8], Error> {
    postcard::to_slice(message, buffer).map(|packet| &*packet).map_err(|_| Error::TooLarge)
}

/// Reads the message in `packet`.
pub fn decode<'a, M: Deserialize<'a>>(packet: &'a [u8]) -> Result<M, Error> {
    postcard::from_bytes(packet).map_err(|_| Error::Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_cause_fits() {
        let cause = "x".repeat(CAUSE_BYTES);
        let request = Request::SpawnFailed { errno: i32::MIN, cause: &cause };
        assert_eq!(decode(encode(&request, &mut [0; MESSAGE_BYTES]).unwrap()), Ok(request));
    }
}
