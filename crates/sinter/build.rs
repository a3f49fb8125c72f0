//! Builds the monitor's image, which `sinter` embeds.
//!
//! The image is freestanding, and in one cargo call its dependencies' features would be unified with those that need
//! `std`. So it gets a call of its own, with its own target folder and flags.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Baseline x86-64 whatever the user's flags say: the gate saves only xmm0-15.
const FLAGS: [&str; 9] = [
    "--cfg=freestanding",
    "-Ctarget-cpu=x86-64",
    "-Ctarget-feature=+crt-static",
    "-Crelocation-model=pie",
    "-Clink-arg=-nostartfiles",
    "-Clink-arg=-nostdlib",
    "-Clink-arg=-Wl,-z,norelro",
    "-Clink-arg=-Wl,-z,nostart-stop-gc",
    "-Clink-arg=-Wl,-z,separate-code",
];
const SOURCES: [&str; 7] = ["control", "image", "machine", "monitor", "nic", "patch", "tcp"];

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")).into()
}

fn build(root: &Path) -> PathBuf {
    let profile = if variable("PROFILE") == Path::new("release") { "image" } else { "image-dev" };
    // OUT_DIR is TARGET/PROFILE/build/sinter-HASH/out. One folder serves every hash, clippy's too.
    let out = variable("OUT_DIR");
    let folder = out.ancestors().nth(3).unwrap_or(&out).join("image");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--package", "sinter-image", "--profile", profile, "--target", TARGET, "--target-dir"])
        .arg(&folder)
        .current_dir(root)
        .env("CARGO_ENCODED_RUSTFLAGS", FLAGS.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "cannot build the monitor");
    folder.join(TARGET).join(profile).join("sinter-image")
}

fn main() {
    let platform = [variable("CARGO_CFG_TARGET_ARCH"), variable("CARGO_CFG_TARGET_OS")];
    assert!(platform == ["x86_64", "linux"].map(PathBuf::from), "Sinter runs only on x86-64 Linux");
    let root = variable("CARGO_MANIFEST_DIR").join("../..");
    let sources = SOURCES.map(|name| format!("crates/sinter-{name}"));
    for source in sources.iter().map(String::as_str).chain(["Cargo.toml", "Cargo.lock"]) {
        println!("cargo::rerun-if-changed={}", root.join(source).display());
    }
    println!("cargo::rustc-env=SINTER_IMAGE={}", build(&root).display());
}
