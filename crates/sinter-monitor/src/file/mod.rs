//! What a descriptor can refer to, and the table of a guest's descriptors.

pub mod anonymous;
mod bytes;
mod close;
mod description;
mod eventfd;
mod pipe;
pub mod successor;
mod table;

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;

pub use bytes::ByteQueue;
pub use description::{CloseHook, Description, Notifier, OpenFile, Ownership};
pub use eventfd::EventFd;
pub use pipe::{Contents, PipeEnd};
use sinter_machine::HostFd;
pub use table::{Descriptors, FileUse, MAX_DESCRIPTORS, Tie};

use crate::abi::errno::{EINVAL, ENOTTY, ESPIPE};
use crate::abi::{Address, Events, Result, Sink, Source, Stat};
use crate::identity::Caller;
use crate::wait::WaitQueue;

/// How a read or a write is to be made.
#[derive(Clone, Copy)]
pub struct Io<'a> {
    /// Who makes it.
    pub caller: &'a Caller,
    /// Whether it gives `EAGAIN` where it would wait.
    pub nonblocking: bool,
    /// Where, for `pread` and its kin. Given only to a file that [is positioned](File::is_positioned).
    pub offset: Option<u64>,
    /// The `RWF_*` flags.
    pub flags: u32,
}

/// A file on its way to another domain, in a form that only its own kind reads.
pub struct Packed {
    /// Its state.
    pub bytes: Vec<u8>,
    /// The files that it holds.
    pub files: Vec<OpenFile>,
}

/// An open file of any kind. It is dropped at its last close, with no lock held, and must not wait then.
pub trait File: Any + Send + Sync {
    /// Reads into `sink`, and returns how many bytes.
    fn read(&self, _io: Io, _sink: &mut Sink) -> Result<usize> {
        Err(EINVAL.because("this kind of file cannot be read"))
    }

    /// Writes from `source`, and returns how many bytes. The syscall raises `SIGPIPE` for `EPIPE`.
    fn write(&self, _io: Io, _source: &mut Source) -> Result<usize> {
        Err(EINVAL.because("this kind of file cannot be written"))
    }

    /// The host's descriptor, if it is known that every read and write is one call on it and nothing else, at any offset.
    /// It is asked with a lock held.
    fn stored(&self) -> Option<&HostFd> {
        None
    }

    /// Whether reads and writes can be made at an offset.
    fn is_positioned(&self) -> bool {
        false
    }

    /// `lseek`.
    fn seek(&self, _offset: i64, _whence: u32) -> Result<u64> {
        Err(ESPIPE)
    }

    /// What holds now: at least those of `wanted` that do, and errors and hang-ups. From this call on, changes in
    /// `wanted` are told to the [wait queue](File::wait_queue). It must not wait, and no lock may be held.
    fn readiness(&self, _wanted: Events) -> Events {
        Events::READABLE | Events::WRITABLE
    }

    /// Like [`File::readiness`], but it may leave out what the host has yet to report to the reactor. So the caller has
    /// to take the host's events first.
    fn reported_readiness(&self, wanted: Events) -> Events {
        self.readiness(wanted)
    }

    /// Like [`File::readiness`], but leaves the asking to a caller who has many files to ask about. `None` unless a `poll`
    /// of the host's descriptor gives the answer.
    fn watch_on_host(&self, _wanted: Events) -> Option<Arc<HostFd>> {
        None
    }

    /// Where changes of readiness are told, for the file's whole life. A file without one is always ready, and epoll
    /// refuses it.
    fn wait_queue(&self) -> Option<&WaitQueue> {
        None
    }

    /// Its wait queue, if it may [post](WaitQueue::post) its readiness there.
    fn notice_board(&self) -> Option<&Arc<WaitQueue>> {
        None
    }

    /// Whether its readiness can change in the host or on a device, so that its wait queue is told only when a worker
    /// looks there.
    fn hears_from_host(&self) -> bool {
        self.host_fd().is_some()
    }

    /// `fstat`.
    fn stat(&self) -> Result<Stat>;

    /// What its link in `/proc/PID/fd` reads.
    fn link_text(&self) -> Vec<u8>;

    /// The lines of `/proc/PID/fdinfo` that only its kind has.
    fn details(&self) -> String {
        String::new()
    }

    /// An ioctl other than those that act on the descriptor or its status flags.
    fn ioctl(&self, _caller: &Caller, _request: u32, _argument: Address) -> Result<usize> {
        Err(ENOTTY)
    }

    /// The status flags are about to change to `flags`. An error keeps the old ones.
    fn set_status_flags(&self, _caller: &Caller, _flags: u32) -> Result<()> {
        Ok(())
    }

    /// The host's descriptor for the same file, if there is one: for mapping it, or passing it out of the pod.
    fn host_fd(&self) -> Option<&HostFd> {
        None
    }

    /// Has a file of the kernel's with these status flags take its place, if it is of a kind that can make one itself.
    fn become_kernels(&self, _flags: u32) -> Result<()> {
        Ok(())
    }

    /// What another domain needs beside its [host descriptor](File::host_fd), if it is of a kind that has such state. It may wait.
    fn pack(&self) -> Option<Result<Packed>> {
        None
    }

    /// The host's descriptor, if closing that can sleep or fail.
    fn closes_on_host(&self) -> Option<&Arc<HostFd>> {
        None
    }

    /// The host file on which its mode, owner and times are changed, if they are not the monitor's to keep.
    fn metadata_keeper(&self, _caller: &Caller) -> Result<Option<&HostFd>> {
        Ok(self.host_fd())
    }
}
