//! The monitor's code leaves alone the registers that the gate does not save, and makes few kinds of host call.

use std::collections::BTreeSet;
use std::process::Command;

/// The assembly routines that save and restore a guest's wide registers.
const ALLOWED: [&str; 2] = ["<sinter_save_avx512>:", "<sinter_restore_avx512>:"];

/// Each instruction of the image, with its function.
fn instructions() -> Vec<(String, String)> {
    let arguments = ["--disassemble", "--no-show-raw-insn", "--disassembler-options=intel", env!("SINTER_IMAGE")];
    let output = Command::new("objdump").args(arguments).output().expect("objdump comes with the linker");
    let (mut function, mut found) = (String::new(), Vec::new());
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        match line.split_once(":\t") {
            Some((_, text)) => found.push((function.clone(), text.split(['#', '<']).next().unwrap().to_owned())),
            None => line.split_once(' ').map_or("", |(_, name)| name).clone_into(&mut function),
        }
    }
    assert!(found.len() > 10_000, "the image is disassembled");
    found
}

#[test]
fn no_vex_instruction_no_floating_point_and_no_fs_access() {
    const ARITHMETIC: [&str; 8] = ["add", "sub", "mul", "div", "sqrt", "ucomi", "comi", "cvt"];
    let forbidden = |text: &str| {
        let mnemonic = text.split_whitespace().next().unwrap_or_default();
        let is_float = ARITHMETIC.iter().any(|operation| mnemonic.starts_with(operation)) && text.contains("xmm");
        mnemonic.starts_with(['v', 'k', 'f']) || is_float || text.contains("fs:")
    };
    let mut found = instructions();
    found.retain(|(function, text)| forbidden(text) && !ALLOWED.contains(&function.as_str()));
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn the_allow_list_is_as_small_as_the_manual_says() {
    let arguments = ["--full-contents", "--section=sinter_host_calls", env!("SINTER_IMAGE")];
    let output = Command::new("objdump").args(arguments).output().expect("objdump comes with the linker");
    let dump = String::from_utf8(output.stdout).unwrap();
    let words =
        dump.lines().filter(|line| line.starts_with(' ')).flat_map(|line| line.trim().split(' ').skip(1).take(4));
    let calls: BTreeSet<_> = words.filter_map(|word| u32::from_str_radix(word, 16).ok()).map(u32::swap_bytes).collect();
    assert!((50..176).contains(&calls.len()), "docs/isolation.md needs the new size: {}", calls.len());
    for dangerous in [libc::SYS_execve, libc::SYS_ptrace, libc::SYS_mount] {
        assert!(!calls.contains(&(dangerous as u32)));
    }
}
