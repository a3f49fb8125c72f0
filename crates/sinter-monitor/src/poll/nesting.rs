//! Which epoll instances watch which. Wake-ups and checks of readiness recurse along these links, so they must form no
//! loop, no long chain and no wide fan.

use alloc::collections::{BTreeMap, BTreeSet};

use sinter_machine::Lock;

use crate::abi::Result;
use crate::abi::errno::{EINVAL, ELOOP};

/// The most links in a chain (Linux's `EP_MAX_NESTS`).
const MAX_DEPTH: usize = 4;
/// The most chains that may pass through a new link (the largest of Linux's `path_limits` for nested instances).
const MAX_CHAINS: usize = 500;

/// From one instance to another, and the descriptor that tells links between the same two apart.
type Arrow = (usize, usize, i32);

struct Graph {
    down: BTreeSet<Arrow>,
    up: BTreeSet<Arrow>,
}

static GRAPH: Lock<Graph> = Lock::new(Graph { down: BTreeSet::new(), up: BTreeSet::new() });

/// The record that one instance watches another. Dropping it ends that.
pub(super) struct Link(Arrow);

/// The length of the longest chain from `start`, and the most chains of any one length. `ELOOP` if one meets `other`.
fn explore(arrows: &BTreeSet<Arrow>, start: usize, other: usize) -> Result<(usize, usize)> {
    let (mut level, mut depth, mut widest) = (BTreeMap::from([(start, 1usize)]), 0, 1);
    loop {
        if level.contains_key(&other) {
            return Err(ELOOP.because("the epoll instances would watch each other"));
        }
        let mut next = BTreeMap::new();
        for (from, chains) in level {
            for &(_, to, _) in arrows.range((from, 0, i32::MIN)..=(from, usize::MAX, i32::MAX)) {
                *next.entry(to).or_insert(0) += chains;
            }
        }
        if next.is_empty() {
            return Ok((depth, widest));
        }
        (widest, depth, level) = (widest.max(next.values().sum()), depth + 1, next);
    }
}

impl Link {
    /// Records that `outer` watches `inner` as descriptor `fd`, if that is allowed.
    pub(super) fn new(outer: usize, inner: usize, fd: i32) -> Result<Self> {
        let mut graph = GRAPH.lock();
        let ((below, chains_below), (above, chains_above)) =
            (explore(&graph.down, inner, outer)?, explore(&graph.up, outer, inner)?);
        if below + 1 + above > MAX_DEPTH {
            return Err(ELOOP.because("epoll instances nest at most five deep"));
        }
        if chains_below.saturating_mul(chains_above) > MAX_CHAINS && below != 0 && above != 0 {
            return Err(EINVAL.because("a wake-up would take too many paths"));
        }
        graph.down.insert((outer, inner, fd));
        graph.up.insert((inner, outer, fd));
        Ok(Self((outer, inner, fd)))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let (outer, inner, fd) = self.0;
        let mut graph = GRAPH.lock();
        graph.down.remove(&(outer, inner, fd));
        graph.up.remove(&(inner, outer, fd));
    }
}
