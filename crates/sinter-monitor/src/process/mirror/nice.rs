//! The workers' nice value, against the rest of the machine.
//!
//! A guest's nice value weighs it only against other guests, since workers are shared. But an operator who moves every
//! task of a pod the same way means the machine too. The workers then follow, as far as the task that has moved least.
//! They always do in a domain that a process has moved to, since only the host can weigh it against the others.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::spawn::Class;
use sinter_machine::sys::process as host;

use crate::process::{self, Member, Policy, domain};
use crate::wait::Mutex;
use crate::{identity, sched};

/// Whether the workers may have left the nice value that the pod was started with.
static HAVE_MOVED: AtomicBool = AtomicBool::new(false);

/// The highest nice value.
const BATCH_NICE: i32 = 19;

fn nice_of(member: &Member) -> i32 {
    if domain::is_later() && member.process.lineage.class == Class::Batch { BATCH_NICE } else { member.policy().nice }
}

/// Gives the workers the nice value that suits all tasks. In the first domain, that starts when a change `is_from_outside`.
pub(super) fn follow_tasks(is_from_outside: bool) {
    static TURN: sinter_machine::Once<Mutex<()>> = sinter_machine::Once::new();
    if !is_from_outside && !domain::is_later() && !HAVE_MOVED.load(Relaxed) {
        return;
    }
    let (_turn, first) = (TURN.get_or_init(Mutex::default).lock(), Policy::initial().nice);
    let values = process::all().into_iter().flat_map(|process| process.members()).map(|member| nice_of(&member));
    let Some((least, most)) = values.map(|nice| (nice, nice)).reduce(|(a, b), (c, d)| (a.min(c), b.max(d))) else {
        return;
    };
    let nice = first.clamp(least, most);
    if HAVE_MOVED.swap(nice != first, Relaxed) || nice != first {
        // The host refuses a pod without `CAP_SYS_NICE` a lower value, which then counts only among its guests.
        let _ = sched::host_call(|| identity::assume_pod().and_then(|()| host::set_nice_of_spaces(nice)));
    }
}
