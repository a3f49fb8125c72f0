//! Builds the monitor's image, which `sinter` embeds.
//!
//! The image is freestanding, and in one cargo call its dependencies' features would be unified with those that need
//! `std`. So it gets a call of its own, with its own target folder and flags.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use object::elf::PF_X;
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSegment, SegmentFlags};
use sinter_patch::inspect;

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Baseline x86-64 whatever the user's flags say: the gate saves only xmm0-15.
const FLAGS: [&str; 9] = [
    "--cfg=freestanding",
    "-Ctarget-cpu=x86-64",
    "-Ctarget-feature=+crt-static",
    "-Crelocation-model=pie",
    "-Clink-arg=-nostartfiles",
    "-Clink-arg=-nostdlib",
    "-Clink-arg=-Wl,-z,relro",
    "-Clink-arg=-Wl,-z,nostart-stop-gc",
    "-Clink-arg=-Wl,-z,separate-code",
];
const SOURCES: [&str; 11] =
    ["channel", "control", "elf", "image", "machine", "monitor", "nic", "patch", "sched", "seccomp", "tcp"];
/// How many orders of the image's functions are tried. The first nearly always does.
const ORDERS: u32 = 8;

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")).into()
}

/// Builds the image, with its functions shuffled by `seed` if there is one.
fn build(root: &Path, seed: Option<u32>) -> Option<PathBuf> {
    let profile = if variable("PROFILE") == Path::new("release") { "image" } else { "image-dev" };
    // OUT_DIR is TARGET/PROFILE/build/sinter-HASH/out. One folder serves every hash, clippy's too.
    let out = variable("OUT_DIR");
    let folder = out.ancestors().nth(3).unwrap_or(&out).join("image");
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--package", "sinter-image", "--profile", profile, "--target", TARGET, "--target-dir"])
        .arg(&folder)
        .arg("--")
        .args(seed.map(|seed| format!("-Clink-arg=-Wl,--shuffle-sections=.text*={seed}")))
        .current_dir(root)
        .env("CARGO_ENCODED_RUSTFLAGS", FLAGS.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run cargo");
    status.success().then(|| folder.join(TARGET).join(profile).join("sinter-image"))
}

/// Whether each sequence in the image's code that could lift keys is one of the instructions that it lists as guarded.
/// A relative address can spell one by chance, and the monitor would then refuse strict isolation.
fn is_clean(path: &Path) -> bool {
    let file = fs::read(path).expect("cannot read the image");
    let image = ElfFile64::<LittleEndian>::parse(&*file).expect("the image is an ELF file");
    let section = |name| image.section_by_name(name).and_then(|found| Some((found.address(), found.data().ok()?)));
    let is_code = |flags| matches!(flags, SegmentFlags::Elf { p_flags } if p_flags & PF_X != 0);
    let code = image.segments().find(|it| is_code(it.flags())).and_then(|it| Some((it.address(), it.data().ok()?)));
    let ((text, code), (list, entries)) = code.zip(section("sinter_guarded")).expect("the image has code");
    let offsets = entries.as_chunks().0.iter().map(|entry| i64::from(i32::from_le_bytes(*entry)));
    let guarded: Vec<u64> =
        (list..).step_by(4).zip(offsets).map(|(entry, offset)| entry.wrapping_add_signed(offset)).collect();
    // A guarded instruction may have one prefix.
    inspect::hazards(code)
        .all(|(offset, _)| guarded.iter().any(|&start| (start..=start + 1).contains(&(text + offset as u64))))
}

fn main() {
    let platform = [variable("CARGO_CFG_TARGET_ARCH"), variable("CARGO_CFG_TARGET_OS")];
    assert!(platform == ["x86_64", "linux"].map(PathBuf::from), "Sinter runs only on x86-64 Linux");
    let root = variable("CARGO_MANIFEST_DIR").join("../..");
    let sources = SOURCES.map(|name| format!("crates/sinter-{name}"));
    for source in sources.iter().map(String::as_str).chain(["Cargo.toml", "Cargo.lock"]) {
        println!("cargo::rerun-if-changed={}", root.join(source).display());
    }
    let usual = || build(&root, None).expect("cannot build the monitor");
    let shuffled = || (1..ORDERS).map_while(|seed| build(&root, Some(seed))).find(|image| is_clean(image));
    let image = Some(usual()).filter(|image| is_clean(image)).or_else(shuffled).unwrap_or_else(|| {
        println!("cargo::warning=this build will refuse --isolation strict: its monitor holds a key-lifting sequence");
        usual()
    });
    println!("cargo::rustc-env=SINTER_IMAGE={}", image.display());
}
