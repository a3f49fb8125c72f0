//! A counter that can be waited for: eventfd(2).

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use sinter_machine::{Guard, HostFd, Lock, Once};

use super::{File, Io, OpenFile, anonymous, successor};
use crate::abi::errno::{EAGAIN, EINVAL, ERESTARTNOINTR};
use crate::abi::{Events, Result, Sink, Source, Stat};
use crate::identity::Caller;
use crate::wait::{Sleepers, Until, WaitQueue};

const MAX_COUNT: u64 = u64::MAX - 1;

struct State {
    count: u64,
    /// Readers if the count is zero, and writers otherwise.
    sleepers: Sleepers,
}

/// An eventfd.
pub struct EventFd {
    state: Lock<State>,
    is_semaphore: bool,
    queue: Arc<WaitQueue>,
    /// Set under `state`.
    successor: Once<OpenFile>,
}

impl EventFd {
    /// A counter that starts at `count`. A read takes one from a semaphore, and all from any other.
    pub fn new(count: u32, is_semaphore: bool) -> Self {
        let state = Lock::new(State { count: count.into(), sleepers: Sleepers::default() });
        Self { state, is_semaphore, queue: Arc::default(), successor: Once::new() }
    }

    #[inline]
    fn lock_when(&self, io: Io, suits: impl Fn(u64) -> bool) -> Result<Guard<'_, State>> {
        let (mut state, mut outcome) = (self.state.lock(), if io.nonblocking { Err(EAGAIN) } else { Ok(()) });
        while self.successor.get().is_none() && !suits(state.count) {
            outcome?;
            (state, outcome) =
                Sleepers::sleep(&self.state, state, |state| &mut state.sleepers, &io.caller.thread, Until::Signal);
        }
        if self.successor.get().is_some() { Err(ERESTARTNOINTR) } else { Ok(state) }
    }

    /// Gives its place to the file that `make` returns, given the count and whether it is a semaphore. `make` must not wait.
    pub fn hand_over(&self, make: impl FnOnce(u64, bool) -> Result<OpenFile>) -> Result<()> {
        let mut state = self.state.lock();
        if self.successor.get().is_none() {
            let made = make(state.count, self.is_semaphore)?;
            let successor = self.successor.get_or_init(|| made);
            state.sleepers.wake_all();
            drop(state);
            successor::follow(successor, &self.queue);
        }
        Ok(())
    }

    #[inline]
    fn announce(&self, mut state: Guard<State>, events: Events) {
        state.sleepers.wake_all();
        drop(state);
        self.queue.wake(events);
    }
}

impl File for EventFd {
    fn read(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        if let Some(successor) = self.successor.get() {
            return successor.file.read(io, sink);
        }
        if sink.remaining() < 8 {
            return Err(EINVAL.because("an eventfd is read eight bytes at a time"));
        }
        let mut state = self.lock_when(io, |count| count != 0)?;
        let taken = if self.is_semaphore { 1 } else { state.count };
        state.count -= taken;
        self.announce(state, Events::WRITABLE);
        sink.put(&taken.to_ne_bytes())
    }

    fn write(&self, io: Io, source: &mut Source) -> Result<usize> {
        let mut bytes = [0; 8];
        if source.remaining() != bytes.len() {
            return Err(EINVAL.because("an eventfd is written eight bytes at a time"));
        }
        source.take(&mut bytes)?;
        if let Some(successor) = self.successor.get() {
            return successor.file.write(io, &mut Source::Monitor(&bytes));
        }
        let added = u64::from_ne_bytes(bytes);
        let most_before = MAX_COUNT.checked_sub(added).ok_or(EINVAL)?;
        let mut state = self.lock_when(io, |count| count <= most_before)?;
        state.count += added;
        self.announce(state, Events::READABLE);
        Ok(bytes.len())
    }

    fn seek(&self, _offset: i64, _whence: u32) -> Result<u64> {
        Ok(0)
    }

    fn readiness(&self, wanted: Events) -> Events {
        if let Some(successor) = self.successor.get() {
            return successor.file.readiness(wanted);
        }
        match self.state.lock().count {
            0 => Events::OUT,
            MAX_COUNT => Events::IN,
            _ => Events::IN | Events::OUT,
        }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.queue)
    }

    fn stat(&self) -> Result<Stat> {
        Ok(anonymous::stat())
    }

    fn details(&self) -> String {
        let count = self.state.lock().count;
        format!("eventfd-count: {count:16x}\neventfd-semaphore: {}\n", u8::from(self.is_semaphore))
    }

    fn set_status_flags(&self, caller: &Caller, flags: u32) -> Result<()> {
        self.successor.get().map_or(Ok(()), |successor| successor.file.set_status_flags(caller, flags))
    }

    fn host_fd(&self) -> Option<&HostFd> {
        self.successor.get()?.file.host_fd()
    }

    fn link_text(&self) -> Vec<u8> {
        anonymous::link_text("eventfd")
    }
}
