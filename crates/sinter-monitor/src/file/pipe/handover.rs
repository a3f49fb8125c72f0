//! Giving a pipe's place to one of the kernel's.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use super::PipeEnd;
use crate::abi::{PAGE_SIZE, Result};
use crate::file::{OpenFile, successor};

/// What a pipe's successor has to be like.
pub struct Contents {
    /// The unread bytes, and whether each part is a packet.
    pub parts: Vec<(Vec<u8>, bool)>,
    /// Its size.
    pub size: usize,
    /// The status flags of its reading end, and of its writing end.
    pub flags: [u32; 2],
}

impl PipeEnd {
    /// Gives the pipe's place to the two ends that `make` returns. That must not wait.
    pub fn hand_over(&self, make: impl FnOnce(Contents) -> Result<[OpenFile; 2]>) -> Result<()> {
        let mut state = self.pipe.state.lock();
        if self.pipe.has_moved.load(SeqCst) {
            return Ok(());
        }
        let size = state.buffer.most_pages * PAGE_SIZE;
        let ends = make(Contents { parts: state.buffer.contents()?, size, flags: state.flags })?;
        let are_open = [state.readers != 0, state.writers != 0];
        state.successors = [0, 1].map(|index| are_open[index].then(|| ends[index].clone()));
        self.pipe.has_moved.store(true, SeqCst);
        state.buffer.discard(usize::MAX);
        state.waiting_readers.wake_all();
        state.waiting_writers.wake_all();
        drop(state);
        ends.iter().for_each(|end| successor::follow(end, &self.pipe.queue));
        Ok(())
    }

    /// The end of the kernel's pipe that has taken this one's place: the writing one if `writes`.
    #[inline]
    pub(super) fn successor_for(&self, writes: bool) -> Option<&OpenFile> {
        if !self.pipe.has_moved.load(SeqCst) {
            return None;
        }
        let own = &self.successors[usize::from(writes)];
        own.get().or_else(|| {
            let end = self.pipe.state.lock().successors[usize::from(writes)].clone()?;
            Some(own.get_or_init(|| end))
        })
    }

    /// The same for the way that it is open. One that is open both ways gives the reading end.
    #[inline]
    pub fn successor(&self) -> Option<&OpenFile> {
        self.successor_for(!self.reads)
    }
}
