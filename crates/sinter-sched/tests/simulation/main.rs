//! The scheduler's real core on a simulated host. `SINTER_SEED` chooses other runs, and a failure names its seed.

mod driver;
mod guest;
mod host;

use std::sync::Arc;

use driver::World;
use guest::Step::{self, AwaitHost, Call, Compute, PageFault, Receive, Send, Sleep, Yield};
use host::{Event, HOST_TICK_NS, MS, US};
use sinter_control::spawn::Class;
use sinter_sched::Quota;
use sinter_sched::tuning::{ROUND_NS, SPARE_LINGER_NS, STALL_NS, STARVED_NS};

const SECOND: u64 = 1_000 * MS;
const FOREVER: [Step; 1] = [Compute(u64::MAX)];

fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let first = std::env::var("SINTER_SEED").map_or(0, |seed| seed.parse::<u64>().expect("SINTER_SEED is a number"));
    first * count..(first + 1) * count
}

/// A pod of pairs of threads that answer each other, and do anything at all in between.
#[derive(Clone, Copy, Debug)]
struct Mix {
    seed: u64,
    cores: usize,
    spaces: usize,
    pairs: usize,
    rounds: usize,
    /// Whether threads get stuck in the host, spaces are killed, and timers are late by milliseconds.
    is_rough: bool,
    has_priorities: bool,
}

impl Mix {
    fn lateness_ns(self) -> u64 {
        if self.is_rough { 3 * MS } else { 50 * US }
    }

    fn anything(self, world: &mut World) -> Step {
        let random = &mut world.host.random;
        match random.u8(..if self.is_rough { 100 } else { 88 }) {
            ..70 => Compute(random.u64(..40 * US)),
            70..74 => Compute(random.u64(..12 * MS)),
            74..80 => Sleep(random.u64(..3 * MS)),
            80..86 => AwaitHost(random.u64(..3 * MS)),
            86..88 => Yield,
            88..94 => Call(random.u64(..200 * US), random.bool()),
            94..98 => Call(random.u64(..200 * MS), random.bool()),
            _ => PageFault(random.u64(..200 * MS)),
        }
    }

    fn run(self) -> World {
        let mut world = World::new(self.seed, self.cores, self.lateness_ns());
        for space in 0..self.spaces {
            world.open_space();
            if self.is_rough && world.host.random.u8(..8) == 0 {
                let time = world.host.now + world.host.random.u64(..300 * MS);
                world.host.at(time, Event::Kill(space));
            }
        }
        for index in 0..2 * self.pairs {
            let space = if index < self.spaces { index } else { world.host.random.usize(..self.spaces) };
            let [first, second] = if index % 2 == 0 { [Send, Receive] } else { [Receive, Send] };
            let round = |_| [self.anything(&mut world), first, self.anything(&mut world), second];
            let script: Vec<_> = (0..self.rounds).flat_map(round).collect();
            let class = [Class::Batch, Class::Normal, Class::Normal, Class::Latency][world.host.random.usize(..4)];
            let (nice, pod) = (world.host.random.i32(-3..4), world.pod);
            world.spawn(space, script, |thread| {
                thread.partner = Some(index ^ 1);
                if self.has_priorities {
                    thread.entity.set_priority(pod, class, nice);
                }
            });
        }
        world.run_for(600 * SECOND);
        assert!(world.threads.iter().all(|thread| thread.has_ended), "a wake-up was lost: {self:?}");
        assert!(world.workers() == 0 && !world.host.has_events(), "the pod did not come to rest: {self:?}");
        world
    }

    fn check(self) {
        let world = self.run();
        // Each thread may have a turn first, on the host and again in its space. A lower class gets one now and then.
        let threads = 2 * self.pairs as u64;
        let turn_ns = if self.has_priorities { STARVED_NS + HOST_TICK_NS } else { 3 * HOST_TICK_NS };
        let stuck_ns = if self.is_rough { STALL_NS + 2 * (ROUND_NS + self.lateness_ns()) } else { 0 };
        let starved_ns = 2 * stuck_ns + turn_ns * (2 + threads.div_ceil(self.cores as u64));
        assert!(world.waits.longest_ns < starved_ns, "a thread starved: {self:?}, {:?}", world.waits);
        // A thread that starts to compute is found out at a tick. That can happen to the waker, and then in the woken space.
        let idle_ns = 2 * (stuck_ns + HOST_TICK_NS + self.lateness_ns());
        assert!(world.waits.beside_idle_core_ns < idle_ns, "a core idled: {self:?}, {:?}", world.waits);
    }
}

fn check_small_pods(is_rough: bool, has_priorities: bool) {
    for seed in seeds(60) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (cores, pairs) = ([1, 1, 2, 2, 3, 4, 8, 16, 64][random.usize(..9)], random.usize(1..12));
        Mix { seed, cores, spaces: random.usize(1..=2 * pairs), pairs, rounds: 30, is_rough, has_priorities }.check();
    }
}

#[test]
fn calm_pods_lose_nothing_starve_nobody_and_leave_no_core_idle() {
    check_small_pods(false, false);
}

#[test]
fn nor_with_blocking_calls_kills_and_late_timers() {
    check_small_pods(true, false);
}

#[test]
fn nor_with_classes_and_nice_values() {
    check_small_pods(false, true);
    check_small_pods(true, true);
}

#[test]
fn nor_with_a_thousand_spaces_or_with_all_in_one() {
    for (seed, (cores, spaces)) in seeds(5).zip([(1, 1000), (4, 1000), (64, 1000), (64, 1), (8, 1)]) {
        Mix { seed, cores, spaces, pairs: 600, rounds: 3, is_rough: true, has_priorities: false }.check();
    }
}

/// The percent of one core that each of some busy threads gets, given its space, class and nice value.
fn shares<const N: usize>(cores: usize, threads: [(usize, Class, i32); N]) -> [f64; N] {
    let mut world = World::new(seeds(1).sum(), cores, 50 * US);
    let pod = world.pod;
    (0..=threads.iter().map(|thread| thread.0).max().unwrap()).for_each(|_| _ = world.open_space());
    let threads =
        threads.map(|(space, class, nice)| world.spawn(space, FOREVER, |it| it.entity.set_priority(pod, class, nice)));
    world.run_for(10 * SECOND);
    for thread in &world.threads {
        assert!(thread.entity.cpu_ns().abs_diff(thread.computed_ns) < thread.computed_ns / 50 + HOST_TICK_NS);
    }
    threads.map(|thread| world.threads[thread].computed_ns as f64 / (SECOND / 10) as f64)
}

#[track_caller]
fn assert_near<const N: usize>(got: [f64; N], want: [f64; N], points: f64) {
    assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() <= points), "{got:?} is not near {want:?}");
}

#[test]
fn threads_share_cores_by_linuxs_weights() {
    let normal = |nice| (0, Class::Normal, nice);
    assert_near(shares(1, [normal(0), normal(1)]), [55.5, 44.5], 1.0);
    assert_near(shares(1, [normal(-5), normal(0), normal(5)]), [69.7, 22.9, 7.5], 1.0);
    assert_near(shares(1, [normal(0), normal(19)]), [98.6, 1.4], 0.5);
    assert_near(shares(2, [normal(0); 3]), [66.7; 3], 2.0);
    assert_near(shares(4, [normal(0), normal(19)]), [100.0; 2], 1.0);
}

#[test]
fn weights_and_classes_hold_between_spaces() {
    assert_near(shares(1, [(0, Class::Normal, 0), (1, Class::Normal, 5)]), [75.3, 24.7], 5.0);
    assert_near(shares(1, [(0, Class::Normal, 0), (1, Class::Batch, 0)]), [98.0, 2.0], 2.0);
    assert_near(shares(2, [(0, Class::Normal, 0), (1, Class::Batch, 0)]), [100.0; 2], 1.0);
}

#[test]
fn a_lower_class_gets_a_trickle() {
    assert_near(
        shares(1, [(0, Class::Latency, 0), (0, Class::Normal, 0), (0, Class::Batch, 0)]),
        [98.0, 1.0, 1.0],
        0.6,
    );
}

#[test]
fn a_quota_is_a_ceiling_and_is_met_beside_other_work() {
    for rivals in [0, 2] {
        let mut world = World::new(seeds(1).sum(), 1, 50 * US);
        let (space, pod) = (world.open_space(), world.pod);
        let held = world.spawn(space, FOREVER, |thread| {
            thread.entity.set_quota(&Arc::new(Quota::new(30.try_into().unwrap(), None)));
            thread.entity.set_priority(pod, Class::Normal, 0);
        });
        (0..rivals).for_each(|_| _ = world.spawn(space, FOREVER, |_| {}));
        world.run_for(SECOND);
        assert_near([world.threads[held].computed_ns as f64 / (SECOND / 100) as f64], [30.0], 1.5);
    }
}

#[test]
fn a_sleeper_preempts_batch_work_within_microseconds() {
    for wait in [Sleep(300 * US), AwaitHost(300 * US)] {
        let mut world = World::new(seeds(1).sum(), 1, 10 * US);
        let (space, pod) = (world.open_space(), world.pod);
        let sleeper = world.spawn(space, [wait; 1000], |_| {});
        world.spawn(space, FOREVER, |thread| thread.entity.set_priority(pod, Class::Batch, 0));
        world.run_for(1000 * 330 * US);
        assert!(world.threads[sleeper].has_ended, "{wait:?}");
    }
}

#[test]
fn a_sleeper_preempts_batch_work_that_keeps_making_host_calls() {
    let mut world = World::new(seeds(1).sum(), 1, 10 * US);
    let (space, pod) = (world.open_space(), world.pod);
    let sleeper = world.spawn(space, [Sleep(500 * US); 100], |_| {});
    let calls = [Compute(US), Call(0, false)].into_iter().cycle().take(200_000);
    world.spawn(space, calls, |thread| thread.entity.set_priority(pod, Class::Batch, 0));
    world.run_for(100 * 550 * US);
    assert!(world.threads[sleeper].has_ended);
    assert!(world.alarm_holds < 100 * 20, "{}", world.alarm_holds);
}

#[test]
fn thousands_can_block_at_once_and_their_workers_retire() {
    let mut world = World::new(seeds(1).sum(), 2, 50 * US);
    let space = world.open_space();
    world.spawn(space, [Sleep(100 * SECOND)], |_| {});
    (0..3000).for_each(|_| _ = world.spawn(space, [Call(SECOND, true)], |_| {}));
    world.run_for(SECOND / 2);
    assert!(world.workers() > 3000);
    world.run_for(SECOND + 2 * SPARE_LINGER_NS);
    assert_eq!(world.threads.iter().filter(|thread| thread.has_ended).count(), 3000);
    assert!(world.workers() <= 4, "{}", world.workers());
    assert_eq!(world.interruptions, 0);
}

#[test]
fn a_lone_threads_call_is_interrupted_only_for_a_visitor() {
    let mut world = World::new(seeds(1).sum(), 2, 50 * US);
    let space = world.open_space();
    world.spawn(space, [Call(100 * SECOND, false)], |_| {});
    world.run_for(SECOND);
    assert_eq!((world.workers(), world.interruptions), (1, 0));
    let visitor = world.spawn(space, [Compute(US)], |_| {});
    world.run_for(ROUND_NS);
    assert_eq!((world.threads[visitor].has_ended, world.interruptions), (true, 1));
}
