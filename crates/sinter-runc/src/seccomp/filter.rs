//! A profile as classic BPF. Linux notes the calls that it allows by their number alone, and skips it for those.

use std::mem::offset_of;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use libc::{seccomp_data, sock_filter};
use sinter_control::container::{Action, Condition, Profile, Rule};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const AUDIT_ARCH_I386: u32 = 0x4000_0003;
/// The calls of x32 have this bit in their numbers.
const X32: u32 = 0x4000_0000;
/// How many instructions [`test`] takes.
const TEST_LENGTH: usize = 8;

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: usize) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

fn jump(comparison: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | comparison) as u16, jt, jf, k }
}

fn verdict(action: Action) -> sock_filter {
    let value = match action {
        Action::KillProcess => libc::SECCOMP_RET_KILL_PROCESS,
        Action::KillThread => libc::SECCOMP_RET_KILL_THREAD,
        Action::Trap => libc::SECCOMP_RET_TRAP,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | u32::from(errno),
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
        Action::Log => libc::SECCOMP_RET_LOG,
        Action::Allow => libc::SECCOMP_RET_ALLOW,
    };
    statement(BPF_RET, value)
}

/// Runs `body` if the loaded word is `value`, and otherwise goes on behind it.
fn if_equal(value: u32, body: Vec<sock_filter>) -> Vec<sock_filter> {
    let head = match u8::try_from(body.len()) {
        Ok(length) => vec![jump(BPF_JEQ, value, 0, length)],
        Err(_) => vec![jump(BPF_JEQ, value, 1, 0), statement(BPF_JMP | BPF_JA, body.len() as u32)],
    };
    [head, body].concat()
}

/// Goes on if the condition holds, and otherwise skips `rest` instructions more.
fn test(Condition { index, mask, holds_if, value }: Condition, rest: u8) -> [sock_filter; TEST_LENGTH] {
    let low = offset_of!(seccomp_data, args) + 8 * usize::from(index);
    let [less, equal, greater] = holds_if.map(|holds| if holds { 0 } else { rest });
    let high = |word: u64| (word >> 32) as u32;
    [
        load(low + 4),
        statement(BPF_ALU | BPF_AND, high(mask)),
        jump(BPF_JGT, high(value), 5 + greater, 0),
        jump(BPF_JEQ, high(value), 0, 4 + less),
        load(low),
        statement(BPF_ALU | BPF_AND, mask as u32),
        jump(BPF_JGT, value as u32, 1 + greater, 0),
        jump(BPF_JEQ, value as u32, equal, less),
    ]
}

/// The rules for one call, which end in a verdict whatever its arguments are.
fn decide(rules: &[&Rule], default: Action) -> Vec<sock_filter> {
    let mut body = Vec::new();
    for rule in rules {
        for (done, condition) in (1..).zip(&rule.conditions) {
            body.extend(test(*condition, ((rule.conditions.len() - done) * TEST_LENGTH + 1) as u8));
        }
        body.push(verdict(rule.action));
        if rule.conditions.is_empty() {
            return body;
        }
    }
    [body, vec![verdict(default)]].concat()
}

fn section(profile: &Profile) -> Vec<sock_filter> {
    let mut rules: Vec<_> = profile.rules.iter().collect();
    rules.sort_by_key(|rule| rule.number);
    let mut calls: Vec<_> = rules.chunk_by(|one, other| one.number == other.number).collect();
    // The filter runs every time for calls whose arguments matter, so they come first.
    calls.sort_by_key(|rules| rules[0].conditions.is_empty());
    let missing = verdict(Action::Fail(libc::ENOSYS as u16));
    let head = [load(offset_of!(seccomp_data, nr)), jump(BPF_JGE, X32, 0, 1), missing];
    let cases = calls.into_iter().flat_map(|rules| if_equal(rules[0].number, decide(rules, profile.default)));
    head.into_iter().chain(cases).chain([verdict(profile.default)]).collect()
}

/// The filter. Without `narrow`, a 32-bit call kills its thread.
pub fn compile(profile: &Profile, narrow: Option<&Profile>) -> Vec<sock_filter> {
    let mut program = vec![load(offset_of!(seccomp_data, arch))];
    program.extend(if_equal(AUDIT_ARCH_X86_64, section(profile)));
    program.extend(narrow.into_iter().flat_map(|profile| if_equal(AUDIT_ARCH_I386, section(profile))));
    program.push(verdict(Action::KillThread));
    program
}
