//! Every syscall site of this machine's C library and dynamic loader can be patched, wherever they are loaded.

mod common;

use sinter_patch::{JUMP_LEN, Plan, Traps};

const GATE: u64 = 0x6000_0000_1000;

fn patches_every_site(library: &str, at_least: usize) {
    let mut sites = 0;
    for text in common::disassemble(&common::mapped_library(library)) {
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

#[test]
fn c_library() {
    patches_every_site("libc.so", 300);
}

#[test]
fn dynamic_loader() {
    patches_every_site("ld-linux", 20);
}
