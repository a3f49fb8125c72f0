//! A driver for the core, in the shape of the monitor's, on the simulated host.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sinter_sched::tuning::{ROUND_NS, STALL_NS};
use sinter_sched::{Action, NEVER, Pod, Search, Settings, Sleep, Spare, Verdict};

use crate::guest::{Simulated, Step, Thread, Token, Waits};
use crate::host::{Event, HOST_TICK_NS, Host, US};

type Worker = &'static sinter_sched::Worker<Simulated>;

/// What setting an alarm takes in a virtual machine, before the guest runs.
const ALARM_COST_NS: u64 = 8 * US;

enum Doing {
    Starting,
    Spare,
    Searching,
    Sleeping(Sleep),
    /// Guest code, since this reading of the worker's CPU clock.
    Running(Token, u64),
    /// A host call if it says so, or else a page fault, until this time.
    Stuck(Token, bool, u64),
    Ended,
}

struct HostWorker {
    core: Worker,
    space: usize,
    doing: Doing,
    needs_tick: bool,
    alarm_at: u64,
    stepped_at: u64,
}

struct Space {
    core: &'static sinter_sched::Space<Simulated>,
    timers: BTreeSet<(u64, usize)>,
    /// Threads whose host events have come, and have not been polled for.
    events: Vec<usize>,
    is_watched: bool,
    is_rung: bool,
    workers: Vec<usize>,
    threads: usize,
}

thread_local!(static ACTIONS: RefCell<Vec<Action<Simulated>>> = RefCell::default());

fn out(action: Action<Simulated>) {
    ACTIONS.with_borrow_mut(|actions| actions.push(action));
}

pub struct World {
    pub host: Host,
    pub pod: &'static Pod<Simulated>,
    pub threads: Vec<Thread>,
    pub waits: Waits,
    /// How many host calls have been interrupted.
    pub interruptions: usize,
    /// How many have had to hold an alarm back.
    pub alarm_holds: usize,
    spaces: Vec<Space>,
    workers: Vec<HostWorker>,
    round_at: u64,
}

impl World {
    pub fn new(seed: u64, cores: usize, lateness_ns: u64) -> Self {
        let pod = Box::leak(Box::new(Pod::new(Settings { workers: cores, cpus: cores, spins: false })));
        let (mut host, (threads, waits, spaces, workers)) = (Host::new(seed, cores, lateness_ns), Default::default());
        host.at(0, Event::WatchdogRound);
        Self { host, pod, threads, waits, interruptions: 0, alarm_holds: 0, spaces, workers, round_at: 0 }
    }

    pub fn open_space(&mut self) -> usize {
        let (index, (timers, events, workers)) = (self.spaces.len(), Default::default());
        let core = sinter_sched::Space::new(self.pod, index);
        core.open(out);
        self.spaces.push(Space { core, timers, events, is_watched: false, is_rung: false, workers, threads: 0 });
        self.start_worker(index);
        index
    }

    /// Adds a thread, which is runnable once `prepare` has seen it.
    pub fn spawn(
        &mut self,
        space: usize,
        script: impl IntoIterator<Item = Step>,
        prepare: impl FnOnce(&mut Thread),
    ) -> usize {
        let (index, entity, script) = (self.threads.len(), Arc::default(), script.into_iter().collect());
        let runnable_since = Some((self.host.now, self.host.idle_ns));
        let mut thread = Thread {
            entity,
            space,
            script,
            partner: None,
            messages: 0,
            parked: None,
            is_held: false,
            has_ended: false,
            runnable_since,
            computed_ns: 0,
        };
        prepare(&mut thread);
        self.spaces[space].core.admit(&thread.entity);
        self.spaces[space].threads += 1;
        sinter_sched::Space::wake_from_outside(Token(index, thread.entity.clone()), self.host.now, out);
        self.threads.push(thread);
        self.perform(None);
        index
    }

    /// How many host threads are alive.
    pub fn workers(&self) -> usize {
        self.workers.iter().filter(|worker| !matches!(worker.doing, Doing::Ended)).count()
    }

    pub fn run_for(&mut self, span_ns: u64) {
        let end = self.host.now + span_ns;
        while let Some(event) = self.host.next(end) {
            let now = self.host.now;
            match event {
                Event::Step(id, _) => self.step(id),
                Event::Timeout(id, _) => self.host.wake(id),
                Event::Alarm(id, time) if self.workers[id].alarm_at == time => self.kick(id),
                Event::Due(thread) if self.threads[thread].parked.is_some() => self.mark_runnable(thread),
                Event::Arrival(thread) => self.arrive(thread),
                Event::WatchdogRound if now >= self.round_at => {
                    self.round_at = NEVER;
                    self.wake_watchdog_by(self.pod.watchdog_round(now, out));
                }
                Event::WatchdogWatch(space) => self.wake_watchdog_by(self.spaces[space].core.on_host_event(now, out)),
                Event::ExcuseEnds => self.host.excused_cores -= 1,
                Event::Kill(space) => self.kill(space),
                Event::Alarm(..) | Event::WatchdogRound | Event::Due(_) => {}
            }
            self.perform(if let Event::Step(id, _) = event { Some(id) } else { None });
        }
    }

    fn wake_watchdog_by(&mut self, time: u64) {
        if time < self.round_at {
            self.round_at = time;
            self.host.late(time, Event::WatchdogRound);
        }
    }

    fn perform(&mut self, caller: Option<usize>) {
        for action in ACTIONS.take() {
            match action {
                Action::Wake(worker) => {
                    if matches!(self.workers[worker.driver].doing, Doing::Spare | Doing::Sleeping(Sleep::Futex(_))) {
                        self.host.wake(worker.driver);
                    }
                }
                Action::Ring(space) => {
                    self.spaces[space.driver].is_rung = true;
                    self.wake_poller(space.driver);
                }
                Action::RingPeers(_) => unreachable!("no script has another monitor"),
                Action::Preempt(worker) => self.kick(worker.driver),
                Action::Interrupt(worker) => {
                    if let Doing::Stuck(_, true, _) = self.workers[worker.driver].doing {
                        self.interruptions += 1;
                        self.ensure_spare(worker.space().driver);
                    }
                }
                Action::SetAlarm(NEVER) => self.workers[caller.unwrap()].alarm_at = NEVER,
                Action::SetAlarm(time) => {
                    let id = caller.expect("only a worker sets its alarm");
                    self.workers[id].alarm_at = time;
                    self.host.late(time, Event::Alarm(id, time));
                    if let Doing::Running(_, since) = &mut self.workers[id].doing {
                        *since += ALARM_COST_NS;
                        self.host.step_after(id, ALARM_COST_NS);
                    }
                }
                Action::Watch(space) => {
                    self.spaces[space.driver].is_watched = true;
                    self.tell_watchdog(space.driver);
                }
                Action::WakeWatchdog => self.wake_watchdog_by(self.host.now),
            }
        }
    }

    fn kick(&mut self, id: usize) {
        if !std::mem::replace(&mut self.workers[id].needs_tick, true)
            && matches!(self.workers[id].doing, Doing::Running(..))
        {
            self.host.step_after(id, US);
        }
    }

    fn start_worker(&mut self, space: usize) {
        let id = self.host.start_thread();
        let core = Box::leak(Box::new(sinter_sched::Worker::new(id as u32 + 1, id)));
        self.workers.push(HostWorker {
            core,
            space,
            doing: Doing::Starting,
            needs_tick: false,
            alarm_at: NEVER,
            stepped_at: 0,
        });
        self.spaces[space].workers.push(id);
    }

    fn ensure_spare(&mut self, space: usize) {
        let core = self.spaces[space].core;
        let start = || {
            self.start_worker(space);
            Ok::<_, ()>(())
        };
        core.ensure_spare(start).unwrap();
    }

    fn arrive(&mut self, thread: usize) {
        let space = self.threads[thread].space;
        if self.threads[thread].parked.is_some() {
            self.mark_runnable(thread);
        }
        self.spaces[space].events.push(thread);
        self.wake_poller(space);
        self.tell_watchdog(space);
    }

    fn wake_poller(&mut self, space: usize) {
        let polls = |&id: &usize| matches!(self.workers[id].doing, Doing::Sleeping(Sleep::Events { .. }));
        self.spaces[space].workers.iter().copied().filter(polls).for_each(|id| self.host.wake(id));
    }

    fn tell_watchdog(&mut self, space: usize) {
        if !self.spaces[space].events.is_empty() && std::mem::take(&mut self.spaces[space].is_watched) {
            self.host.late(0, Event::WatchdogWatch(space));
        }
    }

    /// Kills the space's host threads wherever they are. As in the monitor, new ones go on from there, with every sleep
    /// and host call cut short, and its threads end as soon as they run again.
    fn kill(&mut self, space: usize) {
        for id in self.spaces[space].workers.clone() {
            match &mut self.workers[id].doing {
                Doing::Ended => continue,
                Doing::Stuck(_, _, until) => *until = 0,
                Doing::Running(_, since) => *since = 0,
                _ => {}
            }
            self.host.replace_thread(id);
            self.workers[id].core.restart_cpu_clock();
            self.workers[id].needs_tick = true;
        }
        for index in 0..self.threads.len() {
            if self.threads[index].space == space {
                self.threads[index].script.clear();
                if let Some(token) = self.threads[index].parked.take() {
                    self.mark_runnable(index);
                    sinter_sched::Space::wake_from_outside(token, self.host.now, out);
                }
            }
        }
    }

    fn mark_runnable(&mut self, thread: usize) {
        self.threads[thread].runnable_since.get_or_insert((self.host.now, self.host.idle_ns));
    }

    fn wake(&mut self, id: usize, thread: usize, waker: Option<&Token>) {
        if let Some(token) = self.threads[thread].parked.take() {
            self.mark_runnable(thread);
            self.workers[id].core.wake_thread(token, waker.map(|waker| &*waker.1), || self.host.now, out);
        }
    }

    fn fire_timers(&mut self, id: usize, running: Option<&Token>) {
        let space = self.workers[id].space;
        while let Some(&(_, thread)) = self.spaces[space].timers.first().filter(|first| first.0 <= self.host.now) {
            self.spaces[space].timers.pop_first();
            self.wake(id, thread, running);
        }
        self.spaces[space].core.set_deadline(self.spaces[space].timers.first().map_or(NEVER, |first| first.0));
    }

    fn poll(&mut self, id: usize, running: Option<&Token>) {
        let space = self.workers[id].space;
        if !self.spaces[space].core.has_poller() {
            for thread in std::mem::take(&mut self.spaces[space].events) {
                self.spaces[space].core.count_watches(-1);
                self.wake(id, thread, running);
            }
        }
        self.workers[id].core.note_poll(self.host.now, out);
    }

    fn step(&mut self, id: usize) {
        let (now, worker) = (self.host.now, self.workers[id].core);
        let has_ticked = self.host.has_ticked(id, std::mem::replace(&mut self.workers[id].stepped_at, now));
        self.workers[id].needs_tick |= has_ticked;
        if has_ticked && self.host.give_way(id) {
            return;
        }
        let pause_ns = self.host.random.u64(100..2 * US);
        self.host.step_after(id, pause_ns);
        self.workers[id].doing = match std::mem::replace(&mut self.workers[id].doing, Doing::Ended) {
            Doing::Starting => {
                worker.join(self.spaces[self.workers[id].space].core, now, out);
                Doing::Spare
            }
            Doing::Spare => self.be_spare(id),
            Doing::Searching => self.search(id),
            Doing::Sleeping(sleep) => {
                worker.wake_up(sleep, now, out);
                if let Sleep::Events { .. } = sleep {
                    self.spaces[self.workers[id].space].is_rung = false;
                    self.poll(id, None);
                }
                Doing::Searching
            }
            Doing::Running(token, since) => self.run(id, token, since),
            Doing::Stuck(token, is_call, until) if now < until => {
                self.host.sleep(id, until);
                Doing::Stuck(token, is_call, until)
            }
            Doing::Stuck(token, true, _) if !worker.leave_call(|| now, out) => self.leave(id, token, false),
            Doing::Stuck(token, ..) => Doing::Running(token, self.host.cpu_clock(id)),
            Doing::Ended => unreachable!("a host thread that has ended was run"),
        };
    }

    fn be_spare(&mut self, id: usize) -> Doing {
        let (worker, space) = (self.workers[id].core, self.workers[id].space);
        match worker.spare(self.spaces[space].workers[0] != id, self.host.now) {
            Spare::Search => return Doing::Searching,
            Spare::Sleep(until) if worker.futex.load(SeqCst) == 0 => self.host.sleep(id, until),
            Spare::Sleep(_) => {}
            Spare::Retire => {
                self.host.sleep(id, NEVER);
                return Doing::Ended;
            }
        }
        Doing::Spare
    }

    fn search(&mut self, id: usize) -> Doing {
        let (now, worker, space) = (self.host.now, self.workers[id].core, self.workers[id].space);
        self.fire_timers(id, None);
        match worker.search(now, out) {
            Search::Run(token) => {
                if worker.space().lacks_spare(false) {
                    self.ensure_spare(space);
                }
                return Doing::Running(token, self.host.cpu_clock(id));
            }
            Search::Spin { polls: true } => self.poll(id, None),
            Search::Spin { polls: false } => {}
            Search::Yield => _ = self.host.give_way(id),
            Search::Spare => return Doing::Spare,
            Search::Sleep => {
                let Some(sleep) = worker.fall_asleep(now, out) else { return Doing::Searching };
                match sleep {
                    Sleep::Events { .. } if self.spaces[space].is_rung || !self.spaces[space].events.is_empty() => {}
                    Sleep::Events { until, .. } | Sleep::Futex(until) => self.host.sleep(id, until),
                }
                return Doing::Sleeping(sleep);
            }
        }
        Doing::Searching
    }

    /// Runs the thread up to the next thing that the scheduler hears of.
    fn run(&mut self, id: usize, token: Token, since: u64) -> Doing {
        let (now, worker, cpu_clock) = (self.host.now, self.workers[id].core, self.host.cpu_clock(id));
        let thread = &mut self.threads[token.0];
        if let Some((time, idle_ns)) = thread.runnable_since.take() {
            self.waits.longest_ns = self.waits.longest_ns.max(now - time);
            self.waits.beside_idle_core_ns = self.waits.beside_idle_core_ns.max(self.host.idle_ns - idle_ns);
        }
        if let Some(Step::Compute(left_ns)) = thread.script.front_mut() {
            let run_ns = cpu_clock.saturating_sub(since).min(*left_ns);
            thread.computed_ns += run_ns;
            *left_ns -= run_ns;
        }
        if std::mem::take(&mut self.workers[id].needs_tick) | std::mem::take(&mut thread.is_held) {
            return self.tick(id, token);
        }
        let (space, partner) = (thread.space, thread.partner);
        match thread.script.pop_front() {
            None => return self.exit(id, token),
            Some(Step::Compute(0)) => {}
            Some(step @ Step::Compute(left_ns)) => {
                thread.script.push_front(step);
                self.host.step_after(id, left_ns.min(HOST_TICK_NS - now % HOST_TICK_NS));
            }
            Some(Step::Send) => partner.into_iter().for_each(|partner| self.send(id, &token, partner)),
            Some(Step::Receive) if thread.messages != 0 => thread.messages -= 1,
            Some(Step::Receive) => {
                thread.script.push_front(Step::Receive);
                return self.leave(id, token, true);
            }
            Some(Step::Sleep(length_ns)) => return self.sleep(id, token, now + length_ns),
            Some(Step::AwaitHost(length_ns)) => {
                worker.space().count_watches(1);
                self.host.at(now + length_ns, Event::Arrival(token.0));
                return self.leave(id, token, true);
            }
            Some(Step::Call(length_ns, is_expected)) => {
                worker.enter_call(out);
                self.alarm_holds += usize::from(worker.has_alarm());
                if worker.space().lacks_spare(true) {
                    self.ensure_spare(space);
                }
                if is_expected {
                    worker.expect_to_block(out);
                } else {
                    self.excuse_core(length_ns.min(2 * (ROUND_NS + self.host.lateness_ns)));
                }
                return Doing::Stuck(token, true, now + length_ns);
            }
            Some(Step::PageFault(length_ns)) => {
                self.excuse_core(length_ns.min(STALL_NS + 2 * (ROUND_NS + self.host.lateness_ns)));
                return Doing::Stuck(token, false, now + length_ns);
            }
            Some(Step::Yield) if worker.yield_turn(&token.1, out) => return self.leave(id, token, false),
            Some(Step::Yield) => {}
        }
        Doing::Running(token, cpu_clock)
    }

    fn excuse_core(&mut self, span_ns: u64) {
        self.host.excused_cores += 1;
        self.host.at(self.host.now + span_ns, Event::ExcuseEnds);
    }

    fn send(&mut self, id: usize, sender: &Token, to: usize) {
        self.threads[to].messages += 1;
        if let Some(Step::Receive) = self.threads[to].script.front() {
            self.wake(id, to, Some(sender));
        }
    }

    fn tick(&mut self, id: usize, token: Token) -> Doing {
        let (now, worker) = (self.host.now, self.workers[id].core);
        if worker.tick(&token.1, now, self.host.cpu_clock(id), out) > now {
            // The monitor spins until then. Here the tick comes again.
            self.workers[id].needs_tick = true;
        }
        self.fire_timers(id, Some(&token));
        self.poll(id, Some(&token));
        match worker.finish_tick(&token.1, now, out) {
            Verdict::Continue | Verdict::Yield => Doing::Running(token, self.host.cpu_clock(id)),
            Verdict::Preempt => self.leave(id, token, false),
            Verdict::Hold(until) => {
                self.threads[token.0].is_held = true;
                self.sleep(id, token, until)
            }
        }
    }

    fn sleep(&mut self, id: usize, token: Token, until: u64) -> Doing {
        let space = &mut self.spaces[self.workers[id].space];
        space.timers.insert((until, token.0));
        space.core.set_deadline(space.core.deadline().min(until));
        self.host.at(until, Event::Due(token.0));
        self.leave(id, token, true)
    }

    fn exit(&mut self, id: usize, token: Token) -> Doing {
        let (space, partner) = (self.threads[token.0].space, self.threads[token.0].partner);
        if let Some(partner) = partner {
            self.threads[partner].messages = usize::MAX / 2;
            self.send(id, &token, partner);
        }
        self.threads[token.0].has_ended = true;
        let next = self.choose_next(id, &token, true);
        token.1.forget(self.pod);
        self.spaces[space].core.dismiss();
        self.spaces[space].threads -= 1;
        if self.spaces[space].threads == 0 {
            self.spaces[space].core.close(out);
        }
        self.switch_to(id, next)
    }

    fn leave(&mut self, id: usize, token: Token, waits: bool) -> Doing {
        let (thread, next) = (token.0, self.choose_next(id, &token, waits));
        if !waits {
            self.mark_runnable(thread);
            self.workers[id].core.requeue(token, self.host.now, out);
        } else {
            self.threads[thread].parked = Some(token);
        }
        self.switch_to(id, next)
    }

    fn choose_next(&mut self, id: usize, leaving: &Token, waits: bool) -> Option<Token> {
        let (now, worker) = (self.host.now, self.workers[id].core);
        worker.charge(&leaving.1, now, || self.host.cpu_clock(id));
        if worker.has_waiting() {
            self.fire_timers(id, Some(leaving));
            if worker.is_poll_due(now) {
                self.poll(id, Some(leaving));
            }
        }
        worker.end_run(&leaving.1, waits, now);
        worker.next(now, out)
    }

    fn switch_to(&mut self, id: usize, next: Option<Token>) -> Doing {
        let Some(next) = next else {
            self.workers[id].core.start_search(self.host.now, out);
            return Doing::Searching;
        };
        Doing::Running(next, self.host.cpu_clock(id))
    }
}
