//! Tests that hold Sinter to Linux's behaviour. `docs/testing.md` says how to run them and how to add one.
//!
//! [`conformance`] runs the cases under `guests/`. Tests written in Rust use the same pieces: [`binary`] for the
//! workspace's programs, [`guest`] for compiled C, and [`shell`] or a [`Sandbox`] to run them.

mod build;
mod case;
pub mod conformance;

use anyhow::Result;
pub use build::{binary, guest, guests_folder, target_folder};
pub use sinter_sandbox::{End, Outcome, Sandbox, allowed_cpus, find_program, has_protection_keys, is_root};

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

/// A sandbox from which the workspace's programs and guests can be reached.
pub fn sandbox() -> Result<Sandbox> {
    let repository = guests_folder().join("../../..").canonicalize()?;
    Ok(Sandbox::new()?.show(&repository).show(&target_folder()?).show(&build::binaries_folder()?))
}

/// A command for `sandbox` with `programs` on its `PATH`.
///
/// `$GUESTS` names the folder of the guests' sources, and `$CACHE` one that outlasts the sandbox.
pub fn command(sandbox: &Sandbox, program: impl AsRef<OsStr>, programs: &[PathBuf]) -> Result<Command> {
    let rest = sinter_sandbox::search_path();
    let folders = programs.iter().filter_map(|program| program.parent()).map(PathBuf::from);
    let mut command = sandbox.command(program);
    command.env("PATH", std::env::join_paths(folders.chain(std::env::split_paths(&rest)))?);
    command.env("GUESTS", guests_folder()).env("CACHE", target_folder()?.join("guests"));
    let passed = ["SINTER_SEED", "SINTER_SOAK", "SINTER_TEST_SLOWNESS"];
    command.envs(passed.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    Ok(command)
}

/// Runs a bash script in a new sandbox, with `sinter` and `programs` on its `PATH`.
pub fn shell(script: &str, programs: &[PathBuf]) -> Result<Outcome> {
    let sandbox = sandbox()?;
    let mut bash = command(&sandbox, "bash", &[&[binary("sinter")?], programs].concat())?;
    bash.args(["-c", script]);
    Ok(sandbox.run(bash)?)
}

/// The words that put a program under Sinter: `sinter run OPTIONS --`.
pub fn launcher(options: &[String]) -> Result<Vec<String>> {
    let mut words = vec![binary("sinter")?.to_string_lossy().into_owned(), "run".into()];
    words.extend_from_slice(options);
    words.push("--".into());
    Ok(words)
}
