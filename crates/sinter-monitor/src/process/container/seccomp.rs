//! A container's seccomp profile, arranged so that a call that is always allowed costs one look.

use alloc::format;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::SYS_SECCOMP;
use sinter_control::container::{Action, Profile, Rule};

use crate::host;
use crate::process::Task;
use crate::signal::{SigInfo, Signal};

/// Above every syscall's number.
const NUMBERS: usize = 512;
const AUDIT_ARCH_X86_64: u64 = 0xc000_003e;

/// A profile, ready for dispatch.
pub struct Filter {
    always_allowed: [bool; NUMBERS],
    /// By number, and for each in the profile's order.
    rules: Vec<Rule>,
    default: Action,
    logged: [AtomicBool; NUMBERS],
}

impl Filter {
    pub(super) fn new(Profile { default, mut rules }: Profile) -> Self {
        rules.sort_by_key(|rule| rule.number);
        let logged = [const { AtomicBool::new(false) }; NUMBERS];
        let mut filter = Self { always_allowed: [false; NUMBERS], rules, default, logged };
        filter.always_allowed = core::array::from_fn(|number| match filter.rules_for(number as u32).next() {
            Some(first) => first.conditions.is_empty() && first.action == Action::Allow,
            None => default == Action::Allow,
        });
        filter
    }

    fn rules_for(&self, number: u32) -> impl Iterator<Item = &Rule> {
        let first = self.rules.partition_point(|rule| rule.number < number);
        self.rules.iter().skip(first).take_while(move |rule| rule.number == number)
    }

    /// Whether a call is allowed whatever its arguments.
    #[inline(always)]
    pub fn always_allows(&self, number: u32) -> bool {
        self.always_allowed.get(number as usize) == Some(&true)
    }

    /// Whether the call in the task's registers may be made. If not, it has been answered or the task must end.
    #[inline(always)]
    pub fn admits(&self, task: &mut Task) -> bool {
        self.always_allows(task.context.rax as u32) || self.judge(task)
    }

    #[inline(never)]
    fn judge(&self, task: &mut Task) -> bool {
        let (number, context) = (task.context.rax as u32, &task.context);
        let arguments = [context.rdi, context.rsi, context.rdx, context.r10, context.r8, context.r9];
        let rule = self.rules_for(number).find(|rule| rule.conditions.iter().all(|test| test.holds(&arguments)));
        let action = rule.map_or(self.default, |rule| rule.action);
        match action {
            Action::Allow => {}
            Action::Log => self.log(task, number),
            Action::Fail(errno) => task.context.rax = u64::from(errno).wrapping_neg(),
            Action::Notify => task.context.rax = u64::from(linux_raw_sys::errno::ENOSYS).wrapping_neg(),
            Action::Trap => {
                let fields = [context.rip, AUDIT_ARCH_X86_64 << 32 | u64::from(number), 0, 0];
                task.caller.signals.force(SigInfo::new(Signal::SIGSYS, SYS_SECCOMP as i32, fields));
            }
            Action::KillThread => {
                task.exit_status = Signal::SIGSYS.number();
                task.caller.thread.kill();
            }
            Action::KillProcess => task.process.signals.end(Signal::SIGSYS.number()),
        }
        action >= Action::Log
    }

    fn log(&self, task: &Task, number: u32) {
        if self.logged.get(number as usize).is_some_and(|logged| !logged.swap(true, Relaxed)) {
            let (name, container) = (task.process.name(), task.process.lineage.label.as_deref().unwrap_or_default());
            host::notice(format!("{name} in {container} made syscall {number}, which its seccomp profile logs"));
        }
    }
}
