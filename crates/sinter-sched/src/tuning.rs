//! Every constant of the scheduler, with what it trades.

const US: u64 = 1_000;
const MS: u64 = 1_000_000;

// Turns

/// The CPU time between a worker's ticks. The host rounds it up to its own tick, of 1 to 10 ms.
pub const TICK_NS: u64 = MS;
/// How long a thread runs before an equal that computes too. Shorter is smoother, and finds colder caches.
pub const SLICE_NS: u64 = 3 * MS;
/// A thread that runs for this long without waiting counts as computing, and gives way to woken threads.
/// Shorter cuts up a server's batch of requests, and longer delays those that wait behind it.
pub const COMPUTING_NS: u64 = MS;
/// How long threads may hand over to each other while another woken one waits. Each change finds colder caches.
pub const CHAIN_NS: u64 = 40 * US;
/// How much CPU time a thread is owed when it wakes. More lets it preempt for longer.
pub const SLEEPER_CREDIT_NS: u64 = 2 * MS;
/// A thread that has been passed over for this long gets [`COMPUTING_NS`], so that the locks it holds are released.
pub const STARVED_NS: u64 = 50 * MS;
/// A run that is shorter may not have reached guest code, and does not end starvation.
pub const PROGRESS_NS: u64 = 50 * US;
/// How many times a class outweighs the one below it, where the two compete from different spaces.
pub const CLASS_RATIO: u64 = 50;
/// How long a thread leaves its CPU to another space before it looks whether that still needs it.
pub const ASIDE_NS: u64 = 2 * MS;
/// For how long after it was asked to, batch work yields every [`COMPUTING_NS`]. Each time costs it an alarm.
pub const YIELDING_NS: u64 = 50 * MS;

// Waking and idling

/// A thread that runs for longer than this after waking another is worth a second CPU, whose wake-up costs about as much.
pub const RUNS_ON_NS: u64 = 15 * US;
/// How long a thread that was handed over is left to its waker's worker, which has its data in cache.
pub const HAND_OVER_NS: u64 = 5 * US;
/// How long a busy worker puts off waking another space's, while no CPU is free. Shorter cuts its batch of requests up.
pub const PENDING_NS: u64 = MS;
/// How often a worker that switches between threads polls for host events, at a host call each time.
pub const POLL_NS: u64 = 100 * US;
/// A thread that has so many ticks without waiting for events is no event loop, and the watchdog waits for them in its
/// place. For a busy event loop, that would cost two switches for each request.
pub const BLIND_TICKS: u64 = 4;
/// How long an idle worker spins. It burns CPU, and spares the waker a host call and itself a wake-up.
pub const SPIN_NS: u64 = 30 * US;
/// How often it polls for host events meanwhile.
pub const SPIN_POLL_NS: u64 = 2 * US;
/// The same in a pod with a device, whose frames wait while it does.
pub const DEVICE_SPIN_POLL_NS: u64 = 25 * US;
/// A sleep that is shorter suggests that spinning would have paid.
pub const SHORT_SLEEP_NS: u64 = 60 * US;
/// How often a worker yields to another monitor before it sleeps. The host may give the CPU back before that has run.
pub const PEER_YIELDS: u64 = 4;
/// The most sleeps between two attempts at spinning.
pub const MOST_BACKOFF: u64 = 1023;

// Alarms

/// An alarm is set only for a time that is nearer than this, for a tick comes before any other.
pub const ALARM_HORIZON_NS: u64 = 12 * MS;
/// An alarm is never set nearer than this, so that the guest gets to run before it.
pub const NEAREST_ALARM_NS: u64 = 3 * US;
/// An alarm that is later than this was held up, and says nothing of how early to set the next.
pub const MOST_ALARM_DELAY_NS: u64 = 100 * US;
/// An alarm is held back during so many host calls, at two more each. Then it is cancelled, and the worker looks at the
/// clock after each call. A thread that stops making calls just then is found out at the next tick.
pub const MOST_ALARM_HOLDS: u64 = 16;

// Blocking

/// The time between the watchdog's rounds. A host call that lasts from one to the next counts as blocked.
pub const ROUND_NS: u64 = 4 * MS;
/// A worker that has had no tick for this long counts as blocked too. It must exceed the host's longest tick.
pub const STALL_NS: u64 = 20 * MS;
/// How long the watchdog goes on after the pod was last busy, if it has lately been woken sooner than that. Waking it costs
/// a worker a host call, and its rounds add up on a machine with thousands of pods that each wake now and then.
pub const WATCHDOG_LINGER_NS: u64 = 16 * MS;
/// How long a spare worker stays, if its space has another. Starting one again takes tens of microseconds.
pub const SPARE_LINGER_NS: u64 = 1_000 * MS;

// CPU time

/// A run that is longer is checked against the worker's CPU clock, at a host call. In a shorter one, the host has hardly
/// run anyone else.
pub const CHECKED_RUN_NS: u64 = 100 * US;
/// About how long a thread with a quota runs at a time. Each run costs an alarm and a sleep.
pub const QUOTA_RUN_NS: u64 = 200 * US;
/// The shortest span over which a quota holds.
pub const QUOTA_SPAN_NS: u64 = 10 * MS;
/// How much CPU time a quota can make up for, when its threads were woken late.
pub const QUOTA_CREDIT_NS: u64 = 150 * US;
/// The most CPU time that a thread waits off for other monitors. Less would forgive their long host calls, and more would
/// let one that lies stop the others for longer.
pub const QUOTA_DEBT_NS: u64 = 100 * MS;
