//! What a file's headers say about how it will be loaded.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::error::describe;
use crate::lookup;

/// Linux follows this many `#!` lines (`exec_binprm`).
const SCRIPT_DEPTH: usize = 5;
/// How much of a file it reads to tell its kind (`BINPRM_BUF_SIZE`).
const HEAD_BYTES: u64 = 256;

/// The ELF file that a program comes down to.
#[derive(Debug)]
pub struct Shape {
    /// The interpreter, if the program is a script.
    pub interpreter: Option<PathBuf>,
    /// The addresses that it must have, unless it is position-independent.
    pub fixed: Option<Range<u64>>,
    pub dynamic: bool,
    pub set_id: bool,
}

/// The shape of `file`, when it is started in `cwd` with this `PATH`. The error says why it cannot run.
pub fn of(file: &Path, cwd: &Path, path: Option<&OsStr>) -> Result<Shape, String> {
    let mut current = if lookup::is_bare_script(file) { "/bin/sh".into() } else { file.to_owned() };
    for _ in 0..=SCRIPT_DEPTH {
        let is_interpreter = current != file;
        let blame = |cause: String| {
            if is_interpreter { format!("its interpreter {}: {cause}", current.display()) } else { cause }
        };
        let mut head = Vec::new();
        let opened =
            File::open(&current).and_then(|opened| (&opened).take(HEAD_BYTES).read_to_end(&mut head).map(|_| opened));
        let opened = opened.map_err(|error| blame(describe(&error)))?;
        let Some(line) = head.strip_prefix(b"#!") else {
            let shape = of_elf(&opened, &head).map_err(blame)?;
            return Ok(Shape { interpreter: is_interpreter.then_some(current), ..shape });
        };
        current = interpreter(line, cwd, path)?;
    }
    Err("its `#!` lines lead through too many scripts".into())
}

/// The program that a `#!` line leads to. `env` replaces itself with the program that it is given.
fn interpreter(line: &[u8], cwd: &Path, path: Option<&OsStr>) -> Result<PathBuf, String> {
    let line = line.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let words: Vec<_> = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty()).collect();
    let found = match words[..] {
        [] => return Err("its `#!` line names no interpreter".into()),
        [env, name] if env.ends_with(b"/env") && !name.starts_with(b"-") => {
            lookup::find(OsStr::from_bytes(name), path, cwd)
        }
        [name, ..] => lookup::find(cwd.join(OsStr::from_bytes(name)).as_os_str(), None, cwd),
    };
    found.map(|file| cwd.join(file)).map_err(|error| format!("its interpreter {error}"))
}

fn of_elf(file: &File, head: &[u8]) -> Result<Shape, String> {
    const TRUNCATED: &str = "the file is truncated";
    match head {
        [0x7f, b'E', b'L', b'F', elf::ELFCLASS32, ..] => {
            return Err("it is a 32-bit program, and Sinter runs only x86-64".into());
        }
        [0x7f, b'E', b'L', b'F', ..] => {}
        _ => return Err("it is neither an ELF program nor a script".into()),
    }
    let (header, _) = object::from_bytes::<FileHeader64<LE>>(head).map_err(|()| TRUNCATED)?;
    if header.e_machine(LE) != elf::EM_X86_64 {
        return Err("it is built for another architecture, and Sinter runs only x86-64".into());
    }
    let read = |offset, length| {
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(|_| TRUNCATED)
    };
    let table = read(header.e_phoff(LE), usize::from(header.e_phnum(LE)) * size_of::<ProgramHeader64<LE>>())?;
    let segments: &[ProgramHeader64<LE>] = object::slice_from_all_bytes(&table).map_err(|()| TRUNCATED)?;
    let loaded = || segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
    let start = loaded().map(|segment| segment.p_vaddr(LE)).min();
    let end = loaded().map(|segment| segment.p_vaddr(LE).saturating_add(segment.p_memsz(LE))).max();
    let (Some(start), Some(end), elf::ET_EXEC | elf::ET_DYN) = (start, end, header.e_type(LE)) else {
        return Err("it is an ELF file, but not a program".into());
    };
    let status = file.metadata().map_err(|error| describe(&error))?;
    if loaded().any(|segment| segment.p_offset(LE).saturating_add(segment.p_filesz(LE)) > status.len()) {
        return Err(TRUNCATED.into());
    }
    let linker = segments.iter().find(|segment| segment.p_type(LE) == elf::PT_INTERP);
    if let Some(linker) = linker {
        let name = read(linker.p_offset(LE), linker.p_filesz(LE).saturating_sub(1).min(4096) as usize)?;
        let name = Path::new(OsStr::from_bytes(&name));
        name.metadata().map_err(|error| format!("its dynamic linker {}: {}", name.display(), describe(&error)))?;
    }
    let fixed = (header.e_type(LE) == elf::ET_EXEC).then_some(start..end);
    Ok(Shape { interpreter: None, fixed, dynamic: linker.is_some(), set_id: status.mode() & 0o6000 != 0 })
}
