//! Finding sequences, and taking them out of reach.

use proptest::prelude::*;
use sinter_patch::inspect::{self, Hazard, OVERLAP};
use sinter_patch::{INT3, Location, Origin, Patch, Plan, Refusal, Traps, locate};

const SITE: u64 = 0x7f00_0000_1000;

fn place(plan: &Plan) -> Patch {
    plan.place_in(SITE - (1 << 30)..u64::MAX, Traps::Int3, 0x6000_0000_1000).unwrap()
}

/// Neutralises the instruction that `code` begins with, and checks that the site is clean afterwards.
fn neutralise(code: &[u8]) -> Patch {
    assert!(!inspect::is_clean(code));
    let mut code = [code, &[0x90; 8]].concat();
    let patch = place(&Plan::for_hazard(&code, SITE).unwrap());
    code[..patch.site_bytes().len()].copy_from_slice(patch.site_bytes());
    assert!(inspect::is_clean(&code));
    patch
}

#[test]
fn only_the_three_instructions_are_reported() {
    assert_eq!(Hazard::at(&[0x0f, 0x01, 0xef]), Some(Hazard::Wrpkru));
    assert_eq!(Hazard::at(&[0x0f, 0x01, 0xee]), None);
    for modrm in 0..=u8::MAX {
        let expected = match (modrm >> 6, modrm >> 3 & 7) {
            (0..=2, 5) => Some(Hazard::Xrstor),
            (3, 3) => Some(Hazard::Wrgsbase),
            _ => None,
        };
        assert_eq!(Hazard::at(&[0x0f, 0xae, modrm]), expected);
    }
}

#[test]
fn relative_fields_change_by_moving() {
    let lea = [0x4c, 0x8d, 0x05, 0x0f, 0xae, 0x6d, 0x01];
    let call = [0xe8, 0x0f, 0x01, 0xef, 0xff];
    let indirect_call = [0xff, 0x15, 0x0f, 0xae, 0x28, 0x00];
    for code in [&lea[..], &call, &indirect_call] {
        assert!(inspect::is_clean(neutralise(code).stub_bytes()));
    }
}

#[test]
fn neighbours_are_parted() {
    let patch = neutralise(&[0x41, 0xc1, 0xc7, 0x0f, 0x01, 0xef]);
    assert_eq!(patch.stub_bytes()[..7], [0x41, 0xc1, 0xc7, 0x0f, 0x90, 0x01, 0xef]);
    assert_eq!(patch.moved(SITE + 4), Some(patch.stub_range().start + 5));
}

#[test]
fn constants_are_loaded_inverted() {
    let patch = neutralise(&[0x41, 0xb9, 0x0f, 0x01, 0xef, 0xc3]);
    assert_eq!(
        patch.stub_bytes()[..13],
        [0x49, 0xb9, 0xf0, 0xfe, 0x10, 0x3c, 0xff, 0xff, 0xff, 0xff, 0x49, 0xf7, 0xd1]
    );
    assert_eq!(patch.origin(patch.stub_range().start + 10), Some(Origin::at(SITE)));
}

#[test]
fn what_has_to_run_as_it_is_traps_at_once() {
    let (xrstor, wrpkru, compare) =
        ([0x0f, 0xae, 0x6c, 0x24, 0x40], [0x0f, 0x01, 0xef], [0x3d, 0x0f, 0x01, 0xef, 0x00]);
    for code in [&xrstor[..], &wrpkru, &compare] {
        let patch = neutralise(code);
        assert_eq!(patch.stub_bytes()[..code.len() + 15], [code, &[INT3; 15]].concat());
        let resume = patch.past_fence(patch.stub_range().start + code.len() as u64).unwrap();
        assert_eq!(patch.origin(resume), Some(Origin::at(SITE + code.len() as u64)));
    }
}

#[test]
fn a_sequence_that_could_escape_the_fence_is_refused() {
    let returns = [0x3d, 0x0f, 0x01, 0xef, 0xc3];
    let runs_on = [0xc7, 0x80, 0x0f, 0x01, 0xef, 0x00, 1, 2, 3, 4];
    for code in [&returns[..], &runs_on] {
        assert_eq!(Plan::for_step(code, SITE).unwrap_err(), Refusal::Forbidden);
    }
}

#[test]
fn wrgsbase_becomes_invalid() {
    assert_eq!(neutralise(&[0xf3, 0x48, 0x0f, 0xae, 0xd8]).stub_bytes()[..2], [0x0f, 0x0b]);
}

#[test]
fn a_step_covers_one_instruction() {
    let patch = place(&Plan::for_step(&[0xe3, 0x10, 0x90], SITE).unwrap());
    let stub = patch.stub_range().start;
    assert_eq!(patch.site_bytes(), [INT3; 2]);
    assert_eq!(patch.stub_bytes()[..5], [0xe3, 2, 0xeb, 5, 0xe9]);
    assert_eq!([patch.origin(stub + 2), patch.origin(stub + 4)], [SITE + 2, SITE + 0x12].map(Origin::at).map(Some));
}

#[test]
fn an_entry_settles_what_the_bytes_leave_open() {
    let code = [0x31, 0xc9, 0xb8, 0x0f, 0x01, 0xef, 0x00, 0xc3];
    assert_eq!(locate(&code, 3, None), Location::Ambiguous);
    assert_eq!(locate(&code, 3, Some(0)), Location::Instruction(2));
    assert_eq!(locate(&code, 3, Some(3)), Location::Instruction(3));
}

#[test]
fn a_table_is_data() {
    let table = [&[0x06; 100][..], &[0x0f, 0x01, 0xef], &[0x06; 100]].concat();
    assert_eq!(locate(&table, 100, None), Location::Data);
}

/// Bytes in which sequences and near misses are common.
fn suspicious(len: std::ops::Range<usize>) -> impl Strategy<Value = Vec<u8>> {
    let pieces = prop_oneof![
        4 => any::<u8>().prop_map(|byte| vec![byte]),
        1 => any::<u8>().prop_map(|modrm| vec![0x0f, 0xae, modrm]),
        1 => Just(vec![0x0f, 0x01, 0xef]),
    ];
    prop::collection::vec(pieces, len).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn no_sequence_hides_at_a_boundary(code in suspicious(1..200), cut in any::<prop::sample::Index>()) {
        let cut = cut.index(code.len());
        let expected: Vec<_> = (0..code.len()).filter(|&offset| Hazard::at(&code[offset..]).is_some()).collect();
        let low = inspect::hazards(&code[..code.len().min(cut + OVERLAP)]).map(|(offset, _)| offset);
        let high = inspect::hazards(&code[cut..]).map(|(offset, _)| cut + offset);
        prop_assert_eq!(low.chain(high).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_sequence_in_a_stub_is_followed_by_a_fence(code in suspicious(8..12)) {
        for plan in [Plan::for_hazard(&code, SITE), Plan::for_step(&code, SITE)].into_iter().flatten() {
            let Some(patch) = plan.place_in(0..u64::MAX, Traps::Any, 0) else { continue };
            prop_assert!(inspect::is_clean(patch.site_bytes()));
            for (offset, _) in inspect::hazards(patch.stub_bytes()) {
                let sequence = patch.stub_range().start + offset as u64;
                prop_assert!((sequence + 3..sequence + 15).any(|address| patch.past_fence(address).is_some()));
            }
        }
    }

    #[test]
    fn a_location_holds_the_byte(code in suspicious(1..300), at in any::<prop::sample::Index>(), entry in 0..600usize) {
        let offset = at.index(code.len());
        if let Location::Instruction(start) = locate(&code, offset, Some(entry)) {
            prop_assert!(start <= offset && offset < start + 15);
        }
    }
}
