//! A seccomp profile as rules, with the meaning that runc and libseccomp give it.

use libcontainer::oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompOperator};
use sinter::{Error, Result};
use sinter_control::container::{Action, Condition, Profile, Rule};
use syscalls::{x86, x86_64};

const MAX_ERRNO: u32 = 4095;
/// The calls that a 32-bit program can also make through `socketcall` or `ipc`, at the index that selects them.
const MULTIPLEXED: [(x86::Sysno, &str); 2] = [
    (
        x86::Sysno::socketcall,
        "- socket bind connect listen accept getsockname getpeername socketpair send recv sendto recvfrom shutdown \
         setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    ),
    (
        x86::Sysno::ipc,
        "- semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - - shmat shmdt shmget shmctl",
    ),
];

/// A way to make syscalls.
#[derive(Clone, Copy)]
pub enum Abi {
    X86_64,
    I386,
}

impl Abi {
    fn last(self) -> u32 {
        match self {
            Self::X86_64 => x86_64::Sysno::last().id().cast_unsigned(),
            Self::I386 => x86::Sysno::last().id().cast_unsigned(),
        }
    }

    /// The rules for the call `name`. There are none if it is another architecture's.
    fn rules(self, name: &str, conditions: &[Condition], action: Action) -> Vec<Rule> {
        let rule = |number: i32, conditions| Rule { number: number.cast_unsigned(), conditions, action };
        if let Self::X86_64 = self {
            return Vec::from_iter(name.parse().map(|call: x86_64::Sysno| rule(call.id(), conditions.into())));
        }
        let narrow = |it: &Condition| Condition { mask: it.mask & 0xffff_ffff, value: it.value & 0xffff_ffff, ..*it };
        let direct = name.parse().map(|call: x86::Sysno| rule(call.id(), conditions.iter().map(narrow).collect()));
        // There the call's own arguments are in memory, where no filter can test them.
        let multiplexed = MULTIPLEXED.iter().filter_map(|(call, names)| {
            let value = names.split(' ').position(|it| it == name && it != "-")? as u64;
            Some(rule(call.id(), vec![Condition { index: 0, mask: 0xffff, holds_if: [false, true, false], value }]))
        });
        direct.into_iter().chain(multiplexed).collect()
    }
}

fn action(asked: LinuxSeccompAction, errno: Option<u32>) -> Action {
    use LinuxSeccompAction::*;
    match asked {
        ScmpActKillProcess => Action::KillProcess,
        ScmpActKill | ScmpActKillThread => Action::KillThread,
        ScmpActTrap => Action::Trap,
        ScmpActErrno => Action::Fail(errno.map_or(libc::EPERM as u16, |errno| errno.min(MAX_ERRNO) as u16)),
        // This is what Linux does when there is no tracer.
        ScmpActTrace => Action::Fail(libc::ENOSYS as u16),
        ScmpActLog => Action::Log,
        ScmpActAllow => Action::Allow,
        ScmpActNotify => Action::Notify,
    }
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

/// Resolves a profile's names.
pub fn resolve(asked: &LinuxSeccomp, abi: Abi) -> Result<Profile> {
    let default = action(asked.default_action(), asked.default_errno_ret());
    let mut rules = Vec::new();
    for entry in asked.syscalls().iter().flatten() {
        let action = action(entry.action(), entry.errno_ret());
        let choices = alternatives(entry.args().iter().flatten().map(condition).collect::<Result<_>>()?);
        for name in entry.names() {
            rules.extend(choices.iter().flat_map(|conditions| abi.rules(name, conditions, action)));
        }
    }
    let newest = rules.iter().map(|rule| rule.number).max();
    rules.retain(|rule| rule.action != default);
    // A rule without tests overrides those with some. Among the latter the harshest wins.
    rules.sort_by_key(|rule| (!rule.conditions.is_empty()).then_some(rule.action));
    // A call that is newer than the profile is missing rather than forbidden, so that libraries fall back.
    if let Some(newest) = newest.filter(|_| default < Action::Log) {
        let action = Action::Fail(libc::ENOSYS as u16);
        let newer = newest + 1..=abi.last();
        rules.extend(newer.map(|number| Rule { number, conditions: Vec::new(), action }));
    }
    Ok(Profile { default, rules })
}
