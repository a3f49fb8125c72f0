//! The monitor's end of a stand-in's socket. [`sinter_control::standin`] has the protocol.
//!
//! Dropping a [`StandIn`] hangs up, once all that it was told has been sent, and that ends the stand-in.
//!
//! Lock order: a stand-in's `replied` queue, its `state`.

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use linux_raw_sys::general::SIGCONT;
use sinter_control::standin::{self, MESSAGE_BYTES, Report, Request, WAKE_CODE};
use sinter_machine::sys::{file, packet, process};
use sinter_machine::{HostFd, Lock, Once};

use super::reactor::{self, Watch};
use crate::abi::errno::{EAGAIN, EINVAL, ESRCH};
use crate::abi::{Errno, Events, Pid, Result};
use crate::identity;
use crate::sched::{self, Expire, Thread, Timer};
use crate::wait::{Until, WaitQueue};

/// A request wakes a stopped stand-in, unless it comes just as that stops. So it is followed by pings at this pace.
const NUDGE_NS: u64 = 20_000_000;
/// How many reports wait for a listener.
const EARLY_REPORTS: usize = 1024;

/// Who hears from a stand-in. Both calls may come on any stack, with no lock held, and must not wait.
pub trait Listener: Send + Sync {
    /// The stand-in has reported something other than a reply.
    fn report(&self, report: Report);
    /// The stand-in has died. This may be said more than once.
    fn lost(&self);
}

/// A parked host process that lends a guest process its pid, group, session and terminal.
pub struct StandIn {
    this: Weak<Self>,
    watch: Arc<Watch>,
    socket: Arc<HostFd>,
    state: Lock<State>,
    replied: WaitQueue,
    nudge: Timer,
}

type Reply = Result<(i32, Option<HostFd>)>;

#[derive(Default)]
struct State {
    listener: Option<Weak<dyn Listener>>,
    reports: Vec<Report>,
    /// How many requests that have a reply were sent, and how many were answered. The counts serve as tickets.
    asked: u64,
    answered: u64,
    /// The tickets that threads wait for, and their replies once they come.
    calls: Vec<(u64, Option<Reply>)>,
    /// What did not fit in the socket: the last request of each kind, and whether it has a reply.
    backlog: VecDeque<(bool, Vec<u8>)>,
    sleep: Sleep,
    /// Its host pid, while it is stopped from outside. It has not arranged then for a request to wake it.
    held: Option<Pid>,
    /// Keeps the socket open for the backlog and the nudges.
    keeper: Option<Arc<StandIn>>,
    /// How many workers are telling the listener something.
    telling: usize,
    /// Whether its socket is another monitor's to use.
    is_released: bool,
    lost: bool,
    loss_told: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sleep {
    #[default]
    Awake,
    Stopped,
    /// It is surely awake once it has answered this ticket.
    Waking(u64),
}

impl StandIn {
    /// The stand-in at the other end of `socket`.
    pub fn new(socket: HostFd) -> Arc<Self> {
        Self::over(Arc::new(socket))
    }

    fn over(socket: Arc<HostFd>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            this: this.clone(),
            watch: Watch::new(socket.clone(), this.clone()),
            socket,
            state: Lock::default(),
            replied: WaitQueue::new(),
            nudge: Timer::new(this.clone()),
        })
    }

    /// For a process that another monitor serves. Every call fails with `ESRCH`.
    pub fn absent() -> Result<Arc<Self>> {
        static DEAD: Once<Arc<HostFd>> = Once::new();
        let socket = match DEAD.get() {
            Some(socket) => socket,
            None => packet::pair().map(|(end, _)| DEAD.get_or_init(|| Arc::new(end)))?,
        };
        let absent = Self::over(socket.clone());
        absent.state.lock().is_released = true;
        Ok(absent)
    }

    /// Waits until all that it was asked is done and all that was read has been told, and stops using it. Returns its socket,
    /// for another monitor.
    pub fn release(&self, thread: &Arc<Thread>) -> Result<HostFd> {
        let socket = file::duplicate(&self.socket)?;
        loop {
            self.call(thread, Request::Ping, &[])?;
            let mut state = self.state.lock();
            if state.asked == state.answered
                && state.backlog.is_empty()
                && state.telling == 0
                && state.sleep == Sleep::Awake
            {
                state.is_released = true;
                return Ok(socket);
            }
        }
    }

    /// Undoes [`StandIn::release`].
    pub fn take_back(&self) {
        self.update(|state| {
            state.is_released = false;
            self.receive(state);
        });
    }

    /// Closes this monitor's end of a socket that was released, so that the stand-in sees when the other monitor dies.
    pub fn let_go(&self) -> Result<()> {
        self.watch.disarm();
        file::replace(&self.socket, &Self::absent()?.socket)
    }

    /// Has `listener` told of every report, those that came earlier too, and of the stand-in's death.
    pub fn listen(&self, listener: Weak<dyn Listener>) {
        // A stand-in that cannot be heard is as good as dead.
        let deaf = self.watch.arm(Events::IN).is_err();
        self.update(|state| (state.listener, state.lost) = (Some(listener), state.lost || deaf));
    }

    /// Makes a child of this stand-in, and calls `meanwhile` once it has asked for that. Returns the child and its pid.
    pub fn fork(&self, thread: &Arc<Thread>, meanwhile: impl FnOnce()) -> Result<(Arc<Self>, Pid)> {
        let (ours, theirs) = packet::pair()
            .ok()
            .filter(|(ours, _)| !ours.is_scarce())
            .ok_or_else(|| EAGAIN.because("the pod is short of host descriptors"))?;
        let ticket = self.ask(thread, Request::Fork, &[&theirs]);
        drop(theirs);
        let (pid, _) = self.reply(thread, ticket.inspect(|_| meanwhile()))?;
        Ok((Self::new(ours), pid))
    }

    /// Sends a request that has a reply, and waits for that. Only a fatal signal ends the wait. If the stand-in has
    /// died, its listener hears of that first, so that a killed process never sees a call fail.
    pub fn call(&self, thread: &Arc<Thread>, request: Request, descriptors: &[&HostFd]) -> Reply {
        self.reply(thread, self.ask(thread, request, descriptors))
    }

    fn reply(&self, thread: &Arc<Thread>, ticket: Result<u64>) -> Reply {
        ticket.and_then(|ticket| self.await_reply(thread, ticket)).map_err(|errno| {
            self.update(|state| self.receive(state));
            let state = self.state.lock();
            let (is_lost, listener) = (state.lost, state.listener.clone());
            drop(state);
            if !is_lost {
                return errno;
            }
            // Another worker may be only on its way to say so.
            listener.and_then(|listener| listener.upgrade()).inspect(|listener| listener.lost());
            ESRCH
        })
    }

    /// Sends a request, and returns its ticket.
    fn ask(&self, thread: &Arc<Thread>, request: Request, descriptors: &[&HostFd]) -> Result<u64> {
        let mut buffer = [0; MESSAGE_BYTES];
        let bytes = standin::encode(&request, &mut buffer).ok().filter(|_| request.has_reply()).ok_or(EINVAL)?;
        if self.state.lock().is_released {
            return Err(ESRCH);
        }
        self.watch.arm(Events::IN)?;
        let send = || self.send_call(bytes, descriptors);
        send().map_or_else(|| self.replied.wait(thread, Events::IN, Until::Killed, send), Ok)?
    }

    fn await_reply(&self, thread: &Arc<Thread>, ticket: u64) -> Reply {
        // On one CPU the stand-in has often run by now.
        self.update(|state| self.receive(state));
        let outcome = self.replied.wait(thread, Events::IN, Until::Killed, || {
            let mut state = self.state.lock();
            let reply = state.calls.iter_mut().find(|(own, _)| *own == ticket).and_then(|(_, reply)| reply.take());
            reply.or_else(|| state.lost.then_some(Err(ESRCH)))
        });
        self.state.lock().calls.retain(|(own, _)| *own != ticket);
        outcome?
    }

    /// Sends a request without waiting, from any context and under any lock. A reply to it is dropped. [`Request::Ping`] continues a
    /// stand-in that was told to stop.
    pub fn tell(&self, request: Request) {
        let mut buffer = [0; MESSAGE_BYTES];
        let request = match request {
            Request::SpawnFailed { errno, cause } => {
                Request::SpawnFailed { errno, cause: &cause[..cause.floor_char_boundary(standin::CAUSE_BYTES)] }
            }
            other => other,
        };
        let Ok(bytes) = standin::encode(&request, &mut buffer) else { return };
        let mut state = self.state.lock();
        if state.is_released {
            return;
        }
        if matches!(request, Request::Stop(_)) && state.held.is_some() && state.sleep == Sleep::Stopped {
            return;
        }
        // A packet's first byte says which request it is.
        state.backlog.retain(|(_, earlier)| earlier.first() != bytes.first());
        state.backlog.push_back((request.has_reply(), bytes.to_vec()));
        self.note_sending(&mut state);
        if matches!(request, Request::Stop(_)) {
            (state.sleep, state.held) = (Sleep::Stopped, None);
        }
        if !self.flush(&mut state) || matches!(state.sleep, Sleep::Waking(_)) {
            state.keeper = self.this.upgrade().filter(|_| !state.lost);
        }
    }

    /// Whether it is not known to be stopped.
    pub fn is_awake(&self) -> bool {
        self.state.lock().sleep == Sleep::Awake
    }

    /// Notes that the stand-in, which has this host pid, was seen stopped, and says whether that is news. The next request
    /// continues it.
    pub fn note_stopped_outside(&self, host_pid: Pid) -> bool {
        // What it reported before it stopped must be heard first.
        self.update(|state| self.receive(state));
        let mut state = self.state.lock();
        let is_news = state.sleep == Sleep::Awake;
        if is_news {
            (state.sleep, state.held) = (Sleep::Stopped, Some(host_pid));
        }
        is_news
    }

    /// Continues a child stand-in that [`Report::Child`] said was stopped. The child reports no signal for it.
    pub fn wake_child(&self, pid: Pid) {
        self.tell(Request::Kill { target: pid, signal: SIGCONT as i32, queued: Some((WAKE_CODE, 0)) });
    }

    /// The call's ticket, or `None` while the socket is full.
    fn send_call(&self, bytes: &[u8], descriptors: &[&HostFd]) -> Option<Result<u64>> {
        let mut state = self.state.lock();
        if state.lost || state.is_released {
            return Some(Err(ESRCH));
        }
        let sent =
            if self.flush(&mut state) { packet::send(&self.socket, bytes, descriptors, false) } else { Err(EAGAIN) };
        if sent == Err(EAGAIN) {
            return self.watch.arm(Events::OUT).err().map(Err);
        }
        Some(sent.map(|()| {
            self.note_sending(&mut state);
            state.asked += 1;
            let ticket = state.asked;
            state.calls.push((ticket, None));
            ticket
        }))
    }

    fn note_sending(&self, state: &mut State) {
        if state.sleep == Sleep::Stopped {
            state.sleep = Sleep::Waking(state.asked + 1);
            self.nudge.set(sched::now() + NUDGE_NS);
        }
    }

    /// Sends the backlog, and says whether all of it has gone.
    fn flush(&self, state: &mut State) -> bool {
        while let Some((has_reply, bytes)) = state.backlog.front() {
            match packet::send(&self.socket, bytes, &[], false) {
                Err(EAGAIN) if self.watch.arm(Events::OUT).is_ok() => return false,
                // Any other failure means a hang-up, which reading finds too.
                sent => state.asked += u64::from(*has_reply && sent.is_ok()),
            }
            state.backlog.pop_front();
        }
        true
    }

    fn receive(&self, state: &mut State) {
        let mut buffer = [0; MESSAGE_BYTES];
        while !state.lost && !state.is_released {
            let (length, mut descriptors) = match packet::receive(&self.socket, &mut buffer, false) {
                Err(EAGAIN) => return,
                other => other.unwrap_or_default(),
            };
            let report = standin::decode(&buffer[..length]);
            let is_continued = matches!(report, Ok(Report::Signal(info)) if info.signal == SIGCONT as i32);
            if is_continued && state.held.take().is_some() {
                state.sleep = Sleep::Awake;
            }
            match report {
                Ok(Report::Reply(result)) => {
                    state.answered += 1;
                    let reply = result.map(|value| (value, descriptors.pop())).map_err(Errno::from_number);
                    let ticket = state.answered;
                    if let Some((_, slot)) = state.calls.iter_mut().find(|(own, _)| *own == ticket) {
                        *slot = Some(reply);
                    }
                }
                Ok(report) if state.listener.is_some() || state.reports.len() < EARLY_REPORTS => {
                    state.reports.push(report)
                }
                Ok(_) => {}
                Err(_) => state.lost = true,
            }
        }
    }

    /// Changes the state, and then tells whoever that concerns.
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if matches!(state.sleep, Sleep::Waking(ticket) if state.answered >= ticket) {
            (state.sleep, state.held) = (Sleep::Awake, None);
        }
        let is_busy = !state.lost && (!state.backlog.is_empty() || matches!(state.sleep, Sleep::Waking(_)));
        let keeper = core::mem::replace(&mut state.keeper, self.this.upgrade().filter(|_| is_busy));
        let has_news = !state.reports.is_empty() || state.lost != state.loss_told;
        let listener = state.listener.as_ref().filter(|_| has_news).map(Weak::upgrade);
        let news = listener.is_some().then(|| {
            let lost = state.lost;
            (core::mem::take(&mut state.reports), core::mem::replace(&mut state.loss_told, lost) != lost)
        });
        let is_telling = news.is_some();
        state.telling += usize::from(is_telling);
        drop(state);
        self.replied.wake(Events::IN);
        if let (Some(Some(listener)), Some((reports, lost))) = (listener, news) {
            reports.into_iter().for_each(|report| listener.report(report));
            if lost {
                listener.lost();
            }
        }
        if is_telling {
            self.state.lock().telling -= 1;
        }
        drop(keeper);
    }
}

impl reactor::Listener for StandIn {
    fn notify(&self, _: Events) {
        self.update(|state| {
            self.flush(state);
            self.receive(state);
        });
    }
}

impl Expire for StandIn {
    fn expire(&self, now: u64) {
        let state = self.state.lock();
        let is_waking = matches!(state.sleep, Sleep::Waking(_)) && !state.lost;
        let held = state.held;
        drop(state);
        if is_waking {
            // If this fails, the stand-in has died.
            let _ = held.map(|pid| identity::assume_pod().and_then(|()| process::resume(pid, WAKE_CODE)));
            self.tell(Request::Ping);
            self.nudge.set(now + NUDGE_NS);
        }
    }
}
