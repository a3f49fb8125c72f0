//! A seccomp profile as rules for the monitor, with the meaning that runc and libseccomp give it.

use libcontainer::oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompFilterFlag, LinuxSeccompOperator,
};
use sinter::{Error, Result};
use sinter_control::container::{Action, Condition, Profile, Rule};
use syscalls::Sysno;

use super::support::refusal;

const MAX_ERRNO: u32 = 4095;

fn action(asked: LinuxSeccompAction, errno: Option<u32>) -> Result<Action> {
    use LinuxSeccompAction::*;
    Ok(match asked {
        ScmpActKillProcess => Action::KillProcess,
        ScmpActKill | ScmpActKillThread => Action::KillThread,
        ScmpActTrap => Action::Trap,
        ScmpActErrno => Action::Fail(errno.map_or(libc::EPERM as u16, |errno| errno.min(MAX_ERRNO) as u16)),
        // This is what Linux does when there is no tracer, and a guest never has one.
        ScmpActTrace => Action::Fail(libc::ENOSYS as u16),
        ScmpActLog => Action::Log,
        ScmpActAllow => Action::Allow,
        ScmpActNotify => return Err(refusal("seccomp notifications (SCMP_ACT_NOTIFY)")),
    })
}

fn condition(asked: &LinuxSeccompArg) -> Result<Condition> {
    use LinuxSeccompOperator::*;
    let index = u8::try_from(asked.index()).ok().filter(|index| *index < 6);
    let index = index.ok_or_else(|| Error::new(format!("linux.seccomp tests argument {} of 6", asked.index())))?;
    let holds_if = match asked.op() {
        ScmpCmpNe => [true, false, true],
        ScmpCmpLt => [true, false, false],
        ScmpCmpLe => [true, true, false],
        ScmpCmpEq | ScmpCmpMaskedEq => [false, true, false],
        ScmpCmpGe => [false, true, true],
        ScmpCmpGt => [false, false, true],
    };
    let (mask, value) = match asked.op() {
        ScmpCmpMaskedEq => (asked.value(), asked.value_two().unwrap_or(0) & asked.value()),
        _ => (u64::MAX, asked.value()),
    };
    Ok(Condition { index, mask, holds_if, value })
}

/// The tests of one entry must all hold, unless two are of the same argument. Then any one is enough.
fn alternatives(conditions: Vec<Condition>) -> Vec<Vec<Condition>> {
    let repeats =
        conditions.iter().enumerate().any(|(at, one)| conditions[..at].iter().any(|it| it.index == one.index));
    if repeats { conditions.into_iter().map(|condition| vec![condition]).collect() } else { vec![conditions] }
}

/// Resolves a profile's names. Those of other architectures are passed over.
pub fn compile(asked: &LinuxSeccomp) -> Result<Profile> {
    if asked.flags().iter().flatten().any(|flag| *flag == LinuxSeccompFilterFlag::SeccompFilterFlagLog) {
        return Err(refusal("an audit log of seccomp's refusals (SECCOMP_FILTER_FLAG_LOG)"));
    }
    let default = action(asked.default_action(), asked.default_errno_ret())?;
    let mut rules = Vec::new();
    for entry in asked.syscalls().iter().flatten() {
        let action = action(entry.action(), entry.errno_ret())?;
        let choices = alternatives(entry.args().iter().flatten().map(condition).collect::<Result<_>>()?);
        for call in entry.names().iter().filter_map(|name| name.parse::<Sysno>().ok()) {
            let number = call.id().cast_unsigned();
            rules.extend(choices.iter().map(|conditions| Rule { number, conditions: conditions.clone(), action }));
        }
    }
    let newest = rules.iter().map(|rule| rule.number).max();
    rules.retain(|rule| rule.action != default);
    // A rule without tests overrides those with some. Among the latter the harshest wins.
    rules.sort_by_key(|rule| (!rule.conditions.is_empty()).then_some(rule.action));
    // A call that is newer than the profile is missing rather than forbidden, so that libraries fall back.
    if let Some(newest) = newest.filter(|_| default < Action::Log) {
        let action = Action::Fail(libc::ENOSYS as u16);
        let newer = newest + 1..=Sysno::last().id().cast_unsigned();
        rules.extend(newer.map(|number| Rule { number, conditions: Vec::new(), action }));
    }
    Ok(Profile { default, rules })
}
