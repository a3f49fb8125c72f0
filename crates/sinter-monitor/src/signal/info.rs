//! What comes with a signal.

use linux_raw_sys::general::{SI_KERNEL, SI_TIMER, SI_USER};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Signal;
use crate::abi::Pid;

/// The 48 bytes of a `siginfo_t` that Linux keeps. The guest's copy has 80 zeroes more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct SigInfo {
    number: i32,
    /// `si_errno`.
    pub errno: i32,
    /// `si_code`.
    pub code: i32,
    padding: i32,
    /// The union, whose meaning depends on the signal and the code.
    pub fields: [u64; 4],
}

impl SigInfo {
    /// A signal with any code and fields.
    pub fn new(signal: Signal, code: i32, fields: [u64; 4]) -> Self {
        Self { number: signal.number(), errno: 0, code, padding: 0, fields }
    }

    /// A signal that the kernel sends.
    pub fn kernel(signal: Signal) -> Self {
        Self::new(signal, SI_KERNEL as i32, [0; 4])
    }

    /// A signal that a process sends with `kill`.
    pub fn user(signal: Signal, pid: Pid, uid: u32) -> Self {
        Self::sent(signal, SI_USER as i32, pid, uid, 0)
    }

    /// A signal with a sender and a value. For `SIGCHLD` the value is the status.
    pub fn sent(signal: Signal, code: i32, pid: Pid, uid: u32, value: u64) -> Self {
        Self::new(signal, code, [u64::from(pid as u32) | u64::from(uid) << 32, value, 0, 0])
    }

    /// A fault at an address.
    pub fn fault(signal: Signal, code: i32, address: usize) -> Self {
        Self::new(signal, code, [address as u64, 0, 0, 0])
    }

    /// The same details for another signal.
    pub fn with_signal(self, signal: Signal) -> Self {
        Self { number: signal.number(), ..self }
    }

    /// The signal. One that a guest made up and nobody checked counts as `SIGKILL`.
    pub fn signal(&self) -> Signal {
        Signal::new(self.number).unwrap_or(Signal::SIGKILL)
    }

    /// The id of the POSIX timer that sent it, if one did.
    pub fn timer_id(&self) -> Option<i32> {
        (self.code == SI_TIMER).then_some(self.fields[0] as i32)
    }

    /// The whole `siginfo_t`.
    pub fn padded(&self) -> [u8; 128] {
        let mut bytes = [0; 128];
        bytes[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        bytes
    }
}
