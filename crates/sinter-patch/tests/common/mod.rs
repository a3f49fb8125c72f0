//! What the tests share: this machine's own code, as binutils reads it.

use std::process::Command;

/// A run of instructions with no gap.
pub struct Text {
    pub address: u64,
    pub bytes: Vec<u8>,
    /// The offset and the disassembly of each instruction.
    pub instructions: Vec<(usize, String)>,
}

/// The path of the library, mapped into this test, whose name begins with `name`.
pub fn mapped_library(name: &str) -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut paths = maps.lines().filter_map(|line| line.split_whitespace().nth(5));
    paths.find(|path| path.rsplit('/').next().unwrap().starts_with(name)).unwrap().to_owned()
}

/// The code of the ELF file at `path`.
pub fn disassemble(path: &str) -> Vec<Text> {
    let output = Command::new("objdump").args(["-dz", "--insn-width=15", path]).output().expect("objdump is installed");
    assert!(output.status.success(), "objdump cannot read {path}");
    let mut texts: Vec<Text> = Vec::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let [address, bytes, assembly] = line.splitn(3, '\t').collect::<Vec<_>>()[..] else { continue };
        let address = u64::from_str_radix(address.trim().trim_end_matches(':'), 16).unwrap();
        if texts.last().is_none_or(|text| text.address + text.bytes.len() as u64 != address) {
            texts.push(Text { address, bytes: Vec::new(), instructions: Vec::new() });
        }
        let text = texts.last_mut().unwrap();
        text.instructions.push((text.bytes.len(), assembly.trim().to_owned()));
        text.bytes.extend(bytes.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()));
    }
    texts
}
