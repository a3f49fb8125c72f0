//! A tiny executable that maps the monitor straight from the `sinter` file.
//!
//! Linux executes only whole files. Copying the monitor into a memfd would cost each pod the time and the memory of
//! that copy. Mapped from here, its code is shared by all pods through the page cache.

use std::arch::global_asm;
use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;

use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of, bytes_of_slice};

/// The descriptor on which the boot code expects the `sinter` file. It closes it.
pub const SOURCE: RawFd = 4;
const PAGE: u64 = 4096;

// After the code come: the image's size in memory, its entry, the number of mappings, and for each mapping its start,
// length, protection, flags, file offset, and the number of bytes at its end that must be zero. The stack stays as
// Linux made it.
global_asm!(
    ".pushsection .rodata",
    ".globl sinter_boot_start, sinter_boot_end",
    ".hidden sinter_boot_start, sinter_boot_end",
    "sinter_boot_start:",
    "lea rbx, [rip + 5f]",
    "xor edi, edi; mov rsi, [rbx]; xor edx, edx; mov r10d, {reserve}; mov r8d, {source}; xor r9d, r9d",
    "mov eax, {mmap}; syscall; test rax, rax; js 4f",
    "mov r12, rax; mov r13, [rbx + 8]; mov r14, [rbx + 16]; add rbx, 24",
    "3: mov rdi, [rbx]; add rdi, r12; mov rsi, [rbx + 8]; mov rdx, [rbx + 16]; mov r10, [rbx + 24]; mov r9, [rbx + 32]",
    "mov eax, {mmap}; syscall; test rax, rax; js 4f",
    "mov rcx, [rbx + 40]; add rdi, rsi; sub rdi, rcx; xor eax, eax; rep stosb",
    "add rbx, 48; dec r14; jnz 3b",
    "mov edi, {source}; mov eax, {close}; syscall",
    "xor edx, edx; add r13, r12; jmp r13",
    "4: mov edi, {failure}; mov eax, {exit}; syscall",
    "5:",
    "sinter_boot_end:",
    ".popsection",
    reserve = const libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    source = const SOURCE,
    failure = const sinter_control::pod::NO_MEMORY,
    mmap = const libc::SYS_mmap,
    close = const libc::SYS_close,
    exit = const libc::SYS_exit_group,
);

unsafe extern "C" {
    static sinter_boot_start: u8;
    static sinter_boot_end: u8;
    /// The linker's name for this program's own ELF header.
    static __ehdr_start: [u8; PAGE as usize];
}

/// The boot executable for `image`, which is page-aligned in this program, and the file for [`SOURCE`].
///
/// `None` if that file is not to be had, as without `/proc`.
pub fn executable(image: &'static [u8]) -> Option<(Vec<u8>, File)> {
    let offset = offset_in_own_file(image)?;
    let source = File::open("/proc/self/exe").ok()?;
    // Started as an argument of the dynamic linker, this program is not /proc/self/exe.
    let mut head = [0; 256];
    source.read_exact_at(&mut head, offset).ok().filter(|()| image.starts_with(&head))?;
    let header = FileHeader64::<LE>::parse(image).ok()?;
    let mappings: Vec<_> = loaded(image)?.flat_map(|segment| mappings(segment, offset)).collect();
    let size = mappings.iter().map(|[start, length, ..]| start + length).max()?;
    let table = [size, header.e_entry(LE), mappings.len() as u64].into_iter().chain(mappings.into_iter().flatten());
    let body: Vec<u8> = code().iter().copied().chain(table.flat_map(u64::to_le_bytes)).collect();
    Some((wrap(header, &body), source))
}

fn code() -> &'static [u8] {
    let (start, end) = (&raw const sinter_boot_start, &raw const sinter_boot_end);
    // SAFETY: the two labels enclose constant bytes in one section.
    unsafe { std::slice::from_raw_parts(start, end as usize - start as usize) }
}

fn loaded(file: &[u8]) -> Option<impl Iterator<Item = &ProgramHeader64<LE>>> {
    let segments = FileHeader64::<LE>::parse(file).ok()?.program_headers(LE, file).ok()?;
    Some(segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD))
}

fn offset_in_own_file(image: &'static [u8]) -> Option<u64> {
    // SAFETY: the page that holds the ELF and program headers is mapped and constant.
    let own = unsafe { &__ehdr_start };
    let address = (image.as_ptr() as u64 - own.as_ptr() as u64) + loaded(own)?.next()?.p_vaddr(LE);
    let segment = loaded(own)?.filter(|segment| segment.p_vaddr(LE) <= address).last()?;
    Some(segment.p_offset(LE) + (address - segment.p_vaddr(LE))).filter(|offset| offset % PAGE == 0)
}

/// A segment's pages from the file, and then its pages of zeros.
fn mappings(segment: &ProgramHeader64<LE>, image_offset: u64) -> impl Iterator<Item = [u64; 6]> {
    let (address, in_file, in_memory) = (segment.p_vaddr(LE), segment.p_filesz(LE), segment.p_memsz(LE));
    let protection = sinter_elf::protection(segment).into();
    let start = address - address % PAGE;
    let (middle, end) = ((address + in_file).next_multiple_of(PAGE), (address + in_memory).next_multiple_of(PAGE));
    let offset = image_offset + segment.p_offset(LE) - address % PAGE;
    let stale = if in_memory > in_file { middle - (address + in_file) } else { 0 };
    let flags = (libc::MAP_PRIVATE | libc::MAP_FIXED) as u64;
    // Relocation touches nearly every writable page, and one call brings them in for less than a fault each.
    let at_once = if segment.p_flags(LE) & elf::PF_W != 0 { libc::MAP_POPULATE as u64 } else { 0 };
    let from_file = [start, middle - start, protection, flags | at_once, offset, stale];
    let zeros = [middle, end - middle, protection, flags | libc::MAP_ANONYMOUS as u64, 0, 0];
    [from_file, zeros].into_iter().filter(|[_, length, ..]| *length > 0)
}

/// An executable of the same kind as `model`, which starts at the first byte of `body`.
fn wrap(model: &FileHeader64<LE>, body: &[u8]) -> Vec<u8> {
    let header_bytes = size_of::<FileHeader64<LE>>() as u64;
    let entry = header_bytes + 2 * size_of::<ProgramHeader64<LE>>() as u64;
    let word = |value| U64::new(LE, value);
    let segment = |kind, flags, size| ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, flags),
        p_offset: word(0),
        p_vaddr: word(0),
        p_paddr: word(0),
        p_filesz: word(size),
        p_memsz: word(size),
        p_align: word(PAGE),
    };
    let segments = [
        segment(elf::PT_LOAD, elf::PF_R | elf::PF_X, entry + body.len() as u64),
        segment(elf::PT_GNU_STACK, elf::PF_R | elf::PF_W, 0),
    ];
    let header = FileHeader64 {
        e_entry: word(entry),
        e_phoff: word(header_bytes),
        e_phnum: U16::new(LE, segments.len() as u16),
        e_shoff: word(0),
        e_shnum: U16::new(LE, 0),
        e_shstrndx: U16::new(LE, 0),
        ..*model
    };
    [bytes_of(&header), bytes_of_slice(&segments), body].concat()
}
