//! What comes before the memory in a core file, laid out as in Linux's `elf_core_dump`.

use alloc::vec::Vec;

use linux_raw_sys::elf_uapi::{
    EM_X86_64, ET_CORE, NT_AUXV, NT_FILE, NT_PRFPREG, NT_PRPSINFO, NT_PRSTATUS, NT_SIGINFO, PF_R, PF_W, PF_X, PN_XNUM,
    PT_LOAD, PT_NOTE,
};
use sinter_machine::context::Registers;
use sinter_machine::vector::LEGACY_BYTES;
use zerocopy::{Immutable, IntoBytes};

use super::Area;
use crate::abi::errno::EFBIG;
use crate::abi::{Address, PAGE_SIZE, Pid, Result, Timeval};
use crate::process::domain::Frozen;
use crate::process::{Member, Process};
use crate::signal::SigInfo;

const HEADER_BYTES: usize = 64;
const CODE_SELECTOR: u64 = 0x33;
const STACK_SELECTOR: u64 = 0x2b;

/// `Elf64_Phdr`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_bytes: usize,
    memory_bytes: usize,
    alignment: usize,
}

/// `struct elf_prstatus`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Status {
    /// The signal's number, code and errno, and its number again.
    signal: [i32; 4],
    pending: u64,
    blocked: u64,
    ids: [Pid; 4],
    /// User and system time, and the same of its children.
    times: [Timeval; 4],
    registers: [u64; 27],
    has_vectors: u64,
}

/// `struct elf_prpsinfo`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Summary {
    state: [u8; 8],
    flags: u64,
    user: u32,
    group: u32,
    ids: [Pid; 4],
    name: [u8; 16],
    command: [u8; 80],
}

fn ids(process: &Process, own: Pid) -> [Pid; 4] {
    [own, process.parent(), process.group(), process.session()]
}

fn status(member: &Member, thread: &Frozen, signal: i32) -> Status {
    let mut seen = Registers::from_words(thread.registers);
    member.resources().memory.leave_stub(&mut seen);
    let Registers { r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, rflags } = seen;
    let (no_call, fs_base) = (u64::MAX, thread.fs_base as u64);
    #[rustfmt::skip]
    let registers = [
        r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi, no_call,
        rip, CODE_SELECTOR, rflags, rsp, STACK_SELECTOR, fs_base, 0, 0, 0, 0, 0,
    ];
    Status {
        signal: [signal, 0, 0, signal],
        pending: 0,
        blocked: thread.blocked.0,
        ids: ids(&member.process, thread.tid),
        times: [thread.cpu_ns, 0, member.process.children_usage().cpu_ns, 0].map(Timeval::from_ns),
        registers,
        has_vectors: 1,
    }
}

fn summary(member: &Member) -> Summary {
    let (process, credentials, mut command) = (&member.process, member.credentials(), [0; 80]);
    let arguments = process.image.lock().arguments.clone();
    let text = Address(arguments.start).read_bytes(arguments.len().min(command.len() - 1)).unwrap_or_default();
    command.iter_mut().zip(text).for_each(|(to, byte)| *to = if byte == 0 { b' ' } else { byte });
    let (user, group, ids) = (credentials.user.real, credentials.group.real, ids(process, process.pid));
    Summary { state: *b"\0R\0\0\0\0\0\0", flags: 0, user, group, ids, name: member.name(), command }
}

/// Where each mapped file lies, and then their names.
fn files(segments: &[(&Area, usize)]) -> Vec<u8> {
    let files = || segments.iter().map(|(area, _)| area).filter(|area| area.has_file());
    let places = files().flat_map(|area| [area.range.start, area.range.end, area.offset / PAGE_SIZE]);
    let words: Vec<_> = [files().count(), PAGE_SIZE].into_iter().chain(places).collect();
    words.as_bytes().iter().copied().chain(files().flat_map(|area| area.name.bytes().chain([0]))).collect()
}

fn notes(member: &Member, threads: &[Frozen], signal: Option<SigInfo>, segments: &[(&Area, usize)]) -> Vec<u8> {
    let mut notes = Vec::new();
    let mut add = |kind: u32, bytes: &[u8]| {
        notes.extend([[5, bytes.len() as u32, kind].as_bytes(), b"CORE\0\0\0\0", bytes].concat());
        notes.resize(notes.len().next_multiple_of(4), 0);
    };
    for (index, thread) in threads.iter().enumerate() {
        add(NT_PRSTATUS, status(member, thread, signal.map_or(0, |info| info.signal().number())).as_bytes());
        if index == 0 {
            add(NT_PRPSINFO, summary(member).as_bytes());
            signal.inspect(|info| add(NT_SIGINFO, &info.padded()));
            let image = member.process.image.lock().clone();
            add(NT_AUXV, image.auxiliary.as_bytes());
            add(NT_FILE, &files(segments));
        }
        thread.vectors.get(..LEGACY_BYTES).inspect(|legacy| add(NT_PRFPREG, legacy));
    }
    notes
}

/// The headers and the notes, for areas of which so many bytes follow from the next page on. The running thread must be
/// able to read the guest's memory.
pub(super) fn head(
    member: &Member,
    threads: &[Frozen],
    signal: Option<SigInfo>,
    segments: &[(&Area, usize)],
) -> Result<Vec<u8>> {
    let count = u16::try_from(1 + segments.len()).ok().filter(|&count| u32::from(count) < PN_XNUM);
    let count = count.ok_or_else(|| EFBIG.because("the process has more than 65,533 mappings"))?;
    let (notes, notes_at) =
        (notes(member, threads, signal, segments), HEADER_BYTES + size_of::<Segment>() * usize::from(count));
    let mut table = alloc::vec![Segment {
        kind: PT_NOTE,
        offset: notes_at,
        file_bytes: notes.len(),
        alignment: 4,
        ..Segment::default()
    }];
    let mut offset = (notes_at + notes.len()).next_multiple_of(PAGE_SIZE);
    for &(Area { range, rights, .. }, file_bytes) in segments {
        let flags =
            rights.iter().zip([PF_R, PF_W, PF_X]).filter(|(right, _)| **right != b'-').map(|(_, flag)| flag).sum();
        let (address, memory_bytes, alignment) = (range.start, range.len(), PAGE_SIZE);
        table.push(Segment {
            kind: PT_LOAD,
            flags,
            offset,
            address,
            physical_address: 0,
            file_bytes,
            memory_bytes,
            alignment,
        });
        offset += file_bytes;
    }
    let header: [&[u8]; 4] = [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        // The version is 1. There is no entry point and no section.
        &[ET_CORE as u8, 0, EM_X86_64 as u8, 0, 1, 0, 0, 0],
        const { &[0, HEADER_BYTES, 0] }.as_bytes(),
        &[0, 0, HEADER_BYTES as u16, size_of::<Segment>() as u16, count, 0, 0, 0].map(u16::to_le_bytes).concat(),
    ];
    Ok([&header.concat(), table.as_bytes(), &notes].concat())
}
