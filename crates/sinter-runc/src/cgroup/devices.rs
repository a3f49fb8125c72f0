//! Device rules under cgroup v2, which takes them as an eBPF program.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use sinter_control::container::DeviceRule;

const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_TYPE_CGROUP_DEVICE: u32 = 6;
const ALLOW_MULTI: u32 = 2;

// In `struct bpf_cgroup_dev_ctx`, the first word has the kind of device in its low half and the access in its high one.
const BLOCK: i32 = 1;
const CHARACTER: i32 = 2;
const MKNOD: i32 = 1;
const READ: i32 = 2;
const WRITE: i32 = 4;

// Registers.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const ACCESS: u8 = 3;
const MAJOR: u8 = 4;
const MINOR: u8 = 5;
const DENIED: u8 = 6;

// Operations, on 32 bits.
const LOAD: u8 = 0x61;
const MOVE: u8 = 0xb4;
const AND: u8 = 0x54;
const AND_REGISTER: u8 = 0x5c;
const OR: u8 = 0x44;
const SHIFT_RIGHT: u8 = 0x74;
const SKIP_UNLESS_EQUAL: u8 = 0x56;
const EXIT: u8 = 0x95;

/// `struct bpf_insn`: the operation, the target and source registers, an offset and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

fn load(target: u8, offset: i16) -> Instruction {
    Instruction(LOAD, target | CONTEXT << 4, offset, 0)
}

fn with_constant(operation: u8, target: u8, constant: i32) -> Instruction {
    Instruction(operation, target, 0, constant)
}

/// Each rule that matches changes which kinds of access are denied, so the last one decides.
fn compile(rules: &[DeviceRule]) -> Vec<Instruction> {
    let mut program = vec![
        load(KIND, 0),
        with_constant(AND, KIND, 0xffff),
        load(ACCESS, 0),
        with_constant(SHIFT_RIGHT, ACCESS, 16),
        load(MAJOR, 4),
        load(MINOR, 8),
        with_constant(MOVE, DENIED, !MKNOD),
    ];
    for rule in rules {
        let kind = rule.block.map(|is_block| if is_block { BLOCK } else { CHARACTER });
        let wanted =
            [(KIND, kind), (MAJOR, rule.major.map(u32::cast_signed)), (MINOR, rule.minor.map(u32::cast_signed))];
        let tests: Vec<_> = wanted.into_iter().filter_map(|(register, value)| Some((register, value?))).collect();
        for (done, (register, value)) in tests.iter().enumerate() {
            program.push(Instruction(SKIP_UNLESS_EQUAL, *register, (tests.len() - done) as i16, *value));
        }
        let access = i32::from(rule.access[0]) * READ + i32::from(rule.access[1]) * WRITE;
        program.push(if rule.allow { with_constant(AND, DENIED, !access) } else { with_constant(OR, DENIED, access) });
    }
    program.extend([
        Instruction(AND_REGISTER, ACCESS | DENIED << 4, 0, 0),
        with_constant(MOVE, RESULT, 0),
        Instruction(SKIP_UNLESS_EQUAL, ACCESS, 1, 0),
        with_constant(MOVE, RESULT, 1),
        Instruction(EXIT, 0, 0, 0),
    ]);
    program
}

/// # Safety
///
/// `attributes` is the start of the `union bpf_attr` that `command` takes, and its pointers are good for that command.
unsafe fn bpf<T>(command: u32, attributes: &T) -> io::Result<i32> {
    // SAFETY: as above.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// Holds the processes of a cgroup, and of those below it, to `rules`.
pub fn restrict(cgroup: &File, rules: &[DeviceRule]) -> io::Result<()> {
    #[repr(C)]
    struct Load(u32, u32, *const Instruction, *const libc::c_char);

    let program = compile(rules);
    let request = Load(PROG_TYPE_CGROUP_DEVICE, program.len() as u32, program.as_ptr(), c"MIT".as_ptr());
    // SAFETY: the fields are the type, the length, the instructions and the licence. The result is a new descriptor.
    let loaded = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &request)?) };
    let request = [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, ATTACH_TYPE_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the fields are the target, the program, the type and the flags.
    unsafe { bpf(PROG_ATTACH, &request) }.map(drop)
}
