extern crate std;

use std::vec;

use linux_raw_sys::ptrace::{AUDIT_ARCH_I386, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, SECCOMP_RET_ALLOW};
use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Default)]
struct Call {
    number: u32,
    is_32_bit: bool,
    address: u64,
    arguments: [u32; 6],
}

/// Whether the filter allows the call, and whether it looked at more than the number and the architecture.
fn run(program: &[sock_filter], call: Call) -> (bool, bool) {
    let (mut next, mut word, mut has_looked) = (0, 0, false);
    loop {
        let sock_filter { code, jt: if_true, jf: if_false, k: operand } = program[next];
        let skip = |holds| usize::from(if holds { if_true } else { if_false });
        next += 1 + match (u32::from(code) & 7, u32::from(code) & 0xf0) {
            (BPF_RET, _) => return (operand == SECCOMP_RET_ALLOW, has_looked),
            (BPF_JMP, BPF_JA) => operand as usize,
            (BPF_JMP, BPF_JEQ) => skip(word == operand),
            (BPF_JMP, BPF_JGE) => skip(word >= operand),
            (BPF_LD, _) => {
                has_looked |= operand >= ADDRESS;
                word = match operand {
                    NUMBER => call.number,
                    ARCHITECTURE if call.is_32_bit => AUDIT_ARCH_I386,
                    ARCHITECTURE => AUDIT_ARCH_X86_64,
                    ARGUMENTS.. => call.arguments[(operand - ARGUMENTS) as usize / 8],
                    _ => (call.address >> (8 * (operand - ADDRESS))) as u32,
                };
                0
            }
            _ => panic!("unknown instruction {code:#x}"),
        };
    }
}

fn compile(entries: &[Entry]) -> Vec<sock_filter> {
    AllowList { entries: entries.into(), ..AllowList::default() }.compile().unwrap()
}

fn value() -> impl Strategy<Value = u32> {
    prop_oneof![0..40u32, u32::MAX - 3..]
}

fn entry() -> impl Strategy<Value = Entry> {
    let call = prop_oneof![0..200u32, Just(nr::__NR_ioctl), Just(nr::__NR_prctl)];
    (call, value(), 0..4u32).prop_map(|(call, first, more)| match selector(call) {
        Some(_) => Entry::operations(call, first, first.saturating_add(more)),
        None => Entry::call(call),
    })
}

proptest! {
    #[test]
    fn a_filter_allows_exactly_its_entries(
        entries in prop::collection::vec(entry(), 0..150),
        arguments in prop::array::uniform6(value()),
    ) {
        let program = compile(&entries);
        for number in (0..210).chain([1 << 30, u32::MAX]) {
            let value = selector(number).map_or(0, |argument| arguments[argument as usize]);
            let is_listed = entries.iter().any(|it| it.call == number && (it.first..=it.last).contains(&value));
            let call = Call { number, arguments, ..Call::default() };
            let (is_allowed, has_looked) = run(&program, call);
            prop_assert_eq!(is_allowed, is_listed, "call {}", number);
            prop_assert!(!has_looked || selector(number).is_some(), "Linux cannot cache call {}", number);
            prop_assert!(!run(&program, Call { is_32_bit: true, ..call }).0, "32-bit call {}", number);
        }
    }
}

#[test]
fn a_condition_holds_for_its_operation_alone() {
    let entries = [4, 5, 6].map(|level| Entry::operation(nr::__NR_setsockopt, level));
    let conditions = &[Condition { on: entries[1], argument: 2, values: &[0..=1, 3..=u32::MAX] }];
    let program = AllowList { entries: entries.into(), conditions, pinned_site: None }.compile().unwrap();
    for (level, name) in (3..8).flat_map(|level| [0, 1, 2, 3, u32::MAX].map(|name| (level, name))) {
        let call = Call { number: nr::__NR_setsockopt, arguments: [0, level, name, 0, 0, 0], ..Call::default() };
        assert_eq!(run(&program, call).0, (4..=6).contains(&level) && (level, name) != (5, 2));
    }
}

#[test]
fn a_pinned_site_makes_one_call() {
    let (entries, site) = (vec![Entry::call(1), Entry::call(2)], 0x7f00_1234_5678);
    let program = AllowList { entries, conditions: &[], pinned_site: Some((site, 2)) }.compile().unwrap();
    let allows = |number, address| run(&program, Call { number, address, ..Call::default() }).0;
    assert!(allows(2, site) && !allows(1, site) && !allows(3, 0));
    assert!(allows(1, site + 1) && allows(1, site + (1 << 32)));
}

#[test]
fn a_list_with_too_many_gaps_is_refused() {
    let entries = (0..300).map(|value| Entry::operation(nr::__NR_ioctl, 2 * value)).collect();
    assert!(AllowList { entries, ..AllowList::default() }.compile().is_none());
}
