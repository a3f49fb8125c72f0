//! One queue of the link: moving frames between it and its stack.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::{Guard, HostFd, Lock, clock};
use sinter_nic::{AsRawFd, Receiver};
use sinter_tcp::{Config, Micros, Stack};

use super::Bypass;
use super::alarm::Alarm;
use super::output::Output;
use super::state::{Effect, State};
use crate::abi::{Events, Result};
use crate::host::reactor::Listener;
use crate::observe::capture;
use crate::sched::{Expire, Timer};

/// Frames for each hold of the state's lock, and such batches for each poll.
const BATCH: usize = 64;
const BATCHES: usize = 16;
/// A write of this size is worth a transmission by itself.
const LARGE_WRITE: usize = 16 << 10;

pub struct Queue {
    /// Its place among the link's.
    pub number: u16,
    receiver: Lock<Receiver>,
    output: Lock<Output>,
    state: Lock<State>,
    /// Whether the stack has output that was put off. Set under `state`.
    has_output: AtomicBool,
    /// Whether `answers_expected` may be above zero.
    expects_answers: AtomicBool,
    /// The most writes that wait for one transmission.
    writes_at_once: usize,
    timer: Timer,
    pub alarm: Alarm,
}

#[inline]
pub fn now() -> Micros {
    clock::rough() / 1000
}

impl Queue {
    pub fn new(number: u16, queue: sinter_nic::Queue, config: Config, writes_at_once: usize) -> Result<Arc<Self>> {
        let wake_fd = HostFd::duplicate_of(queue.receiver.wake_fd().as_raw_fd())?;
        let this = Arc::new_cyclic(|this: &Weak<Self>| Self {
            number,
            receiver: Lock::new(queue.receiver),
            output: Lock::new(Output::new(queue.transmitter)),
            state: Lock::new(State::new(Stack::new(config))),
            has_output: AtomicBool::new(false),
            expects_answers: AtomicBool::new(false),
            writes_at_once,
            timer: Timer::new(this.clone()),
            alarm: Alarm::new(wake_fd, this.clone()),
        });
        this.alarm.set()?;
        Ok(this)
    }

    /// How many frames the link has dropped on their way in, and on their way out.
    pub fn dropped(&self) -> (u64, u64) {
        let received = self.receiver.lock().dropped();
        (received, self.output.lock().dropped)
    }

    /// Lets `look` see the state, which it must leave without new output or events.
    #[inline]
    pub fn look<T>(&self, look: impl FnOnce(&mut State) -> T) -> T {
        look(&mut self.state.lock())
    }

    /// Lets `act` work on the state. What that makes the stack send leaves at once.
    #[inline]
    pub fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        self.batching(|state| (act(state), true))
    }

    /// Like [`Queue::with`] for a guest's call that hands over `bytes`, or closes. While other connections have
    /// requests that the guest has yet to answer, the frames wait for those answers, but no longer than a tick.
    #[inline]
    pub fn answer<T>(&self, bytes: usize, act: impl FnOnce(&mut State) -> T) -> T {
        let result = self.batching(|state| {
            state.answers_expected = state.answers_expected.saturating_sub(1);
            state.unsent_writes += 1;
            let urgent =
                state.answers_expected == 0 || state.unsent_writes >= self.writes_at_once || bytes >= LARGE_WRITE;
            (act(state), urgent)
        });
        if bytes >= LARGE_WRITE {
            // Acknowledgements make room for the guest's next write.
            super::get().inspect(|bypass| self.poll(bypass));
        }
        result
    }

    /// Lets `act` work on the state, and say whether the output is urgent.
    #[inline]
    pub fn batching<T>(&self, act: impl FnOnce(&mut State) -> (T, bool)) -> T {
        let mut state = self.state.lock();
        let (result, urgent) = act(&mut state);
        let has_output = self.settle(state);
        if has_output && urgent {
            self.transmit();
        }
        result
    }

    /// Releases the state and acts on its events. Returns whether it has output, which includes setting its timer.
    #[inline]
    fn settle(&self, state: Guard<State>) -> bool {
        let has_output = state.stack.has_output();
        if has_output {
            self.has_output.store(true, Relaxed);
        } else if let Some(deadline) = state.stack.deadline() {
            self.timer.set_no_later_than(deadline.saturating_mul(1000));
        }
        if state.stack.has_events() {
            drop(state);
            self.dispatch();
        }
        has_output
    }

    #[inline(never)]
    fn dispatch(&self) {
        loop {
            let mut effects: [Option<Effect>; 8] = Default::default();
            let mut state = self.state.lock();
            let count = effects.iter_mut().map_while(|slot| state.next_effect().map(|it| *slot = Some(it))).count();
            self.expects_answers.store(state.answers_expected > 0, Relaxed);
            drop(state);
            effects.iter_mut().map_while(Option::take).for_each(Effect::apply);
            if count < effects.len() {
                return;
            }
        }
    }

    pub fn transmit(&self) {
        self.transmit_at(clock::rough());
    }

    /// Runs the stack's timers, and sends what it has. The host call is made with only the transmitter held.
    fn transmit_at(&self, now_ns: u64) {
        let mut output = self.output.lock();
        let mut state = self.state.lock();
        self.has_output.store(false, Relaxed);
        state.unsent_writes = 0;
        let offered = state.stack.transmit(now_ns / 1000, &mut *output);
        let (deadline, has_events) = (state.stack.deadline(), state.stack.has_events());
        drop(state);
        let retry = output.flush(offered).map(|pause_ns| now_ns + pause_ns);
        drop(output);
        if let Some(deadline) = deadline.map(|micros| micros.saturating_mul(1000)).into_iter().chain(retry).min() {
            self.timer.set_no_later_than(deadline);
        }
        if has_events {
            self.dispatch();
        }
    }

    #[inline]
    pub fn poll(&self, bypass: &Bypass) {
        for _ in 0..BATCHES {
            if self.receive(bypass) < BATCH {
                break;
            }
        }
        if self.has_output.load(Relaxed) {
            self.transmit();
        }
    }

    /// Takes in a batch of frames unless another worker is doing so, and returns how many.
    #[inline]
    fn receive(&self, bypass: &Bypass) -> usize {
        let Some(mut receiver) = self.receiver.try_lock() else { return 0 };
        let (mut held, mut strays) = (None, alloc::vec::Vec::new());
        let count = receiver.receive(BATCH, |frame| {
            let (state, now) = held.get_or_insert_with(|| (self.state.lock(), now()));
            capture::frame([frame]);
            if bypass.queues.len() == 1 {
                state.stack.receive(*now, frame);
            } else if !state.stack.offer(*now, frame) {
                strays.push(frame.to_vec());
            }
        });
        let Some((state, now)) = held else { return count };
        if strays.is_empty() {
            drop(receiver);
            self.settle(state);
        } else {
            drop(state);
            strays.iter().for_each(|frame| self.place_stray(bypass, now, frame));
            drop(receiver);
            bypass.queues.iter().for_each(|queue| queue.with(|_| ()));
        }
        self.alarm.note_frames(now * 1000);
        count
    }

    /// The device picks a frame's queue by rules of its own, so the connection may be on another queue's stack.
    fn place_stray(&self, bypass: &Bypass, now: Micros, frame: &[u8]) {
        if !bypass.queues.iter().any(|queue| queue.state.lock().stack.offer(now, frame)) {
            self.state.lock().stack.receive(now, frame);
        }
    }

    pub fn prepare_sleep(&self) -> bool {
        if self.expects_answers.swap(false, Relaxed) {
            self.state.lock().answers_expected = 0;
        }
        // While the host has no room for the watch, workers keep polling.
        self.alarm.set().is_ok() && !self.has_output.load(SeqCst) && self.receiver.lock().prepare_sleep()
    }
}

impl Listener for Queue {
    fn notify(&self, _: Events) {
        super::get().inspect(|bypass| self.poll(bypass));
    }
}

impl Expire for Queue {
    fn expire(&self, now: u64) {
        // An acknowledgement that is waiting in the ring must count before a timeout does.
        super::get().inspect(|bypass| self.poll(bypass));
        self.transmit_at(now);
    }
}
