//! The host: a clock, cores that runnable host threads take turns on, and timers that come late.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use fastrand::Rng;

pub const US: u64 = 1_000;
pub const MS: u64 = 1_000_000;
/// The host's own tick, at which it preempts and looks at CPU timers.
pub const HOST_TICK_NS: u64 = 4 * MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// A host thread goes on, unless something has changed its epoch since.
    Step(usize, u64),
    /// Its sleep ends, likewise.
    Timeout(usize, u64),
    Alarm(usize, u64),
    /// A thread's sleep is over, whether or not the scheduler has seen that.
    Due(usize),
    /// The host event that a thread waits for arrives.
    Arrival(usize),
    WatchdogRound,
    WatchdogWatch(usize),
    Kill(usize),
    ExcuseEnds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Asleep,
    Runnable,
    /// Since this time.
    OnCore(u64),
}

struct HostThread {
    state: State,
    epoch: u64,
    cpu_ns: u64,
}

pub struct Host {
    pub now: u64,
    pub random: Rng,
    /// For how long, in all, more cores have been idle than are excused.
    pub idle_ns: u64,
    /// One for each worker that has got stuck unannounced, too lately for the watchdog to know.
    pub excused_cores: usize,
    /// The most that a timer is late by.
    pub lateness_ns: u64,
    events: BinaryHeap<Reverse<(u64, u64, Event)>>,
    free_cores: usize,
    runnable: VecDeque<usize>,
    threads: Vec<HostThread>,
}

impl Host {
    pub fn new(seed: u64, cores: usize, lateness_ns: u64) -> Self {
        let (events, runnable, threads) = Default::default();
        Self {
            now: 1_000 * MS,
            random: Rng::with_seed(seed),
            idle_ns: 0,
            excused_cores: 0,
            lateness_ns,
            events,
            free_cores: cores,
            runnable,
            threads,
        }
    }

    /// Events at one time come in a random order.
    pub fn at(&mut self, time: u64, event: Event) {
        self.events.push(Reverse((time.max(self.now), self.random.u64(..), event)));
    }

    /// Most timers are a few microseconds late, and one in twenty by anything up to the limit.
    pub fn late(&mut self, time: u64, event: Event) {
        let most_ns = if self.random.u8(..20) == 0 { self.lateness_ns } else { 10 * US };
        let time = time.max(self.now) + self.random.u64(..=most_ns);
        self.at(time, event);
    }

    /// The next event that still holds, if there is one by `end`.
    pub fn next(&mut self, end: u64) -> Option<Event> {
        loop {
            let Reverse((time, _, event)) = *self.events.peek().filter(|next| next.0.0 <= end)?;
            self.events.pop();
            if matches!(event, Event::Step(id, epoch) | Event::Timeout(id, epoch) if self.threads[id].epoch != epoch) {
                continue;
            }
            self.idle_ns += if self.free_cores <= self.excused_cores { 0 } else { time - self.now };
            self.now = time;
            return Some(event);
        }
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn start_thread(&mut self) -> usize {
        self.threads.push(HostThread { state: State::Asleep, epoch: 0, cpu_ns: 0 });
        self.wake(self.threads.len() - 1);
        self.threads.len() - 1
    }

    /// Puts a new thread in the place of one that is killed. It starts a little later.
    pub fn replace_thread(&mut self, id: usize) {
        self.sleep(id, self.now + 300 * US);
        self.threads[id].cpu_ns = 0;
    }

    pub fn cpu_clock(&self, id: usize) -> u64 {
        let thread = &self.threads[id];
        thread.cpu_ns + if let State::OnCore(since) = thread.state { self.now - since } else { 0 }
    }

    /// Has a thread that is on a core go on after so long, in the place of when it would have.
    pub fn step_after(&mut self, id: usize, delay_ns: u64) {
        if let State::OnCore(_) = self.threads[id].state {
            self.threads[id].epoch += 1;
            self.at(self.now + delay_ns, Event::Step(id, self.threads[id].epoch));
        }
    }

    pub fn wake(&mut self, id: usize) {
        if self.threads[id].state == State::Asleep {
            (self.threads[id].state, self.threads[id].epoch) = (State::Runnable, self.threads[id].epoch + 1);
            self.runnable.push_back(id);
            self.dispatch();
        }
    }

    pub fn sleep(&mut self, id: usize, until: u64) {
        let cpu_ns = self.cpu_clock(id);
        match std::mem::replace(&mut self.threads[id].state, State::Asleep) {
            State::OnCore(_) => self.free_cores += 1,
            _ => self.runnable.retain(|&other| other != id),
        }
        (self.threads[id].cpu_ns, self.threads[id].epoch) = (cpu_ns, self.threads[id].epoch + 1);
        if until != u64::MAX {
            self.late(until, Event::Timeout(id, self.threads[id].epoch));
        }
        self.dispatch();
    }

    /// Lets another thread have the core, and says whether one wanted it.
    pub fn give_way(&mut self, id: usize) -> bool {
        let is_wanted = !self.runnable.is_empty();
        if is_wanted {
            self.sleep(id, u64::MAX);
            self.wake(id);
        }
        is_wanted
    }

    /// Whether the host's tick has come since `time`, while the thread was on its core.
    pub fn has_ticked(&self, id: usize, time: u64) -> bool {
        matches!(self.threads[id].state, State::OnCore(since) if since.max(time) / HOST_TICK_NS != self.now / HOST_TICK_NS)
    }

    fn dispatch(&mut self) {
        while self.free_cores != 0
            && let Some(id) = self.runnable.pop_front()
        {
            self.free_cores -= 1;
            self.threads[id].state = State::OnCore(self.now);
            let delay_ns = self.random.u64(US..10 * US);
            self.step_after(id, delay_ns);
        }
    }
}
