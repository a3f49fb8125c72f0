//! Who is at the other end: `SCM_CREDENTIALS` and `SO_PEERCRED`.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_SETGID, CAP_SETUID, CAP_SYS_ADMIN};
use linux_raw_sys::net::{SCM_CREDENTIALS, SO_PEERCRED, SO_PEERGROUPS, SOL_SOCKET};
use sinter_machine::sys::socket::Control;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::errno::{EINVAL, EPERM};
use crate::abi::{Pid, Result};
use crate::file::OpenFile;
use crate::identity::{Caller, Credentials, Ids};

/// `struct ucred`.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sender {
    pub pid: Pid,
    pub uid: u32,
    pub gid: u32,
}

impl Sender {
    /// For a message that was sent before anybody asked for credentials.
    pub const UNKNOWN: Self = Self { pid: 0, uid: 65534, gid: 65534 };

    pub fn of(caller: &Caller) -> Self {
        Self { pid: caller.pid, uid: caller.credentials.user.real, gid: caller.credentials.group.real }
    }

    /// The sender that control messages name, if the caller may claim to be it. They may hold nothing else of the
    /// socket level but descriptors.
    pub fn named_in(caller: &Caller, messages: &[Control<OpenFile>]) -> Result<Option<Self>> {
        let mut named = None;
        for message in messages {
            match message {
                Control::Plain { level: SOL_SOCKET, kind: SCM_CREDENTIALS, data } => {
                    named = Some(Self::read_from_bytes(data).map_err(|_| EINVAL)?.claimed_by(caller)?);
                }
                Control::Plain { level: SOL_SOCKET, .. } => return Err(EINVAL.because("no such control message")),
                _ => {}
            }
        }
        Ok(named)
    }

    fn claimed_by(self, caller: &Caller) -> Result<Self> {
        let own = &caller.credentials;
        let has = |ids: Ids, id| [ids.real, ids.effective, ids.saved].contains(&id);
        if self.uid == u32::MAX || self.gid == u32::MAX {
            return Err(EINVAL);
        }
        let may = (self.pid == caller.pid || own.has(CAP_SYS_ADMIN))
            && (has(own.user, self.uid) || own.has(CAP_SETUID))
            && (has(own.group, self.gid) || own.has(CAP_SETGID));
        if may { Ok(self) } else { Err(EPERM.because("the credentials are not the sender's")) }
    }

    pub fn to_message<F>(self) -> Control<F> {
        Control::Plain { level: SOL_SOCKET, kind: SCM_CREDENTIALS, data: self.as_bytes().to_vec() }
    }
}

/// The process that connected, listened or made a pair, as it was then.
#[derive(Clone)]
pub struct Party {
    pid: Pid,
    credentials: Arc<Credentials>,
}

impl Party {
    /// The options that it can [report](Self::report).
    pub const OPTIONS: [u32; 2] = [SO_PEERCRED, SO_PEERGROUPS];

    pub fn of(caller: &Caller) -> Self {
        Self { pid: caller.pid, credentials: caller.credentials.clone() }
    }

    /// Makes a host call with the credentials that it had.
    pub fn on_host<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        crate::sched::host_call(|| self.credentials.assume().and_then(|()| call()))
    }

    /// Two connected sockets of the kernel's, whose `SO_PEERCRED` gives its user and group.
    pub fn kernel_pair(&self, style: u32) -> Result<[Option<sinter_machine::HostFd>; 2]> {
        self.on_host(|| sinter_machine::sys::socket::pair(linux_raw_sys::net::AF_UNIX, style, 0))
            .map(|pair| pair.map(Some))
    }

    /// The value of `SO_PEERCRED` or `SO_PEERGROUPS`.
    pub fn report(&self, name: u32) -> Option<Vec<u8>> {
        let own = &self.credentials;
        match name {
            SO_PEERCRED => {
                Some(Sender { pid: self.pid, uid: own.user.effective, gid: own.group.effective }.as_bytes().to_vec())
            }
            SO_PEERGROUPS => Some(own.groups.as_bytes().to_vec()),
            _ => None,
        }
    }
}
