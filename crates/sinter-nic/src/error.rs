//! Why a link cannot be opened or used. Each message names the cause and, where there is one, the fix.

use alloc::string::String;
use core::net::IpAddr;
use rustix::io::Errno;

/// A failure to open or steer a link.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No interface has this name.
    #[error("there is no interface named {0} in this network namespace; `ip link` lists those there are")]
    NoInterface(String),
    /// The interface is loopback, a tunnel or the like.
    #[error("{0} is not an Ethernet interface; name one that is, such as a NIC or one end of a veth pair")]
    NotEthernet(String),
    /// The interface is a bond, a team or a VLAN, whose frames arrive on the queues of other interfaces.
    #[error("{0} is a {1} interface, which `--nic` does not serve; name a NIC that has addresses of its own")]
    Stacked(String, &'static str),
    /// The interface is a part of another, which has the addresses.
    #[error("{0} is a port of a {1}, so no packet is addressed to it; name an interface that has addresses of its own")]
    Port(String, &'static str),
    /// The namespace has filter rules, and nobody has said who may skip them.
    #[error("`--nic` would skip the firewall, which has {0}; name the peers that may skip it with `--nic-allow CIDR`")]
    Firewall(String),
    /// A neighbour answered before the program was attached, and not afterwards.
    #[error(
        "{name} stopped receiving in the mode \"{mode}\": {neighbour} no longer answers, so the pod has detached; \
         try another `--nic-mode`"
    )]
    StoppedReceiving {
        /// The interface.
        name: String,
        /// The mode that it was put in.
        mode: crate::Mode,
        /// The neighbour.
        neighbour: IpAddr,
    },
    /// The interface is switched off.
    #[error("{0} is down; bring it up with `ip link set {0} up`")]
    InterfaceDown(String),
    /// Another XDP program is attached.
    #[error("{0} is busy: it has an XDP program already (see `ip link show {0}`); stop the pod or tool that owns it")]
    ProgramAttached(String),
    /// The kernel has no hook for several programs.
    #[error("sharing {0} with another pod or XDP program needs Linux 6.6; if it is busy, stop the one that owns it")]
    CannotShare(String),
    /// Another AF_XDP socket owns a queue.
    #[error("{0} is busy: another AF_XDP socket owns its queue {1}; stop the program that holds it")]
    QueueBusy(String, u32),
    /// The packet buffers would be spread too thin.
    #[error("{name} has {queues} queues and a pod serves at most {most}; run `ethtool -L {name} combined {most}`")]
    TooManyQueues {
        /// The interface.
        name: String,
        /// How many it has.
        queues: u32,
        /// How many it may have.
        most: u32,
    },
    /// A capability is missing.
    #[error("not permitted to {0}; run as root, or with CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF and CAP_PERFMON")]
    NotPermitted(&'static str),
    /// The kernel was built without something.
    #[error("this kernel cannot {0}; use one with CONFIG_XDP_SOCKETS, CONFIG_BPF_SYSCALL and CONFIG_PACKET")]
    NotSupported(&'static str),
    /// The packet buffers cannot be pinned.
    #[error("cannot lock the packet buffers in memory; grant CAP_IPC_LOCK, or raise `ulimit -l` by {kibibytes}")]
    LockedMemory {
        /// How much more is enough.
        kibibytes: usize,
    },
    /// The steering table is full.
    #[error("too many ports or connections are steered to the pod; close some sockets")]
    TooManyPorts,
    /// The memif socket cannot be used.
    #[error("memif socket {path}: {problem}")]
    Memif {
        /// The socket, as it was given.
        path: String,
        /// The cause and the fix.
        problem: String,
    },
    /// Any other failure of a system call.
    #[error("cannot {0}: {1}")]
    System(&'static str, Errno),
}

/// Names the step that a system call belongs to.
pub(crate) trait Step<T> {
    /// For a step that anyone may take. `what` completes "cannot ...".
    fn step(self, what: &'static str) -> Result<T, Error>;
    /// For a step that needs capabilities and kernel options.
    fn privileged_step(self, what: &'static str) -> Result<T, Error>;
}

impl<T> Step<T> for Result<T, Errno> {
    fn step(self, what: &'static str) -> Result<T, Error> {
        self.map_err(|errno| Error::System(what, errno))
    }

    fn privileged_step(self, what: &'static str) -> Result<T, Error> {
        self.map_err(|errno| match errno {
            Errno::PERM | Errno::ACCESS => Error::NotPermitted(what),
            Errno::NOSYS | Errno::AFNOSUPPORT => Error::NotSupported(what),
            _ => Error::System(what, errno),
        })
    }
}

/// Why a frame was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// There is no room now. Nothing announces room: try again soon.
    #[error("the transmit queue is full")]
    Full,
    /// The link is down, or its peer offers buffers that cannot be used.
    #[error("the link is down")]
    Down,
    /// The frame is too short, too long or not of a kind that the call takes.
    #[error("the link cannot carry this frame")]
    Invalid,
}
