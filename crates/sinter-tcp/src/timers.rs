//! A hierarchical timing wheel with one timer for each connection. Setting and cancelling take constant time.
//!
//! Level `n` has 64 slots of 64^n ticks. A timer sits at the highest level on which its tick differs from the wheel's,
//! and moves down when its slot comes up. A deadline that moves later leaves its timer alone: the timer fires early
//! and is set again, which is cheaper than moving it for each segment.

use crate::{Micros, NEVER};
use alloc::vec::Vec;

const TICK: Micros = 128;
const SLOT_BITS: u32 = 6;
const SLOTS: usize = 1 << SLOT_BITS;
/// Enough for any tick.
const LEVELS: usize = 10;
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Node {
    /// `NEVER` while the timer is in no slot.
    tick: u64,
    slot: u16,
    previous: u32,
    next: u32,
}

const IDLE: Node = Node { tick: NEVER, slot: 0, previous: NONE, next: NONE };

pub struct Wheel {
    nodes: Vec<Node>,
    heads: Vec<u32>,
    occupied: [u64; LEVELS],
    tick: u64,
}

impl Wheel {
    pub fn new() -> Self {
        Self { nodes: Vec::new(), heads: alloc::vec![NONE; LEVELS * SLOTS], occupied: [0; LEVELS], tick: 0 }
    }

    /// Makes timer `id` fire no later than the first tick at or after `deadline`.
    pub fn fire_by(&mut self, id: u32, deadline: Micros) {
        if deadline == NEVER {
            return;
        }
        if id as usize >= self.nodes.len() {
            self.nodes.resize(id as usize + 1, IDLE);
        }
        let tick = deadline.div_ceil(TICK).max(self.tick);
        if tick < self.nodes[id as usize].tick {
            self.cancel(id);
            self.link(id, tick);
        }
    }

    fn link(&mut self, id: u32, tick: u64) {
        let level = ((tick ^ self.tick) | 1).ilog2() / SLOT_BITS;
        let position = (tick >> (level * SLOT_BITS)) as usize % SLOTS;
        let slot = level as usize * SLOTS + position;
        let next = core::mem::replace(&mut self.heads[slot], id);
        if next != NONE {
            self.nodes[next as usize].previous = id;
        }
        self.nodes[id as usize] = Node { tick, slot: slot as u16, previous: NONE, next };
        self.occupied[level as usize] |= 1 << position;
    }

    pub fn cancel(&mut self, id: u32) {
        let Some(node) = self.nodes.get_mut(id as usize).filter(|node| node.tick != NEVER) else { return };
        let Node { slot, previous, next, .. } = core::mem::replace(node, IDLE);
        let slot = usize::from(slot);
        if next != NONE {
            self.nodes[next as usize].previous = previous;
        }
        if previous != NONE {
            self.nodes[previous as usize].next = next;
        } else {
            self.heads[slot] = next;
            if next == NONE {
                self.occupied[slot / SLOTS] &= !(1 << (slot % SLOTS));
            }
        }
    }

    /// The slot that comes up next, and the tick at which it does.
    fn first_slot(&self) -> Option<(usize, u64)> {
        let level = self.occupied.iter().position(|&slots| slots != 0)?;
        let position = self.occupied[level].trailing_zeros();
        let shift = level as u32 * SLOT_BITS;
        let above = self.tick >> (shift + SLOT_BITS) << SLOT_BITS;
        Some((level * SLOTS + position as usize, (above | u64::from(position)) << shift))
    }

    /// When [`pop`](Self::pop) next has work to do.
    pub fn deadline(&self) -> Micros {
        self.first_slot().map_or(NEVER, |(_, tick)| tick.saturating_mul(TICK))
    }

    /// Removes and returns a timer that is due at `now`.
    pub fn pop(&mut self, now: Micros) -> Option<u32> {
        while let Some((slot, tick)) = self.first_slot().filter(|&(_, tick)| tick <= now / TICK) {
            self.tick = tick;
            if slot < SLOTS {
                let id = self.heads[slot];
                self.cancel(id);
                return Some(id);
            }
            while self.heads[slot] != NONE {
                let id = self.heads[slot];
                let due = self.nodes[id as usize].tick;
                self.cancel(id);
                self.link(id, due);
            }
        }
        self.tick = self.tick.max(now / TICK);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_of_every_level_fire_in_order_and_on_time() {
        let start = 987_654_321;
        let due = |id: u32| start + 3u64.pow(id) * TICK;
        let mut wheel = Wheel::new();
        assert_eq!(wheel.pop(start), None);
        (0..30).rev().for_each(|id| wheel.fire_by(id, due(id)));
        wheel.cancel(7);
        let mut fired = Vec::new();
        while wheel.deadline() != NEVER {
            let now = wheel.deadline();
            while let Some(id) = wheel.pop(now) {
                assert!((due(id)..due(id) + TICK).contains(&now));
                fired.push(id);
            }
        }
        assert_eq!(fired, (0..30).filter(|&id| id != 7).collect::<Vec<_>>());
    }

    #[test]
    fn only_an_earlier_deadline_moves_a_timer() {
        let mut wheel = Wheel::new();
        for ticks in [20, 10, 30] {
            wheel.fire_by(0, ticks * TICK);
        }
        assert_eq!(wheel.deadline(), 10 * TICK);
    }
}
