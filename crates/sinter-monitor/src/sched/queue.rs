//! The order in which a lane runs its threads.

use alloc::collections::VecDeque;

use super::Fiber;

/// Runnable threads. The first that the running thread wakes goes next, and inherits what is left of its time slice,
/// so that execution follows the message. The others take turns.
#[derive(Default)]
pub(super) struct Queue {
    next: Option<Fiber>,
    line: VecDeque<Fiber>,
}

impl Queue {
    #[inline]
    pub(super) fn len(&self) -> usize {
        usize::from(self.next.is_some()) + self.line.len()
    }

    /// Adds a thread that the running one has woken.
    #[inline]
    pub(super) fn hand_over(&mut self, fiber: Fiber) {
        match self.next {
            None => self.next = Some(fiber),
            Some(_) => self.line.push_back(fiber),
        }
    }

    /// Adds a thread at the end of the line.
    pub(super) fn push(&mut self, fiber: Fiber) {
        self.line.push_back(fiber);
    }

    /// Takes the thread to run, and says whether it starts a time slice of its own.
    #[inline]
    pub(super) fn pop(&mut self, slice_is_over: bool) -> Option<(Fiber, bool)> {
        match self.next.take() {
            Some(next) if !slice_is_over => return Some((next, false)),
            Some(next) => self.line.push_back(next),
            None => {}
        }
        self.line.pop_front().map(|fiber| (fiber, true))
    }

    /// Takes a thread for another lane. The one that goes next is given up only if it is `overdue`.
    pub(super) fn steal(&mut self, overdue: bool) -> Option<Fiber> {
        self.line.pop_front().or_else(|| self.next.take_if(|_| overdue))
    }
}
