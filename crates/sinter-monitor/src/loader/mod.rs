//! Turning a file into a running image.
//!
//! [`Program::prepare`] does all that can fail for a reason of the file's, and changes nothing. [`Program::load`] comes
//! after exec's point of no return.

mod script;
mod stack;

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::ops::Range;

use linux_raw_sys::general::{O_RDONLY, PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE};
use serde::{Deserialize, Serialize};
use sinter_elf::{Elf, Segment};
use sinter_machine::sys::process::random;
pub use stack::{Arguments, Strings};
use zerocopy::IntoBytes;

use crate::abi::errno::{ELIBBAD, ELOOP, ENOEXEC};
use crate::abi::{Address, PAGE_SIZE, Result};
use crate::file::OpenFile;
use crate::fs::{self, Executable, HostFile};
use crate::identity::Credentials;
use crate::memory::{Memory, Place, Request, page_down, page_up};

/// Linux's limit on `#!` lines that name scripts.
const MAX_SCRIPTS: usize = 5;
const HEAD_BYTES: usize = 1024;
/// Left free around the program and above the libraries, where the stubs of patched syscalls can go.
const MARGIN_BYTES: usize = 4 << 30;
/// How far each part of the layout is moved at random: 2^24 pages.
const SCATTER_BYTES: usize = 64 << 30;

const _: () = assert!(sinter_elf::USER_END == sinter_machine::window::USER_END);

/// An ELF file that has been checked.
struct Part {
    file: Executable,
    elf: Elf,
}

/// A program that is ready to be loaded.
pub struct Program {
    main: Part,
    interpreter: Option<Part>,
    arguments: Arguments,
}

/// What a loaded program's process keeps about it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Image {
    /// Its ELF file.
    #[serde(skip)]
    pub file: Option<OpenFile>,
    /// Where it starts to run.
    pub entry: usize,
    /// Its first stack pointer.
    pub stack_pointer: usize,
    /// The end of its first stack.
    pub stack_top: usize,
    /// The addresses of its ELF file's segments.
    pub segments: Range<usize>,
    /// Where its argument strings are.
    pub arguments: Range<usize>,
    /// Where its environment's strings are.
    pub environment: Range<usize>,
    /// Its auxiliary vector.
    pub auxiliary: Vec<[u64; 2]>,
}

fn read_head(file: &Executable) -> Result<Vec<u8>> {
    file.check_readable()?;
    let mut head = alloc::vec![0; HEAD_BYTES];
    let length = fs::read_at(&file.file, &mut head, 0)?;
    head.truncate(length);
    Ok(head)
}

/// Whether a file starts with a `#!` line.
pub fn is_script(file: &Executable) -> Result<bool> {
    script::parse(&read_head(file)?).map(|line| line.is_some())
}

/// Whether a file is a program for 32-bit x86.
pub fn is_narrow(file: &Executable) -> bool {
    read_head(file).is_ok_and(|head| sinter_elf::is_narrow(&head))
}

impl Part {
    fn new(file: Executable, head: &[u8]) -> Result<Self> {
        let read = |offset: u64, into: &mut [u8]| {
            match head.get(offset as usize..).and_then(|rest| rest.get(..into.len())) {
                Some(bytes) => into.copy_from_slice(bytes),
                None => _ = fs::read_at(&file.file, into, offset)?,
            }
            Ok(())
        };
        let elf = Elf::parse(head, fs::stat(&file.file)?.size as u64, read).map_err(|error| match error {
            sinter_elf::Error::Refused(reason) => ENOEXEC.because(reason),
            sinter_elf::Error::Read(errno) => errno,
        })?;
        Ok(Self { file, elf })
    }

    /// Maps the segments, at `place` unless the file fixes their addresses. Returns how far they were moved.
    fn map(&self, memory: &Memory, place: Place) -> Result<usize> {
        let span = &self.elf.span;
        let bias = match place {
            _ if self.elf.is_fixed => 0,
            Place::Exactly(start) => start.next_multiple_of(self.elf.alignment).wrapping_sub(span.start),
            _ => memory.map(Request::anonymous(place, span.len(), PROT_NONE))?.wrapping_sub(span.start),
        };
        self.elf.segments.iter().try_for_each(|segment| self.map_segment(memory, segment, bias)).map(|()| bias)
    }

    fn map_segment(&self, memory: &Memory, segment: &Segment, bias: usize) -> Result<()> {
        let address = segment.address.wrapping_add(bias);
        let (start, contents_end) = (page_down(address), address + segment.file_bytes);
        let zeroes_start = if segment.file_bytes == 0 { start } else { page_up(contents_end)? };
        if zeroes_start > start {
            let offset = segment.offset - (address - start) as u64;
            let length = zeroes_start - start;
            let (file, is_code) = (&self.file.file, segment.protection & PROT_EXEC != 0);
            let code = (is_code && sinter_machine::strict::is_enabled()).then(|| fs::code_file(file)).transpose()?;
            let request = Request::file(Place::Over(start), length, segment.protection, file, offset);
            memory.map(Request { code: code.as_deref(), ..request })?;
            if segment.memory_bytes > segment.file_bytes && segment.protection & PROT_WRITE != 0 {
                Address(contents_end).write(&[0u8; PAGE_SIZE][..zeroes_start - contents_end])?;
            }
        }
        let end = page_up(address + segment.memory_bytes)?;
        if end > zeroes_start {
            let protection = PROT_READ | PROT_WRITE | segment.protection & PROT_EXEC;
            memory.map(Request::anonymous(Place::Over(zeroes_start), end - zeroes_start, protection))?;
        }
        Ok(())
    }
}

impl Program {
    /// Checks a file, following `#!` lines and its dynamic linker through `open`.
    pub fn prepare(
        mut file: Executable,
        mut arguments: Arguments,
        open: &mut dyn FnMut(&CStr) -> Result<Executable>,
    ) -> Result<Self> {
        let mut name: CString = arguments.file_name.clone();
        for _ in 0..=MAX_SCRIPTS {
            let head = read_head(&file)?;
            if let Some((interpreter, argument)) = script::parse(&head)? {
                arguments.run_by(&interpreter, argument.as_deref(), &name)?;
                file = open(&interpreter)
                    .map_err(|errno| errno.because("its #! interpreter is missing or cannot be run"))?;
                name = interpreter;
                continue;
            }
            let main = Part::new(file, &head)?;
            let linker = |path: &CString| {
                let file = open(path).map_err(|errno| {
                    errno.because("its ELF interpreter, the dynamic linker, is missing or cannot be run")
                })?;
                let head = read_head(&file)?;
                Part::new(file, &head).map_err(|errno| match errno {
                    ENOEXEC => ELIBBAD.because("its dynamic linker is not a valid x86-64 ELF file"),
                    other => other,
                })
            };
            let interpreter = main.elf.interpreter.as_ref().map(linker).transpose()?;
            return Ok(Self { main, interpreter, arguments });
        }
        Err(ELOOP.because("too many scripts name each other as interpreter"))
    }

    /// The addresses that the program must have, if it is not position-independent.
    pub fn fixed_addresses(&self) -> Option<&Range<usize>> {
        self.main.elf.is_fixed.then_some(&self.main.elf.span)
    }

    /// Its ELF file and its arguments, which have those of any `#!` lines by now.
    pub fn into_parts(self) -> (Executable, Arguments) {
        (self.main.file, self.arguments)
    }

    /// Its ELF file.
    pub fn file(&self) -> &Executable {
        &self.main.file
    }

    /// Fills an empty memory. The running thread must be in its space, and have its key.
    pub fn load(
        self,
        memory: &Memory,
        (credentials, is_secure): (&Credentials, bool),
        stack_limit: u64,
        scatters: bool,
        may_set_gs: bool,
    ) -> Result<Image> {
        let mut noise = [0usize; 6];
        random(noise.as_mut_bytes(), 0)?;
        let scatter = |index: usize| if scatters { page_down(noise[index] % SCATTER_BYTES) } else { 0 };
        let quarter = memory.quarter();
        let base = quarter.start + MARGIN_BYTES + scatter(0);
        let stack_top = quarter.end - PAGE_SIZE - scatter(1);
        let span = &self.main.elf.span;
        let heap = page_up(base + self.main.elf.alignment + span.len())? + MARGIN_BYTES + scatter(2) % (1 << 30);
        memory.arrange(heap, stack_top - 2 * MARGIN_BYTES - scatter(3));

        let bias = self.main.map(memory, Place::Exactly(base))?;
        let own_entry = self.main.elf.entry.wrapping_add(bias);
        let (linker_bias, entry) = match &self.interpreter {
            Some(linker) => {
                let bias = linker.map(memory, Place::Aligned(linker.elf.alignment))?;
                (bias, linker.elf.entry.wrapping_add(bias))
            }
            None => (0, own_entry),
        };
        let protection = PROT_READ | PROT_WRITE | if self.main.elf.executable_stack { PROT_EXEC } else { 0 };
        memory.map_stack(stack_top, self.arguments.bytes(), stack_limit, protection)?;

        let segments = span.start.wrapping_add(bias)..span.end.wrapping_add(bias);
        let file = Some(fs::describe(HostFile::new(self.main.file.file), O_RDONLY));
        let image = Image { file, entry, stack_top, segments, ..Image::default() };
        let headers = (self.main.elf.headers_address.wrapping_add(bias), self.main.elf.header_count);
        let noise = [noise[4], noise[5]];
        let facts = stack::Facts { headers, linker_bias, own_entry, noise, credentials, is_secure, may_set_gs };
        self.arguments.write(image, &facts)
    }
}
