//! Spaces that end, and spaces that are killed from outside.
//!
//! The [standby](sinter_machine::standby) gives a killed space an empty host process, in which its workers go on. What is
//! left to do here is to kill the guests whose memory has gone. They then unwind as killed tasks always do, and until they
//! have, their addresses lead to nobody else's memory.

use alloc::format;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use sinter_control::pod::Event;
use sinter_machine::{Once, standby};

use super::{SPACES, Space, home};
use crate::abi::{Events, Result};
use crate::host::reactor::{Listener, Watch};
use crate::host::{link, notice};
use crate::identity;
use crate::wait::Mutex;

static KILL_LOST_GUESTS: Once<fn()> = Once::new();
/// Set once there is a standby.
static NEWS: Once<(Arc<News>, Arc<Watch>)> = Once::new();

/// Says how to kill every process whose memory [is lost](crate::memory::Memory::is_lost).
pub fn on_loss(kill_lost_guests: fn()) {
    KILL_LOST_GUESTS.get_or_init(|| kill_lost_guests);
}

/// Whether the pod has a standby.
pub fn has_standby() -> bool {
    NEWS.get().is_some()
}

/// Starts the standby unless there is one. Until there is, the pod must have only the home space, and ends with that.
pub fn ensure_standby() -> Result<()> {
    static STARTING: Once<Mutex<()>> = Once::new();
    if has_standby() {
        return Ok(());
    }
    let _starting = STARTING.get_or_init(Mutex::default).lock();
    if has_standby() {
        return Ok(());
    }
    let (home, news) = (home(), Arc::new(News));
    let listener: Weak<News> = Arc::downgrade(&news);
    let watch = Watch::new(Arc::new(standby::prepare(&home.process)?), listener);
    watch.arm_in(home.scheduler, Events::IN)?;
    let pid = home.layout.fork_empty(|| identity::assume_pod().and_then(|()| standby::start()))?;
    link::announce(&Event::Standby(pid));
    NEWS.get_or_init(|| (news, watch));
    Ok(())
}

/// Hears from the standby, in the home space.
struct News;

impl Listener for News {
    fn notify(&self, _: Events) {
        let mut spaces = SPACES.lock();
        let ended: Vec<_> = spaces.extract_if(.., |space| space.process.has_ended()).collect();
        let killed: Vec<_> = spaces.iter().filter(|space| space.take_kill()).cloned().collect();
        drop(spaces);
        for space in killed.iter().chain(ended.iter().filter(|space| space.take_kill())) {
            let pid = space.process.killed_pid();
            notice(format!("the space with host pid {pid} was killed, and its programs with it"));
        }
        if !killed.is_empty() {
            KILL_LOST_GUESTS.get().inspect(|kill_lost_guests| kill_lost_guests());
        }
        for space in ended {
            space.scheduler.retire();
            space.process.reap();
        }
    }
}

impl Space {
    /// Whether it has been killed since this was last asked.
    fn take_kill(&self) -> bool {
        let kills = self.process.kills();
        self.kills_seen.load(SeqCst) < kills && self.kills_seen.fetch_max(kills, SeqCst) < kills
    }
}
