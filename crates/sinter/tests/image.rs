//! The monitor's code leaves alone the registers that the gate does not save, and makes few kinds of host call.

use std::collections::BTreeSet;
use std::process::Command;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};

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

/// The entries of the allow-list: a syscall's number, and the first and last of its operations.
fn allow_list() -> BTreeSet<[u32; 3]> {
    let file = std::fs::read(env!("SINTER_IMAGE")).unwrap();
    let image = ElfFile64::<LittleEndian>::parse(&*file).unwrap();
    let bytes = image.section_by_name("sinter_host_calls").unwrap().data().unwrap();
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
    let (entries, []) = words.as_chunks() else { panic!("the section holds more than entries") };
    entries.iter().copied().collect()
}

#[test]
fn the_allow_list_is_as_small_as_the_manual_says() {
    let entries = allow_list();
    let calls: BTreeSet<_> = entries.iter().map(|[call, ..]| *call).collect();
    assert!((50..=190).contains(&calls.len()), "docs/host-interface.md needs the new size: {}", calls.len());
    for dangerous in [libc::SYS_execve, libc::SYS_ptrace, libc::SYS_mount, libc::SYS_unshare, libc::SYS_bpf] {
        assert!(!calls.contains(&(dangerous as u32)));
    }
    let limits = [
        (libc::SYS_clone, 3),
        (libc::SYS_prctl, 10),
        (libc::SYS_arch_prctl, 1),
        (libc::SYS_fcntl, 13),
        (libc::SYS_ioctl, 101),
        (libc::SYS_getsockopt, 16),
        (libc::SYS_setsockopt, 16),
        (libc::SYS_setns, 3),
        (libc::SYS_io_uring_register, 2),
    ];
    for (call, most) in limits {
        let listed = entries.iter().filter(|[number, ..]| *number == call as u32);
        let count = listed.flat_map(|&[_, first, last]| first..=last).collect::<BTreeSet<_>>().len();
        assert!((1..=most).contains(&count), "docs/host-interface.md needs the new count for call {call}: {count}");
    }
}

#[test]
fn the_frequent_calls_have_no_argument_checks() {
    use libc::{SYS_epoll_ctl, SYS_epoll_pwait2, SYS_epoll_wait, SYS_futex, SYS_read, SYS_write};
    use libc::{SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_sendto};
    let entries = allow_list();
    let transfers = [SYS_read, SYS_write, SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg];
    for call in transfers.into_iter().chain([SYS_futex, SYS_epoll_wait, SYS_epoll_pwait2, SYS_epoll_ctl]) {
        assert!(entries.contains(&[call as u32, 0, u32::MAX]), "call {call}");
    }
}
