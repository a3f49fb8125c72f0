//! A space that has been killed from outside.
//!
//! Its tasks' stacks are in the arena and survive. If its workers were asleep or in guest code, nothing of the
//! monitor's was left half done, so the tasks are killed and unwind themselves as usual. They do that in an empty host
//! process that takes the old one's place, where the addresses that they know lead to nobody else's memory.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;

use sinter_machine::Once;
use sinter_machine::spawn::{self, Remains};

use super::{Space, home};
use crate::abi::{Errno, Result};
use crate::host::{fatal, notice};
use crate::sched::{self, Thread};

static KILL_GUESTS: Once<fn(&Space)> = Once::new();

/// Says how to kill every process that lives in a space.
pub fn on_loss(kill_guests: fn(&Space)) {
    KILL_GUESTS.get_or_init(|| kill_guests);
}

fn give_up(errno: Errno) -> ! {
    fatal(format!("a space was killed, and its programs cannot be reaped: {errno:?}"))
}

/// Reaps the guests of `space`. The caller is a worker of the home space.
pub(super) fn recover(space: Arc<Space>, remains: Remains) {
    notice(format!("the space with host pid {} was killed, and its programs with it", space.pid()));
    let launch = Thread::new().prepare().unwrap_or_else(|errno| give_up(errno));
    launch.start(home().crew, move || replace(&space, remains).unwrap_or_else(|errno| give_up(errno)));
}

fn replace(space: &Arc<Space>, remains: Remains) -> Result<()> {
    let crew = space.crew;
    KILL_GUESTS.get().inspect(|kill_guests| kill_guests(space));
    sched::rescue(crew, remains);
    let work = move || sched::work_again(crew).unwrap_or_else(|errno| give_up(errno));
    let (process, ..) = home().layout.fork(None, || spawn::space(Box::new(work)))?;
    space.watch(process)
}
