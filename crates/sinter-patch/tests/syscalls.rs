//! Plans for syscall sites: known cases, and properties that hold for any bytes.

use proptest::prelude::*;
use sinter_patch::{INT3, JUMP_LEN, Origin, Patch, Plan, Refusal, Traps, inspect};

const SITE: u64 = 0x7f00_0000_1000;
const GATE: u64 = 0x6000_0000_1000;
/// The length of what stands for a `syscall` in a stub, and the offset of `resume` in it.
const CALL_LEN: usize = 29;
const RESUME: u64 = 22;

fn plan(after: &[u8], site: u64) -> Result<Plan, Refusal> {
    Plan::for_syscall(&[&[0x0f, 0x05], after].concat(), site)
}

fn patch(after: &[u8]) -> Patch {
    plan(after, SITE).unwrap().place_in(SITE - (1 << 30)..u64::MAX, Traps::Int3, GATE).unwrap()
}

/// Where the 32-bit field at `field` of the stub leads, in an instruction that ends at `end`.
fn target(patch: &Patch, field: usize, end: usize) -> u64 {
    let displacement = i32::from_le_bytes(*patch.stub_bytes()[field..].first_chunk().unwrap());
    (patch.stub_range().start + end as u64).wrapping_add_signed(displacement.into())
}

#[test]
fn stub_enters_the_gate_and_comes_back() {
    let patch = patch(&[0x48, 0x3d, 0x00, 0xf0, 0xff, 0xff, 0x77, 0x10]);
    let (stub, code) = (patch.stub_range().start, patch.stub_bytes());
    assert_eq!(patch.covered(), SITE..SITE + 8);
    assert_eq!(target(&patch, 3, 7), stub + RESUME);
    assert_eq!(code[9..17], GATE.to_le_bytes());
    assert_eq!((stub + RESUME).wrapping_add_signed((code[21] as i8).into()), stub, "two bytes back restarts");
    assert_eq!(target(&patch, CALL_LEN - 4, CALL_LEN), SITE + 2);
    assert_eq!(code[CALL_LEN..][..7], [0x48, 0x3d, 0x00, 0xf0, 0xff, 0xff, 0xe9]);
    assert_eq!(target(&patch, CALL_LEN + 7, CALL_LEN + 11), SITE + 8);
    assert_eq!(patch.origin(stub + RESUME), Some(Origin { sets_rcx: true, ..Origin::at(SITE + 2) }));
    assert_eq!(patch.origin(stub + RESUME - 2), Some(Origin::at(SITE)));
}

#[test]
fn relative_operands_and_branches_keep_their_targets() {
    let compare = patch(&[0x83, 0x3d, 0x00, 0x01, 0, 0, 7, 0x90]);
    assert_eq!(target(&compare, CALL_LEN + 2, CALL_LEN + 7), SITE + 9 + 0x100);
    let branch = patch(&[0x85, 0xc0, 0x75, 0x20, 0x90]);
    assert_eq!(branch.stub_bytes()[CALL_LEN + 2..][..2], [0x0f, 0x85]);
    assert_eq!(target(&branch, CALL_LEN + 4, CALL_LEN + 8), SITE + 0x26);
    let retry = patch(&[0x85, 0xc0, 0x75, 0xfa, 0x90]);
    assert_eq!(target(&retry, CALL_LEN + 4, CALL_LEN + 8), retry.stub_range().start);
}

#[test]
fn call_pushes_the_original_return_address() {
    let patch = patch(&[0xe8, 0x00, 0x02, 0, 0, 0x90]);
    let literal = target(&patch, CALL_LEN + 2, CALL_LEN + 6) - patch.stub_range().start;
    assert_eq!(patch.stub_bytes()[literal as usize..][..8], (SITE + 7).to_le_bytes());
    assert_eq!(target(&patch, CALL_LEN + 7, CALL_LEN + 11), SITE + 0x207);
    assert_eq!(patch.origin(patch.stub_range().start + CALL_LEN as u64 + 6).unwrap().address, SITE + 0x207);
}

#[test]
fn second_syscall_enters_the_gate_too() {
    let patch = patch(&[0x0f, 0x05, 0x90, 0x90, 0x90]);
    assert_eq!(patch.stub_bytes()[CALL_LEN..][..RESUME as usize], patch.stub_bytes()[..RESUME as usize]);
    assert_eq!(target(&patch, 2 * CALL_LEN - 4, 2 * CALL_LEN), SITE + 4);
}

#[test]
fn padding_after_a_return_is_used_and_a_function_is_kept() {
    assert_eq!(patch(&[0xc3, 0x0f, 0x1f, 0x40, 0x00]).site_bytes()[2..4], [INT3, INT3]);
    let function = patch(&[0xc3, 0x41, 0x54, 0x55, 0x53]);
    assert_eq!(function.site_bytes()[2..], [INT3, 0x41, 0x54]);
    assert_eq!(function.moved(SITE + 3), None);
    assert!(function.stages().iter().all(|stage| stage[3..] == [0x41, 0x54]));
}

#[test]
fn a_branch_target_can_stay_in_place() {
    let code = [0x0f, 0x05, 0xff, 0xd0, 0x31, 0xc0, 0xc3];
    let patch = Plan::for_syscall_keeping(&code, SITE, 2).unwrap().place_in(0..u64::MAX, Traps::Int3, GATE).unwrap();
    assert_eq!(patch.site_bytes(), [0xe9, 0x00, 0xff, 0xd0, 0x31]);
    assert_eq!(patch.stub_range().start, SITE + 5 + 0x31d0_ff00);
    assert_eq!(target(&patch, CALL_LEN + 1, CALL_LEN + 5), SITE + 2);
}

#[test]
fn low_programs_need_other_traps() {
    let plan = plan(&[0x89, 0xc2, 0x85, 0xd2, 0x90], 0x40_1000).unwrap();
    assert_eq!(plan.next_stub(0, Traps::Int3), None);
    assert_eq!(plan.next_stub(0, Traps::Any), Some(0x40_1005 + 0x0600_0600));
}

#[test]
fn refusals_name_their_cause() {
    let refusal = |after: &[u8]| plan(after, SITE).unwrap_err();
    assert_eq!(Plan::for_syscall(&[0x90; 8], SITE).unwrap_err(), Refusal::NotSyscall);
    assert_eq!(refusal(&[0xc3]), Refusal::Truncated);
    assert_eq!(refusal(&[0x48, 0x3d, 0x00, 0xf0]), Refusal::Truncated);
    assert_eq!(refusal(&[0x06, 0x90, 0x90]), Refusal::Unknown);
    assert_eq!(refusal(&[0xff, 0x18, 0x90]), Refusal::Immovable);
    assert_eq!(refusal(&[0xc7, 0xf8, 0, 0, 0, 0]), Refusal::Immovable);
    assert_eq!(refusal(&[0x74, 0x01, 0xf0, 0xff, 0x00]), Refusal::SplitInstruction);
}

#[test]
fn addresses_that_spell_wrpkru_are_passed_over() {
    let plan = plan(&[0x48, 0x89, 0xc7, 0x90, 0x90], SITE).unwrap();
    let bad = SITE + 5 + 0x0f_cc00 + 0x0100_0000;
    assert!(plan.place(bad, GATE).is_ok());
    let plan = self::plan(&[0x48, 0x89, 0xc7, 0xef, 0x90], SITE).unwrap();
    assert_eq!(plan.place(bad, GATE).unwrap_err(), Refusal::Forbidden);
}

fn sites() -> impl Strategy<Value = u64> {
    prop_oneof![0x40_0000..0x100_0000u64, 0..1u64 << 47, any::<u64>()]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn any_bytes_give_a_sound_patch_or_a_refusal(
        after in prop::collection::vec(any::<u8>(), 0..24), site in sites(), offset in any::<i32>(),
    ) {
        let Ok(plan) = plan(&after, site) else { return Ok(()) };
        let from = site.saturating_add_signed(offset.into());
        let Some(patch) = plan.place_in(from..u64::MAX, Traps::Any, GATE) else { return Ok(()) };
        let (jump, stub) = (patch.site_bytes(), patch.stub_range().start);
        let displacement = i32::from_le_bytes(jump[1..].try_into().unwrap());
        prop_assert!(stub >= from);
        prop_assert_eq!((site + JUMP_LEN as u64).wrapping_add_signed(displacement.into()), stub);
        prop_assert_eq!(patch.stub_bytes().len(), plan.stub_len());
        prop_assert!(inspect::is_clean(jump) && (inspect::is_clean(patch.stub_bytes()) || !inspect::is_clean(&after)));
        prop_assert_eq!(target(&patch, plan.stub_len() - 5, plan.stub_len() - 1), patch.origin(patch.stub_range().end - 6).unwrap().address);
        for boundary in plan.boundaries() {
            prop_assert_eq!(patch.origin(patch.moved(boundary).unwrap()).unwrap().address, boundary);
            let offset = (boundary - site) as usize;
            prop_assert_eq!(patch.stages()[1][offset], INT3);
            let invalid = self::plan(&[jump[offset], 0x90, 0x90], SITE).err() == Some(Refusal::Unknown);
            prop_assert!(offset == 0 || jump[offset] == INT3 || invalid, "{:#x} does not trap", jump[offset]);
        }
    }

    #[test]
    fn next_stub_skips_no_address(
        after in prop::collection::vec(any::<u8>(), 20), offset in any::<i32>(), back in any::<u32>(),
    ) {
        let Ok(plan) = plan(&after, SITE) else { return Ok(()) };
        let from = SITE.wrapping_add_signed(offset.into());
        let Some(found) = plan.next_stub(from, Traps::Any) else { return Ok(()) };
        prop_assert_eq!(plan.next_stub(found - u64::from(back) % (found - from + 1), Traps::Any), Some(found));
        prop_assert!(plan.next_stub(found - u64::from(back), Traps::Any).unwrap() <= found);
        prop_assert!(plan.next_stub(from, Traps::Int3).is_none_or(|preferred| preferred >= found));
    }
}
