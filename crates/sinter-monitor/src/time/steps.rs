//! Hearing that the time of day has been set. The host is asked only once a timer or a wait depends on it.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use sinter_machine::sys::time as host;
use sinter_machine::{HostFd, Lock, Once};

use crate::abi::{Events, Result};
use crate::host::reactor::{Listener, Watch};
use crate::sched::Thread;

/// Who must hear of it.
pub(super) trait StepListener: Send + Sync {
    /// It must not wait.
    fn stepped(&self);
}

#[derive(Default)]
struct Listeners {
    by_address: BTreeMap<usize, Weak<dyn StepListener>>,
    /// How many were left when the dead were last swept out.
    survivors: usize,
}

struct Steps {
    descriptor: Arc<HostFd>,
    watch: Arc<Watch>,
    listeners: Lock<Listeners>,
}

static STEPS: Once<Arc<Steps>> = Once::new();

impl Listener for Steps {
    fn notify(&self, _events: Events) {
        if host::take_step(&self.descriptor) {
            let listeners: Vec<_> = self.listeners.lock().by_address.values().cloned().collect();
            listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener.stepped());
        }
    }
}

/// Has `listener` told of every step from now on.
pub(super) fn listen(listener: Weak<dyn StepListener>) -> Result<()> {
    let steps = match STEPS.get() {
        Some(steps) => steps,
        None => {
            let descriptor = Arc::new(host::watch_for_steps()?);
            let watch = |this: &Weak<Steps>| Watch::new(descriptor.clone(), this.clone());
            let make =
                |this: &_| Steps { watch: watch(this), descriptor: descriptor.clone(), listeners: Lock::default() };
            STEPS.get_or_init(|| Arc::new_cyclic(make))
        }
    };
    steps.watch.arm(Events::IN)?;
    let mut listeners = steps.listeners.lock();
    listeners.by_address.insert(listener.as_ptr().addr(), listener);
    if listeners.by_address.len() > 2 * listeners.survivors {
        listeners.by_address.retain(|_, listener| listener.strong_count() != 0);
        listeners.survivors = listeners.by_address.len();
    }
    Ok(())
}

impl StepListener for Thread {
    fn stepped(&self) {
        self.wake();
    }
}

/// Has `thread` woken at every step from now on, so that a wait until a time of day reads the clock again.
pub fn wake_at_steps(thread: &Arc<Thread>) -> Result<()> {
    listen(Arc::<Thread>::downgrade(thread))
}
