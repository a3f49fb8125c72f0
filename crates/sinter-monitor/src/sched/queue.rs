//! The order in which a lane runs its threads.
//!
//! A higher rank goes first. Within a rank programs take turns of one time slice, and within a program its threads.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::Fiber;
use super::standing::RANKS;

/// How long a rank may be passed over before it gets one slice all the same.
const STARVED_NS: u64 = 50_000_000;

/// What the queue knows of its items.
pub(super) trait Ranked {
    fn rank(&self) -> usize;
    fn program(&self) -> u64;
}

impl Ranked for Fiber {
    #[inline]
    fn rank(&self) -> usize {
        self.payload().standing.rank()
    }

    #[inline]
    fn program(&self) -> u64 {
        self.payload().standing.program()
    }
}

/// The waiting threads of one rank.
struct Line<T> {
    /// Each program that has any, with its threads.
    programs: VecDeque<(u64, VecDeque<T>)>,
    /// Whether the first program's turn has begun.
    is_in_turn: bool,
    /// Since when higher ranks have gone first, or 0.
    passed_over_at: u64,
}

/// Runnable threads. The first that the running thread wakes goes next, and inherits what is left of its time slice,
/// so that execution follows the message.
pub(super) struct Queue<T = Fiber> {
    next: Option<T>,
    /// How many are in `lines`.
    waiting: usize,
    /// A bit for each line that is not empty.
    occupied: u32,
    lines: [Line<T>; RANKS],
    /// Empty lists, kept so that queueing does not allocate.
    spare: Vec<VecDeque<T>>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        let lines = core::array::from_fn(|_| Line { programs: VecDeque::new(), is_in_turn: false, passed_over_at: 0 });
        Self { next: None, waiting: 0, occupied: 0, lines, spare: Vec::new() }
    }
}

impl<T: Ranked> Queue<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        usize::from(self.next.is_some()) + self.waiting
    }

    #[inline]
    fn top_line(&self) -> Option<usize> {
        self.occupied.checked_ilog2().map(|rank| rank as usize)
    }

    /// The highest rank that is waiting.
    pub(super) fn top_rank(&self) -> Option<usize> {
        self.top_line().max(self.next.as_ref().map(T::rank))
    }

    /// Adds a thread that the running one has woken.
    #[inline(always)]
    pub(super) fn hand_over(&mut self, thread: T) {
        match self.next {
            None => self.next = Some(thread),
            Some(_) => self.push(thread),
        }
    }

    /// Adds a thread behind the others of its program.
    #[inline(never)]
    pub(super) fn push(&mut self, thread: T) {
        let (rank, program) = (thread.rank(), thread.program());
        let programs = &mut self.lines[rank].programs;
        match programs.iter_mut().find(|(other, _)| *other == program) {
            Some((_, threads)) => threads.push_back(thread),
            None => {
                let mut threads = self.spare.pop().unwrap_or_default();
                threads.push_back(thread);
                programs.push_back((program, threads));
            }
        }
        self.occupied |= 1 << rank;
        self.waiting += 1;
    }

    /// Notes that the lines below `rank` are being passed over, and returns the one that has been for too long.
    pub(super) fn starved_below(&mut self, rank: usize, now: u64) -> Option<usize> {
        if let Some(next) = self.next.take_if(|next| next.rank() < rank) {
            self.push(next);
        }
        (0..rank).filter(|lower| self.occupied >> lower & 1 != 0).find(|&lower| {
            let since = &mut self.lines[lower].passed_over_at;
            if *since == 0 {
                *since = now;
            }
            now > *since + STARVED_NS
        })
    }

    /// Takes the thread to run, and says whether it starts a time slice of its own.
    #[inline(always)]
    pub(super) fn pop(&mut self, slice_is_over: bool, now: u64) -> Option<(T, bool)> {
        if let Some(next) = self.next.take() {
            if !slice_is_over && (self.occupied == 0 || self.occupied >> next.rank() <= 1) {
                return Some((next, false));
            }
            self.push(next);
        }
        self.pop_line(slice_is_over, now)
    }

    #[inline(never)]
    fn pop_line(&mut self, slice_is_over: bool, now: u64) -> Option<(T, bool)> {
        let top = self.top_line()?;
        let rank = if self.occupied.is_power_of_two() { top } else { self.starved_below(top, now).unwrap_or(top) };
        let line = &mut self.lines[rank];
        let goes_on = line.is_in_turn && !slice_is_over && rank == top;
        if line.is_in_turn && !goes_on {
            line.programs.rotate_left(1);
        }
        (line.is_in_turn, line.passed_over_at) = (true, 0);
        self.take_first(rank).map(|thread| (thread, !goes_on))
    }

    fn take_first(&mut self, rank: usize) -> Option<T> {
        let line = &mut self.lines[rank];
        let (_, threads) = line.programs.front_mut()?;
        let thread = threads.pop_front()?;
        self.waiting -= 1;
        if threads.is_empty() {
            self.spare.extend(line.programs.pop_front().map(|(_, threads)| threads));
            line.is_in_turn = false;
            if line.programs.is_empty() {
                self.occupied &= !(1 << rank);
                line.passed_over_at = 0;
            }
        }
        Some(thread)
    }

    /// Takes a thread for another lane. The one that goes next is given up only if it is `overdue`.
    pub(super) fn steal(&mut self, overdue: bool) -> Option<T> {
        let top = self.top_line();
        self.next.take_if(|next| overdue && Some(next.rank()) > top).or_else(|| self.take_first(top?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rank, a program and a thread.
    type Item = (usize, u64, u32);

    impl Ranked for Item {
        fn rank(&self) -> usize {
            self.0
        }

        fn program(&self) -> u64 {
            self.1
        }
    }

    /// Who runs in each of `count` slices of a millisecond, if nobody ever waits.
    fn slices(threads: impl IntoIterator<Item = Item>, count: u64) -> Vec<Item> {
        let (mut queue, mut running) = (Queue::default(), None);
        threads.into_iter().for_each(|thread| queue.push(thread));
        let turn = |slice| {
            let (next, _) = queue.pop(true, slice * 1_000_000).unwrap();
            running.replace(next).into_iter().for_each(|previous| queue.push(previous));
            next
        };
        (1..=count).map(turn).collect()
    }

    #[test]
    fn programs_share_evenly_whatever_their_threads() {
        let order = slices((0..8).map(|thread| (2, 1, thread)).chain([(2, 2, 0), (2, 3, 0)]), 240);
        let turns = |program| order.iter().filter(|item| item.1 == program).count();
        assert_eq!([1, 2, 3].map(turns), [80; 3]);
        assert!((0..8).all(|thread| order.iter().filter(|item| **item == (2, 1, thread)).count() == 10));
    }

    #[test]
    fn a_lower_rank_gets_a_trickle() {
        let order = slices([(0, 1, 0), (2, 2, 0), (4, 3, 0), (4, 3, 1)], 1000);
        assert_eq!(order[0].0, 4);
        for rank in [0, 2] {
            assert!((15..=20).contains(&order.iter().filter(|item| item.0 == rank).count()));
        }
    }

    #[test]
    fn a_hand_over_does_not_pass_a_higher_rank() {
        let mut queue = Queue::default();
        queue.push((2, 1, 0));
        queue.hand_over((2, 2, 0));
        assert_eq!(queue.pop(false, 1), Some(((2, 2, 0), false)));
        queue.hand_over((0, 3, 0));
        assert_eq!(queue.pop(false, 2), Some(((2, 1, 0), true)));
        assert_eq!((queue.steal(false), queue.len()), (Some((0, 3, 0)), 0));
    }
}
