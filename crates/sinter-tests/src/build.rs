//! Finds or builds the programs that tests run. Each is built at most once in a process.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};

use crate::case::Traits;

/// The folder of the guests' sources.
pub fn guests_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("guests")
}

/// Cargo's output folder for the profile that this program was built in, such as `target/debug`.
pub fn target_folder() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let folder = program.ancestors().skip(1).find(|folder| !folder.ends_with("deps"));
    Ok(folder.context("this program lies in no folder")?.to_owned())
}

pub(crate) fn binaries_folder() -> Result<PathBuf> {
    match env::var_os("SINTER_BIN") {
        Some(folder) => fs::canonicalize(&folder).with_context(|| format!("SINTER_BIN={}", folder.display())),
        None => target_folder(),
    }
}

/// The program of one of the workspace's packages: from `$SINTER_BIN` if that is set, else brought up to date.
pub fn binary(package: &str) -> Result<PathBuf> {
    once(package, || {
        let folder = binaries_folder()?;
        if env::var_os("SINTER_BIN").is_none() {
            let mut cargo = Command::new(env!("CARGO"));
            cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args(["build", "--package", package]);
            finish(cargo.args(folder.ends_with("release").then_some("--release")))?;
        }
        let program = folder.join(package);
        ensure!(program.is_file(), "{} does not exist", program.display());
        Ok(program)
    })
}

/// Compiles `guests/NAME.c`, where `name` is such as `loader/auxv`. The program is named after the file.
pub fn guest(name: &str) -> Result<PathBuf> {
    once(name, || {
        let source = guests_folder().join(format!("{name}.c"));
        let text = fs::read_to_string(&source).with_context(|| format!("cannot read {}", source.display()))?;
        let folder = target_folder()?.join("guests").join(format!("{:016x}", fingerprint(&text)?));
        let program = folder.join(source.file_stem().context("a guest needs a name")?);
        if !program.exists() {
            fs::create_dir_all(&folder)?;
            let traits = Traits::of_file(&text)?;
            let unfinished = folder.join(std::process::id().to_string());
            let mut cc = Command::new(traits.compiler.as_deref().unwrap_or("cc"));
            cc.args(["-Wall", "-Wextra", "-Werror", "-O1", "-D_GNU_SOURCE", "-pthread", "-I"]).arg(guests_folder());
            finish(cc.arg(&source).arg("-o").arg(&unfinished).args(&traits.cflags))?;
            fs::rename(unfinished, &program)?;
        }
        Ok(program)
    })
}

/// Hashes a source file with every header of the guests.
fn fingerprint(text: &str) -> Result<u64> {
    let mut headers = Vec::new();
    let mut folders = vec![guests_folder()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() { folders.push(path) } else { headers.push(path) }
        }
    }
    headers.retain(|path| path.extension().is_some_and(|extension| extension == "h"));
    headers.sort();
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    for header in headers {
        fs::read(header)?.hash(&mut hasher);
    }
    Ok(hasher.finish())
}

fn finish(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Builds each key once, and different keys in parallel.
fn once(key: &str, build: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    type Slot = Arc<OnceLock<Result<PathBuf, String>>>;
    static BUILT: Mutex<BTreeMap<String, Slot>> = Mutex::new(BTreeMap::new());
    let slot = BUILT.lock().unwrap_or_else(PoisonError::into_inner).entry(key.to_owned()).or_default().clone();
    slot.get_or_init(|| build().map_err(|error| format!("{error:#}"))).clone().map_err(|error| anyhow!(error))
}
