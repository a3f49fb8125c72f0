//! The order in which a lane runs its threads.
//!
//! A higher rank goes first. Within a rank programs take turns of one time slice, and within a program its threads.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use super::Fiber;
use super::standing::RANKS;

/// How long a rank may be passed over before it gets one slice all the same.
const STARVED_NS: u64 = 50_000_000;
/// How long threads may hand over to each other while another woken one waits. Less costs throughput: each change
/// of program finds cold caches.
const CHAIN_NS: u64 = 40_000;

/// What the queue knows of its items.
pub(super) trait Ranked {
    fn rank(&self) -> usize;
    fn program(&self) -> u64;
    /// Whether it comes from a wait, and so is likely to wait again soon. This must not change while it is queued.
    fn was_woken(&self) -> bool;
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

    #[inline]
    fn was_woken(&self) -> bool {
        self.payload().waits.load(Relaxed)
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
/// so that execution follows the message. Such a chain lets other woken threads into its slice now and then.
pub(super) struct Queue<T = Fiber> {
    next: Option<T>,
    /// How many are in `lines`.
    waiting: usize,
    /// How many of those were woken.
    woken: usize,
    /// When the present chain of hand-overs first passed one of those, or 0.
    passed_woken_at: u64,
    /// A bit for each line that is not empty.
    occupied: u32,
    lines: [Line<T>; RANKS],
    /// Empty lists, kept so that queueing does not allocate.
    spare: Vec<VecDeque<T>>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        let lines = core::array::from_fn(|_| Line { programs: VecDeque::new(), is_in_turn: false, passed_over_at: 0 });
        Self { next: None, waiting: 0, woken: 0, passed_woken_at: 0, occupied: 0, lines, spare: Vec::new() }
    }
}

impl<T: Ranked> Queue<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        usize::from(self.next.is_some()) + self.waiting
    }

    /// Whether any of them has been woken, and not preempted.
    pub(super) fn has_woken(&self) -> bool {
        self.next.is_some() || self.woken != 0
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
        self.woken += usize::from(thread.was_woken());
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
                return Some((if self.woken == 0 { next } else { self.follow_chain(next, now) }, false));
            }
            self.push(next);
        }
        self.pop_line(slice_is_over, now)
    }

    /// `next`, or a woken thread of its rank that hand-overs have passed for long enough.
    #[inline(never)]
    fn follow_chain(&mut self, next: T, now: u64) -> T {
        if self.passed_woken_at == 0 {
            self.passed_woken_at = now;
        }
        if now < self.passed_woken_at + CHAIN_NS {
            return next;
        }
        self.passed_woken_at = 0;
        let starts_woken = |(_, threads): &(u64, VecDeque<T>)| threads.front().is_some_and(T::was_woken);
        let place = self.lines[next.rank()].programs.iter().position(starts_woken);
        let Some(passed) = place.and_then(|place| self.take_from(next.rank(), place)) else { return next };
        self.push(next);
        passed
    }

    #[inline(never)]
    fn pop_line(&mut self, slice_is_over: bool, now: u64) -> Option<(T, bool)> {
        self.passed_woken_at = 0;
        let top = self.top_line()?;
        let rank = if self.occupied.is_power_of_two() { top } else { self.starved_below(top, now).unwrap_or(top) };
        let line = &mut self.lines[rank];
        let goes_on = line.is_in_turn && !slice_is_over && rank == top;
        if line.is_in_turn && !goes_on {
            line.programs.rotate_left(1);
        }
        (line.is_in_turn, line.passed_over_at) = (true, 0);
        self.take_from(rank, 0).map(|thread| (thread, !goes_on))
    }

    /// Whether all that wait are in the line of this rank.
    pub(super) fn has_only(&self, rank: usize) -> bool {
        self.next.is_none() && self.occupied & !(1 << rank) == 0
    }

    /// The least `key` among the first threads of a line's programs, and that program's place.
    pub(super) fn least<K: Ord>(&self, rank: usize, key: impl Fn(&T) -> Option<K>) -> Option<(K, usize)> {
        let programs = self.lines[rank].programs.iter().enumerate();
        programs.filter_map(|(place, (_, threads))| Some((key(threads.front()?)?, place))).min()
    }

    /// Takes the first thread of the program at this place in a line.
    pub(super) fn take_from(&mut self, rank: usize, place: usize) -> Option<T> {
        let line = &mut self.lines[rank];
        let (_, threads) = line.programs.get_mut(place)?;
        let thread = threads.pop_front()?;
        self.waiting -= 1;
        self.woken -= usize::from(thread.was_woken());
        if threads.is_empty() {
            self.spare.extend(line.programs.remove(place).map(|(_, threads)| threads));
            line.is_in_turn &= place != 0;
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
        self.next.take_if(|next| overdue && Some(next.rank()) > top).or_else(|| self.take_from(top?, 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rank, a program and a thread. Threads from [`WOKEN`] up come from a wait.
    type Item = (usize, u64, u32);

    const WOKEN: u32 = 100;

    impl Ranked for Item {
        fn rank(&self) -> usize {
            self.0
        }

        fn program(&self) -> u64 {
            self.1
        }

        fn was_woken(&self) -> bool {
            self.2 >= WOKEN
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
    fn a_chain_lets_woken_threads_in_and_keeps_its_slice() {
        let (mut queue, chain, computing, woken) = (Queue::default(), (2, 1, WOKEN), (2, 2, 0), (2, 3, WOKEN));
        queue.push(computing);
        queue.push(woken);
        let mut hand_over = |now| {
            queue.hand_over(chain);
            queue.pop(false, now)
        };
        assert_eq!([1, CHAIN_NS].map(&mut hand_over), [Some((chain, false)); 2]);
        assert_eq!(hand_over(CHAIN_NS + 1), Some((woken, false)));
        assert_eq!([0; 2].map(|_| queue.pop(true, 1_000_000).unwrap().0), [computing, chain]);
        assert!(!queue.has_woken());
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
