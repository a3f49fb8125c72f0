//! What each program of the pod file has used, in all its runs and processes.
//!
//! No other lock is taken under those here.

use alloc::collections::BTreeMap;
use alloc::string::String;

use sinter_control::report::Usage;
use sinter_machine::Lock;

use super::Member;

type Totals = BTreeMap<String, Usage>;

/// Those of the threads that have ended.
static ENDED: Lock<Totals> = Lock::new(BTreeMap::new());
/// A thread that ends during a count is left out of it. Totals must not fall because of that.
static HIGHEST: Lock<Totals> = Lock::new(BTreeMap::new());

/// The totals of this domain, by the programs' names.
pub fn program_totals() -> Totals {
    let mut totals = ENDED.lock().clone();
    for member in super::all().into_iter().flat_map(|process| process.members()) {
        member.program().inspect(|name| add(&mut totals, name, member.own_usage()));
    }
    let mut highest = HIGHEST.lock();
    totals.into_iter().for_each(|(name, usage)| highest.entry(name).or_default().merge(usage, u64::max));
    highest.clone()
}

fn add(totals: &mut Totals, name: &str, usage: Usage) {
    match totals.get_mut(name) {
        Some(sum) => sum.merge(usage, u64::saturating_add),
        None => drop(totals.insert(name.into(), usage)),
    }
}

impl Member {
    /// What it has used in this domain.
    pub fn own_usage(&self) -> Usage {
        let thread = &self.thread;
        Usage { cpu_ns: thread.own_cpu_ns(), wait_ns: thread.wait_ns(), syscalls: thread.syscalls().iter().sum() }
    }

    /// Counts it among the threads that have ended.
    pub(super) fn leave_to_program(&self) {
        if let Some(name) = self.program() {
            let usage = self.own_usage();
            add(&mut ENDED.lock(), name, usage);
        }
    }

    fn program(&self) -> Option<&str> {
        self.process.lineage.label.as_deref().filter(|_| self.process.container().is_none())
    }
}
