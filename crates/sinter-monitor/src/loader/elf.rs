//! Reading and checking an ELF file's headers.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use sinter_machine::window::USER_END;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::errno::ENOEXEC;
use crate::abi::user::PATH_MAX;
use crate::abi::{PAGE_SIZE, Result};
use crate::memory::page_down;

const CLASS_32: u8 = 1;
const CLASS_64_LITTLE_ENDIAN: [u8; 2] = [2, 1];
const MACHINE_X86_64: u16 = 62;
const TYPE_FIXED: u16 = 2;
const TYPE_MOVABLE: u16 = 3;
const LOAD: u32 = 1;
const INTERPRETER: u32 = 3;
const STACK: u32 = 0x6474_e551;
const MAX_HEADER_BYTES: usize = 65536;
const MAX_ALIGNMENT: usize = 1 << 30;
const TRUNCATED: &str = "the file is truncated";

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    _magic: [u8; 4],
    class_and_order: [u8; 2],
    _identity: [u8; 10],
    kind: u16,
    machine: u16,
    _version: u32,
    entry: usize,
    headers_offset: u64,
    _sections: [u8; 14],
    header_bytes: u16,
    header_count: u16,
    _section_counts: [u16; 3],
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ProgramHeader {
    kind: u32,
    flags: u32,
    offset: u64,
    address: usize,
    physical_address: usize,
    file_bytes: usize,
    memory_bytes: usize,
    alignment: usize,
}

/// The size of a program header.
pub const HEADER_BYTES: usize = size_of::<ProgramHeader>();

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

fn refuse<T>(reason: &'static str) -> Result<T> {
    Err(ENOEXEC.because(reason))
}

fn check_header(head: &[u8]) -> Result<Header> {
    match head {
        [0x7f, b'E', b'L', b'F', CLASS_32, ..] => return refuse("it is a 32-bit program, and Sinter runs only x86-64"),
        [0x7f, b'E', b'L', b'F', ..] => {}
        _ => return refuse("it is neither an ELF program nor a #! script"),
    }
    let Ok((header, _)) = Header::read_from_prefix(head) else { return refuse(TRUNCATED) };
    if header.class_and_order != CLASS_64_LITTLE_ENDIAN || header.machine != MACHINE_X86_64 {
        refuse("it is for another architecture, and Sinter runs only x86-64")
    } else if !matches!(header.kind, TYPE_FIXED | TYPE_MOVABLE) {
        refuse("it is an ELF file, but not a program")
    } else if usize::from(header.header_bytes) != HEADER_BYTES
        || usize::from(header.header_count) * HEADER_BYTES > MAX_HEADER_BYTES
    {
        refuse("its program headers are malformed")
    } else {
        Ok(header)
    }
}

impl ProgramHeader {
    fn segment(&self) -> Result<Segment> {
        let Self { offset, address, file_bytes, memory_bytes, .. } = *self;
        let fits = address.checked_add(memory_bytes).is_some_and(|end| end <= USER_END);
        if !fits || file_bytes > memory_bytes || (file_bytes != 0 && offset as usize % PAGE_SIZE != address % PAGE_SIZE)
        {
            return refuse("one of its segments is malformed");
        }
        let rights = [(4, PROT_READ), (2, PROT_WRITE), (1, PROT_EXEC)];
        let protection = rights.iter().filter(|(flag, _)| self.flags & flag != 0).map(|(_, right)| right).sum();
        Ok(Segment { offset, address, file_bytes, memory_bytes, protection })
    }
}

impl Elf {
    /// Checks a file of `size` bytes that starts with `head`. `read` is asked only for bytes within the file.
    pub fn parse(head: &[u8], size: u64, mut read: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<Self> {
        let within = |offset: u64, length: usize| match offset.checked_add(length as u64) {
            Some(end) if end <= size || length == 0 => Ok(()),
            _ => refuse(TRUNCATED),
        };
        let header = check_header(head)?;
        let mut headers = alloc::vec![ProgramHeader::default(); header.header_count.into()];
        within(header.headers_offset, headers.as_bytes().len())?;
        read(header.headers_offset, headers.as_mut_bytes())?;
        let of_kind = |kind| headers.iter().filter(move |header| header.kind == kind);

        let loaded = || of_kind(LOAD).filter(|load| load.memory_bytes != 0);
        let segments = loaded().map(|load| within(load.offset, load.file_bytes).and_then(|()| load.segment()));
        let segments = segments.collect::<Result<Vec<_>>>()?;
        let Some(start) = segments.iter().map(|segment| segment.address).min() else {
            return refuse("it has nothing to load");
        };
        let end = segments.iter().map(|segment| segment.address + segment.memory_bytes).fold(start, usize::max);
        let alignments = loaded().map(|load| load.alignment).filter(|&size| size.is_power_of_two());
        let headers_address = segments.iter().find_map(|segment| {
            let into = header.headers_offset.checked_sub(segment.offset)? as usize;
            (into < segment.file_bytes).then(|| segment.address + into)
        });

        let interpreter = of_kind(INTERPRETER).next().map(|name| {
            let mut path = alloc::vec![0; name.file_bytes.min(PATH_MAX)];
            within(name.offset, name.file_bytes).and_then(|()| read(name.offset, &mut path))?;
            CStr::from_bytes_until_nul(&path).map(CString::from).or_else(|_| refuse("its dynamic linker has no name"))
        });
        Ok(Self {
            is_fixed: header.kind == TYPE_FIXED,
            entry: header.entry,
            span: page_down(start)..end.next_multiple_of(PAGE_SIZE),
            segments,
            alignment: alignments.fold(PAGE_SIZE, usize::max).min(MAX_ALIGNMENT),
            headers_address: headers_address.unwrap_or(0),
            header_count: headers.len(),
            interpreter: interpreter.transpose()?,
            executable_stack: of_kind(STACK).any(|stack| stack.flags & 1 != 0),
        })
    }
}
