//! Every syscall site of this machine's C library and dynamic loader can be patched, wherever they are loaded, and
//! their instructions are found from the bytes alone.

mod common;

use common::Text;
use sinter_patch::{CONTEXT, JUMP_LEN, Location, Plan, Traps, inspect, locate};

const GATE: u64 = 0x6000_0000_1000;

fn patches_every_site(library: &str, texts: &[Text], at_least: usize) {
    let mut sites = 0;
    for text in texts {
        for (index, (offset, _)) in text.instructions.iter().enumerate().filter(|(_, (_, name))| name == "syscall") {
            if text.bytes.len() < offset + JUMP_LEN {
                continue;
            }
            for (base, traps) in [(0x7f12_3456_7000, Traps::Int3), (0x40_0000, Traps::Any)] {
                let site = base + text.address + *offset as u64;
                let plan = Plan::for_syscall(&text.bytes[*offset..], site)
                    .unwrap_or_else(|refusal| panic!("{library} at {:#x}: {refusal}", site - base));
                let expected = text.instructions[index..].iter().map(|(at, _)| site + (at - offset) as u64);
                assert!(plan.boundaries().zip(expected).all(|(found, expected)| found == expected));
                assert!(plan.place_in(0x1_0000..1 << 47, traps, GATE).is_some(), "{library} at {:#x}", site - base);
            }
            sites += 1;
        }
    }
    assert!(sites >= at_least, "only {sites} sites in {library}");
}

fn neutralises_every_hazard(texts: &[Text]) {
    let mut found = 0;
    for text in texts {
        for (offset, _) in inspect::hazards(&text.bytes) {
            let start = instruction_around(text, offset);
            assert_eq!(locate(&text.bytes, offset, None), Location::Instruction(start));
            let plan = Plan::for_hazard(&text.bytes[start..], 0x7f12_3456_7000 + start as u64).unwrap();
            assert!(plan.place_in(0..1 << 47, Traps::Int3, GATE).unwrap().site_bytes().len() > offset - start);
            found += 1;
        }
    }
    assert!(found > 0);
}

fn instruction_around(text: &Text, offset: usize) -> usize {
    text.instructions[text.instructions.partition_point(|(start, _)| *start <= offset) - 1].0
}

fn locates_instructions(texts: &[Text]) {
    let (mut right, mut unsure) = (0, 0);
    for text in texts {
        for offset in (CONTEXT..text.bytes.len()).step_by(499) {
            match locate(&text.bytes, offset, None) {
                Location::Ambiguous => unsure += 1,
                found => {
                    let expected = Location::Instruction(instruction_around(text, offset));
                    assert_eq!(found, expected, "at {:#x}", text.address + offset as u64);
                    right += 1;
                }
            }
        }
    }
    assert!(unsure * 100 < right, "{unsure} unsure, {right} right");
}

fn moves_every_instruction(texts: &[Text]) {
    for text in texts {
        for pair in text.instructions.windows(2) {
            let ((start, assembly), (end, _)) = (&pair[0], &pair[1]);
            match Plan::for_step(&text.bytes[*start..], 0x40_0000) {
                Ok(plan) => assert_eq!(plan.covered().count(), end - start, "{assembly}"),
                Err(refusal) => assert!(assembly.starts_with("xbegin"), "{assembly}: {refusal}"),
            }
        }
    }
}

fn check(library: &str, least_sites: usize) {
    let texts = common::disassemble(&common::mapped_library(library));
    patches_every_site(library, &texts, least_sites);
    neutralises_every_hazard(&texts);
    moves_every_instruction(&texts);
    locates_instructions(&texts);
}

#[test]
fn c_library() {
    check("libc.so", 300);
}

#[test]
fn dynamic_loader() {
    check("ld-linux", 20);
}
