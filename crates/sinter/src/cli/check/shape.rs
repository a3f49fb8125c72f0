//! What a file's headers say about how it will be loaded.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use sinter_elf::Elf;

use crate::error::describe;
use crate::lookup;

/// Linux follows this many `#!` lines (`exec_binprm`).
const SCRIPT_DEPTH: usize = 5;
/// How much of a file it reads to tell its kind (`BINPRM_BUF_SIZE`).
const HEAD_BYTES: u64 = 256;

/// The ELF file that a program comes down to.
#[derive(Debug, Default)]
pub struct Shape {
    /// The program's file and the ELF file, without links.
    pub files: Vec<PathBuf>,
    /// The interpreter, if the program is a script.
    pub interpreter: Option<PathBuf>,
    /// The addresses that it must have, unless it is position-independent.
    pub fixed: Option<Range<usize>>,
    pub dynamic: bool,
    /// Whether it has set-id bits or capabilities.
    pub is_privileged: bool,
    /// Whether it is a 32-bit program.
    pub is_narrow: bool,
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
            let files = [file, &current].into_iter().filter_map(|file| file.canonicalize().ok()).collect();
            return Ok(Shape { files, interpreter: is_interpreter.then_some(current), ..shape });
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
    if sinter_elf::is_narrow(head) {
        return Ok(Shape { is_narrow: true, ..Shape::default() });
    }
    let status = file.metadata().map_err(|error| describe(&error))?;
    let elf = Elf::parse(head, status.len(), |offset, into| file.read_exact_at(into, offset));
    let elf = elf.map_err(|error| match error {
        sinter_elf::Error::Refused(reason) => reason.to_owned(),
        sinter_elf::Error::Read(error) => describe(&error),
    })?;
    if let Some(linker) = &elf.interpreter {
        let name = Path::new(OsStr::from_bytes(linker.to_bytes()));
        name.metadata().map_err(|error| format!("its dynamic linker {}: {}", name.display(), describe(&error)))?;
    }
    let (fixed, dynamic) = (elf.is_fixed.then_some(elf.span), elf.interpreter.is_some());
    let has_capabilities = rustix::fs::fgetxattr(file, "security.capability", &mut [0u8; 0]).is_ok();
    Ok(Shape { fixed, dynamic, is_privileged: status.mode() & 0o6000 != 0 || has_capabilities, ..Shape::default() })
}
