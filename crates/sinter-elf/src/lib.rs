//! Reads and checks a program's ELF headers, with no I/O of its own. The loader and `sinter check` both use it, so they
//! refuse the same files for the same reasons.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

use alloc::ffi::CString;
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::ops::Range;

use linux_raw_sys::general::{PATH_MAX, PROT_EXEC, PROT_READ, PROT_WRITE};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

/// The size of a program header.
pub const HEADER_BYTES: usize = size_of::<ProgramHeader64<LE>>();
/// The end of the addresses that a program may use.
pub const USER_END: usize = 0x7fff_ffff_f000;
const PAGE_SIZE: usize = 4096;
const MAX_HEADER_BYTES: usize = 65536;
const MAX_ALIGNMENT: usize = 1 << 30;
const TRUNCATED: &str = "the file is truncated";

/// Why a file cannot be loaded.
#[derive(Debug)]
pub enum Error<E> {
    /// It is no program that Sinter can run, for this reason.
    Refused(&'static str),
    /// Reading it failed.
    Read(E),
}

impl<E> From<&'static str> for Error<E> {
    fn from(reason: &'static str) -> Self {
        Self::Refused(reason)
    }
}

/// A part of the file to map.
#[derive(Debug)]
pub struct Segment {
    /// Where it is in the file.
    pub offset: u64,
    /// Where it goes, before the whole file is moved.
    pub address: usize,
    /// How many of its bytes the file has.
    pub file_bytes: usize,
    /// How many it has with the zeroes after them.
    pub memory_bytes: usize,
    /// The `PROT_*` bits.
    pub protection: u32,
}

/// What loading needs of an x86-64 program. Its segments lie within the file and within user space.
#[derive(Debug)]
pub struct Elf {
    /// Whether it must be loaded at its own addresses.
    pub is_fixed: bool,
    /// Where it starts to run.
    pub entry: usize,
    /// What to map.
    pub segments: Vec<Segment>,
    /// The pages from its first segment to its last.
    pub span: Range<usize>,
    /// A power of two, of which the distance that it is moved must be a multiple.
    pub alignment: usize,
    /// Where its program headers are once it is mapped.
    pub headers_address: usize,
    /// How many there are.
    pub header_count: usize,
    /// The path of its dynamic linker.
    pub interpreter: Option<CString>,
    /// Whether it asks for an executable stack.
    pub executable_stack: bool,
}

/// Whether a file that starts with `head` is a program for 32-bit x86.
pub fn is_narrow(head: &[u8]) -> bool {
    object::from_bytes::<elf::FileHeader32<LE>>(head).is_ok_and(|(header, _)| {
        header.is_supported()
            && header.e_machine(LE) == elf::EM_386
            && matches!(header.e_type(LE), elf::ET_EXEC | elf::ET_DYN)
    })
}

fn check_header(head: &[u8]) -> Result<&FileHeader64<LE>, &'static str> {
    match head.strip_prefix(&elf::ELFMAG) {
        None => return Err("it is neither an ELF program nor a #! script"),
        Some([elf::ELFCLASS32, ..]) => return Err("it is a 32-bit program, and Sinter runs only x86-64"),
        Some(_) => {}
    }
    let (header, _) = object::from_bytes::<FileHeader64<LE>>(head).map_err(|()| TRUNCATED)?;
    if !header.is_class_64() || !header.is_little_endian() || header.e_machine(LE) != elf::EM_X86_64 {
        Err("it is for another architecture, and Sinter runs only x86-64")
    } else if !matches!(header.e_type(LE), elf::ET_EXEC | elf::ET_DYN) {
        Err("it is an ELF file, but not a program")
    } else if usize::from(header.e_phentsize(LE)) != HEADER_BYTES
        || usize::from(header.e_phnum(LE)) * HEADER_BYTES > MAX_HEADER_BYTES
    {
        Err("its program headers are malformed")
    } else {
        Ok(header)
    }
}

impl Segment {
    fn check(header: &ProgramHeader64<LE>) -> Result<Self, &'static str> {
        let (offset, address) = (header.p_offset(LE), header.p_vaddr(LE) as usize);
        let (file_bytes, memory_bytes) = (header.p_filesz(LE) as usize, header.p_memsz(LE) as usize);
        let fits = address.checked_add(memory_bytes).is_some_and(|end| end <= USER_END);
        if !fits || file_bytes > memory_bytes || (file_bytes != 0 && offset as usize % PAGE_SIZE != address % PAGE_SIZE)
        {
            return Err("one of its segments is malformed");
        }
        Ok(Self { offset, address, file_bytes, memory_bytes, protection: protection(header) })
    }
}

/// The `PROT_*` bits that a program header asks for.
pub fn protection(header: &ProgramHeader64<LE>) -> u32 {
    let rights = [(elf::PF_R, PROT_READ), (elf::PF_W, PROT_WRITE), (elf::PF_X, PROT_EXEC)];
    rights.iter().filter(|(flag, _)| header.p_flags(LE) & flag != 0).map(|(_, right)| right).sum()
}

impl Elf {
    /// Checks a file of `size` bytes that starts with `head`. `read` is asked only for bytes within the file.
    pub fn parse<E>(
        head: &[u8],
        size: u64,
        mut read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
    ) -> Result<Self, Error<E>> {
        let within = |(offset, length): (u64, u64)| match offset.checked_add(length) {
            Some(end) if end <= size || length == 0 => Ok(()),
            _ => Err(TRUNCATED),
        };
        let header = check_header(head)?;
        let mut table = vec![0; usize::from(header.e_phnum(LE)) * HEADER_BYTES];
        within((header.e_phoff(LE), table.len() as u64))?;
        read(header.e_phoff(LE), &mut table).map_err(Error::Read)?;
        let headers: &[ProgramHeader64<LE>] = object::slice_from_all_bytes(&table).map_err(|()| TRUNCATED)?;
        let of_kind = |kind| headers.iter().filter(move |header| header.p_type(LE) == kind);

        let loaded = || of_kind(elf::PT_LOAD).filter(|load| load.p_memsz(LE) != 0);
        let segments = loaded().map(|load| within(load.file_range(LE)).and_then(|()| Segment::check(load)));
        let segments = segments.collect::<Result<Vec<_>, _>>()?;
        let start = segments.iter().map(|segment| segment.address).min().ok_or("it has nothing to load")?;
        let end = segments.iter().map(|segment| segment.address + segment.memory_bytes).fold(start, usize::max);
        let alignments = loaded().map(|load| load.p_align(LE) as usize).filter(|&size| size.is_power_of_two());
        let headers_address = segments.iter().find_map(|segment| {
            let into = header.e_phoff(LE).checked_sub(segment.offset)? as usize;
            (into < segment.file_bytes).then(|| segment.address + into)
        });

        let interpreter = of_kind(elf::PT_INTERP).next().map(|name| -> Result<CString, Error<E>> {
            let mut path = vec![0; name.p_filesz(LE).min(PATH_MAX.into()) as usize];
            within(name.file_range(LE))?;
            read(name.p_offset(LE), &mut path).map_err(Error::Read)?;
            Ok(CStr::from_bytes_until_nul(&path).map_err(|_| "its dynamic linker has no name")?.into())
        });
        Ok(Self {
            is_fixed: header.e_type(LE) == elf::ET_EXEC,
            entry: header.e_entry(LE) as usize,
            span: start - start % PAGE_SIZE..end.next_multiple_of(PAGE_SIZE),
            segments,
            alignment: alignments.fold(PAGE_SIZE, usize::max).min(MAX_ALIGNMENT),
            headers_address: headers_address.unwrap_or(0),
            header_count: headers.len(),
            interpreter: interpreter.transpose()?,
            executable_stack: of_kind(elf::PT_GNU_STACK).any(|stack| stack.p_flags(LE) & elf::PF_X != 0),
        })
    }
}
