//! Guests' threads, as scripts, and the records that the checks read.

use std::collections::VecDeque;
use std::sync::Arc;

use sinter_sched::{Entity, Platform};

#[derive(Default)]
pub struct Simulated;

/// The right to run the thread with this index.
pub struct Token(pub usize, pub Arc<Entity<Simulated>>);

impl Platform for Simulated {
    type Thread = Token;
    type Space = usize;
    type Worker = usize;

    fn entity(thread: &Token) -> &Entity<Self> {
        &thread.1
    }
}

/// Each length is in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Compute(u64),
    /// Sends a message to the thread's partner.
    Send,
    /// Waits for one, unless the partner has ended.
    Receive,
    Sleep(u64),
    /// Waits for a host event that comes after so long.
    AwaitHost(u64),
    /// A host call that sleeps, and whether the caller expects it to.
    Call(u64, bool),
    PageFault(u64),
    Yield,
}

pub struct Thread {
    pub entity: Arc<Entity<Simulated>>,
    pub space: usize,
    pub script: VecDeque<Step>,
    pub partner: Option<usize>,
    pub messages: usize,
    /// Here while it waits.
    pub parked: Option<Token>,
    /// Whether it waits for a tick's verdict to pass, and then ticks again.
    pub is_held: bool,
    pub has_ended: bool,
    /// Since when it could have run: the time, and the host's idle time then.
    pub runnable_since: Option<(u64, u64)>,
    /// The CPU time that it really had.
    pub computed_ns: u64,
}

/// The worst that any thread has met between becoming runnable and running.
#[derive(Debug, Default)]
pub struct Waits {
    pub longest_ns: u64,
    /// The most time in one wait for which a core was idle.
    pub beside_idle_core_ns: u64,
}
