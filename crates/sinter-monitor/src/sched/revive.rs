//! Carrying on with a crew whose host threads were killed.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use sinter_machine::Result;
use sinter_machine::spawn::Remains;

use super::crew::Crew;
use super::lane::{POLLING, SLEEPING, VACANT};
use super::spare::{self, Job};
use super::switch;
use super::thread::{NEVER, Thread};

/// Queues the threads that the crew's workers were running when they were killed. Each goes on as if preempted.
pub fn rescue(crew: &'static Crew, remains: Remains) {
    for fiber in remains.into_fibers::<Thread>(|| Box::new(switch::finish)) {
        let thread = fiber.payload();
        thread.worker.set(None);
        thread.running_since.store(0, SeqCst);
        thread.lane.get().unwrap_or(&crew.lanes()[0]).with_queue(|queue| queue.push(fiber));
    }
    crew.spares.reset();
    super::overseer::vacate(crew);
    crew.has_poller.store(false, SeqCst);
    for lane in crew.lanes() {
        lane.worker.set(None);
        lane.is_relieved.store(false, SeqCst);
        lane.sleeps_until.store(NEVER, SeqCst);
        _ = lane.awaken(SLEEPING) || lane.awaken(POLLING);
    }
    crew.lanes()[0].claim_vacant();
}

/// Like [`work`](super::work), for the first host thread of a crew that has been [rescued](rescue).
pub fn work_again(crew: &'static Crew) -> Result<()> {
    // The list comes first, for a new worker may take a vacant lane at once.
    let held: Vec<_> = crew.lanes()[1..].iter().filter(|lane| lane.state.load(SeqCst) != VACANT).collect();
    held.into_iter().try_for_each(|lane| spare::hire(crew, Job::Lane(lane)))?;
    spare::work(crew);
    Ok(())
}
